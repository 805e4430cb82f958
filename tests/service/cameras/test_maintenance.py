import asyncio
import signal
import time

import pytest

from mocodad_service.cameras.administration import update_settings
from mocodad_service.cameras.maintenance import sweep_store
from mocodad_service.metrics import Metrics
from mocodad_service.protocol.cameras import CameraSettings
from mocodad_service.settings import Retention, Settings
from mocodad_service.store.keys import get_camera_shard, get_shard_key
from mocodad_service.store.repositories import open_store
from tests.service.harness import read_stored_events, run_server

RETENTION = Retention(30 * 86_400, 500)


def test_offline_camera_is_listed_for_retention_period(redis_url):
    days_ago = {"recent": 0.1, "old": 29, "expired": 31, "configured": 31}

    async def main():
        async with open_store(redis_url, 60, RETENTION, Metrics()) as store:
            await update_settings(store, "configured", CameraSettings())
            await store.connection.execute_pipeline(
                (
                    "ZADD",
                    get_shard_key(get_camera_shard(name), index),
                    1000 * (time.time() - 86_400 * days),
                    name,
                )
                for name, days in days_ago.items()
                for index in ("cameras", "online", "brief")
            )
            await sweep_store(store, Settings(), 10_000)
            return await sweep_store(store, Settings(), 10_000), await store.cameras.list_cameras()

    (online_count, offline_names), cameras = asyncio.run(main())
    assert (online_count, offline_names) == (0, ["recent"])
    assert [info.camera for info in cameras] == ["configured", "old", "recent"]


@pytest.mark.slow
def test_server_stall_does_not_mark_cameras_offline(tmp_path, redis_url):
    with (
        run_server(tmp_path, "--redis-url", redis_url, MOCODAD_OFFLINE_AFTER="2") as server,
        server.connect_camera("gate") as camera,
    ):
        for frame_number in range(20):
            if frame_number == 12:
                server.process.send_signal(signal.SIGSTOP)
                time.sleep(2.5)
                server.process.send_signal(signal.SIGCONT)
            time.sleep(0.2)
            camera.request_reply({"frame": frame_number, "poses": []})
    assert [event["type"] for event in read_stored_events(redis_url, "gate")] == ["camera.online"]
