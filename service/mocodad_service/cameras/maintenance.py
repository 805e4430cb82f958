"""Periodic maintenance: marks silent cameras offline, sends reminders, and deletes old data."""

import asyncio
import math
import time
from contextlib import suppress
from functools import partial
from typing import NoReturn

from mocodad_service.incidents.recording import end_open_incidents
from mocodad_service.incidents.review import apply_timers
from mocodad_service.metrics import Metrics
from mocodad_service.settings import Settings
from mocodad_service.store.camera_transaction import CameraTransaction
from mocodad_service.store.connection import StoreUnavailableError
from mocodad_service.store.expiry import sweep_shards
from mocodad_service.store.repositories import Store

_MAX_INTERVAL_SECONDS = 2


async def run_maintenance(store: Store, settings: Settings, metrics: Metrics) -> NoReturn:
    """Sweep the store periodically. A camera goes offline after `offline_after` silent seconds.

    That timeout restarts after a start, a store outage or a stall of this process, because no
    camera could report during those.
    """
    timeout = settings.offline_after
    responsive_since = last_wake_time = time.monotonic()
    while True:
        await asyncio.sleep(min(timeout / 4, _MAX_INTERVAL_SECONDS))
        now = time.monotonic()
        if now > last_wake_time + timeout * 3 / 4:
            responsive_since = now
        last_wake_time = now
        if store.connection.is_failing:
            continue
        has_timeout_elapsed = now > max(responsive_since, store.connection.failed_at) + timeout
        max_silence_ms = 1000 * timeout if has_timeout_elapsed else math.inf
        with suppress(StoreUnavailableError):
            camera_states = await sweep_store(store, settings, max_silence_ms)
            metrics.set_camera_states(*camera_states)


async def sweep_store(
    store: Store, settings: Settings, max_silence_ms: float
) -> tuple[int, list[str]]:
    """Return the number of online cameras, and the offline cameras seen in the last day."""
    online_count, offline_cameras = 0, list[str]()
    for scan in await sweep_shards(store.connection, settings):
        online_count += len(scan.silence_ms)
        offline_cameras += (name for name in scan.recent_cameras if name not in scan.silence_ms)
        for name, silence_ms in scan.silence_ms.items():
            if silence_ms > max_silence_ms:
                await store.cameras.modify_camera(name, partial(_mark_offline, max_silence_ms))
        for name in scan.expired_cameras:
            await store.cameras.modify_camera(name, _delete_if_unused)
        for incident_id, name in scan.due_falls:
            await apply_timers(store, name, incident_id, settings)
    return online_count, offline_cameras


def _mark_offline(max_silence_ms: float, camera: CameraTransaction) -> None:
    if camera.last_report_ms and camera.now_ms - camera.last_report_ms > max_silence_ms:
        end_open_incidents(camera, "camera_offline")
        camera.set_offline()


def _delete_if_unused(camera: CameraTransaction) -> None:
    if camera.is_known and not camera.last_report_ms and not camera.has_settings:
        camera.delete_camera()
