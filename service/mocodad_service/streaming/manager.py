"""This replica's cameras: which connection owns each one, and their commits to the store."""

import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import tzinfo

from mocodad.incidents.incident import KINDS
from mocodad.incidents.session import ModelSpec
from mocodad.incidents.table import TrackTable
from mocodad_service.incidents.recording import IncidentReport
from mocodad_service.metrics import Metrics
from mocodad_service.protocol.limits import CLOSE_CODE_REPLACED, MAX_CAMERAS
from mocodad_service.store.connection import Fields, StoreUnavailableError
from mocodad_service.store.repositories import Store
from mocodad_service.store.sessions import SESSION_SECONDS
from mocodad_service.streaming.camera import CameraState
from mocodad_service.streaming.connection import Connection
from mocodad_service.streaming.ownership import Owner, OwnershipLostError, get_monotonic_ms

logger = logging.getLogger(__name__)

# A commit is retried if a concurrent write to its camera conflicts with it.
_MAX_COMMIT_ATTEMPTS = 5
# Disconnected cameras' sessions stay in memory, so that they can resume during a store outage.
_MAX_DISCONNECTED_SESSIONS = 100
# Address space for a saturated engine and its disconnected sessions, since growing the table would
# stall every camera.
_RESERVED_POSE_COUNT = 2**22


class CameraManager:
    """The camera states that this replica holds, and the connections that own them.

    The store determines a camera's owner. During a store outage, this replica applies the same
    rule locally. `states` is ordered from least to most recently used.
    """

    def __init__(self, store: Store, metrics: Metrics, timezone: tzinfo | None = None) -> None:
        self.states: dict[str, CameraState] = {}
        self.owner_connections: dict[str, Connection] = {}
        self._store, self._metrics = store, metrics
        self.table, self._timezone = TrackTable(_RESERVED_POSE_COUNT), timezone
        metrics.connected_cameras.set_function(lambda: len(self.owner_connections))
        metrics.camera_problems.list_problems = lambda: [
            (name, problem)
            for name in self.owner_connections
            for problem in self.states[name].problems
        ]

    def get_or_create_camera(self, name: str) -> CameraState:
        """Return a camera's state. At the limit, evict the least recently used unconnected one."""
        camera = self.states.pop(name, None) or CameraState(name, self._timezone)
        self.states[name] = camera
        if len(self.states) > 2 * MAX_CAMERAS:
            unconnected_names = (key for key in self.states if key not in self.owner_connections)
            evicted_camera = self.states.pop(next(unconnected_names))
            self._metrics.incidents_lost.inc(len(evicted_camera.outbox.unsent.incident_ids))
        return camera

    async def claim_camera(self, connection: Connection, seq: int | None, model: ModelSpec) -> bool:
        """Make `connection` its camera's owner, and return whether its session was resumed.

        `seq` is that of the connection's first valid message.
        """
        options = connection.options
        first_seq = (seq or 0) - connection.malformed_count
        camera = self.get_or_create_camera(options.camera)
        owner = Owner(
            id=secrets.token_hex(8),
            session=options.session or "",
            connect_time=connection.connect_time_ms,
            first_message_time=get_monotonic_ms(),
            is_resuming=first_seq > 0,
        )
        async with camera.claim_lock:
            owner = owner.succeed_owner(camera.owner, get_monotonic_ms())
            self._disconnect_owner(camera)
            await camera.idle_event.wait()
            camera.invalidate_store()
            stored_fields: Fields = {}
            # Wait for a failing store only to resume a session that is not in memory.
            is_in_memory = camera.can_resume(owner.session, first_seq)
            if not self._store.connection.is_failing or (owner.is_resuming and not is_in_memory):
                with suppress(StoreUnavailableError):
                    owner, stored_fields = await camera.claim_in_store(self._store, owner)
            is_resumed = camera.start_session(
                owner, options, first_seq, stored_fields, self.table, model
            )
            self.owner_connections[camera.name] = connection
            for kind in KINDS:  # Without a first sample of 0, `increase` misses an incident.
                self._metrics.incidents_raised.labels(camera.name, kind)
            self._metrics.active_tracks.labels(camera.name).set_function(
                lambda: camera.session.track_count if camera.session else 0
            )
            self._metrics.camera_threshold.labels(camera.name).set_function(
                lambda: camera.threshold
            )
        if owner.is_resuming and not is_resumed:
            connection.warnings.append("session_lost")
        return is_resumed

    def _disconnect_owner(self, camera: CameraState) -> None:
        if connection := self.owner_connections.get(camera.name):
            self.reject_connection(connection)
            self.remove_connection(connection)

    def reject_connection(self, connection: Connection) -> None:
        self._metrics.count_rejection("replaced")
        connection.close(
            CLOSE_CODE_REPLACED,
            "another connection owns this camera (a new session starts at seq 0)",
        )

    def remove_connection(self, connection: Connection) -> None:
        name = connection.options.camera
        if self.owner_connections.get(name) is connection:
            del self.owner_connections[name]
            self._metrics.active_tracks.remove(name)
            self._metrics.camera_threshold.remove(name)

    def release_stale_sessions(self) -> None:
        """Release disconnected cameras' sessions, except the most recent resumable ones."""
        retained_count = 0
        expiry_cutoff = time.monotonic() - SESSION_SECONDS
        for name, camera in reversed(self.states.items()):
            is_in_use = (
                name in self.owner_connections
                or camera.claim_lock.locked()
                or not camera.idle_event.is_set()
            )
            if camera.owner is None or is_in_use or camera.is_dirty:
                continue
            is_resumable = bool(camera.owner.session) and camera.snapshot_time > expiry_cutoff
            if is_resumable and retained_count < _MAX_DISCONNECTED_SESSIONS:
                retained_count += 1
            else:
                camera.release_session()

    def list_unsaved_alerts(self) -> list[IncidentReport]:
        """Return the reports that raise a fall or a fight, and whose commit has failed."""
        return [
            report._replace(replay_segments={})
            for camera in self.states.values()
            if camera.is_dirty
            for report in camera.outbox.unsent.values()
            if report.change in ("started", "updated")
            and report.incident.is_urgent
            and not report.incident.muted
        ]

    async def commit_cameras(self, cameras: Sequence[CameraState]) -> None:
        """Save `cameras` to the store.

        Afterwards each camera is either saved, or marked `is_dirty`, or has lost its session to
        another owner.
        """
        unsaved_cameras = cameras
        with suppress(StoreUnavailableError):
            for _ in range(_MAX_COMMIT_ATTEMPTS):
                if unsaved_cameras and not self._store.connection.is_failing:
                    unsaved_cameras = await self._try_commit(unsaved_cameras)
        for camera in unsaved_cameras:
            camera.invalidate_store()
            camera.is_dirty = True
            # The outbox holds no more incidents than the store would retain.
            dropped_count = camera.outbox.unsent.trim_ended(self._store.retention.max_incidents)
            self._metrics.incidents_lost.inc(dropped_count)

    async def _try_commit(self, cameras: Sequence[CameraState]) -> list[CameraState]:
        """Attempt one commit for each camera, and return the cameras that need a retry."""
        if stale_cameras := [camera for camera in cameras if camera.needs_read]:
            await self._read_cameras(stale_cameras)
        transactions, cameras_to_retry = {}, []
        for camera in cameras:
            if stored := camera.stored:
                if has_snapshot := camera.needs_snapshot:
                    await camera.mark_cache.refresh_marks(self._store.incidents, stored)
                transactions[camera] = camera.build_commit(has_snapshot=has_snapshot)
            elif camera.session or camera.is_dirty:
                cameras_to_retry.append(camera)
        results = await self._store.connection.execute_transactions(
            transactions.values(), is_urgent=True
        )
        for camera, replies in zip(transactions, results, strict=True):
            if replies is None:
                camera.invalidate_store()
                cameras_to_retry.append(camera)
            else:
                camera.mark_committed(replies)
        return cameras_to_retry

    async def _read_cameras(self, cameras: Sequence[CameraState]) -> None:
        read_start_ms = get_monotonic_ms()
        stored_cameras = await self._store.cameras.begin_transactions(
            {camera.name: camera.incident_ids for camera in cameras}, is_urgent=True
        )
        for camera in cameras:
            try:
                camera.load_stored(stored_cameras[camera.name], read_start_ms)
            except OwnershipLostError:
                self._disconnect_owner(camera)
                camera.release_session()

    async def close(self) -> None:
        """At shutdown, write the sessions to the store's disk, so that they survive its restart."""
        await self._store.connection.is_available()
        await self.commit_cameras([camera for camera in self.states.values() if camera.is_dirty])
        for camera in self.states.values():
            if not self._store.connection.is_failing and (
                transaction := camera.build_durable_commit()
            ):
                with suppress(StoreUnavailableError):
                    await self._store.connection.execute_transactions([transaction])
            if lost_count := len(camera.outbox.unsent.incident_ids):
                fields = {"camera": camera.name, "incidents": lost_count}
                logger.error("unsaved incidents lost: store unavailable at shutdown", extra=fields)
