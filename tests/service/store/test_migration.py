"""`tests/released/data` is a data directory of version 0.1.0, with its keys' TTLs removed.

Two cameras were sent the same clip: `yard` to the end, and `gate` until the middle of the
incident. `served.json.gz` has the messages, and that version's responses.
"""

import gzip
import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import redis

from mocodad_service.store.keys import SHARDS
from tests.datasets import run_cli
from tests.scenes import make_frames, simulate_fall_and_recovery
from tests.service.harness import (
    get_incident_changes,
    make_messages,
    run_server,
    run_store,
    wait_until,
)

RELEASE_DIRECTORY = Path(__file__).parents[2] / "released"
RECORDED = json.loads(gzip.decompress((RELEASE_DIRECTORY / "served.json.gz").read_bytes()))
LONG_RETENTION_VARIABLES = {"MOCODAD_INCIDENT_DAYS": "3650", "MOCODAD_OFFLINE_AFTER": "600"}


@pytest.mark.parametrize("store_type", ["data directory", "redis"])
def test_previous_release_data_is_migrated(tmp_path, store_type):
    shutil.copytree(RELEASE_DIRECTORY / "data", tmp_path / "my data")
    with ExitStack() as stack:
        options = []
        if store_type == "redis":
            options = ["--redis-url", stack.enter_context(run_store(tmp_path / "my data"))]
        server = stack.enter_context(run_server(tmp_path, *options, **LONG_RETENTION_VARIABLES))
        for expected in RECORDED["incidents"]:
            actual = server.http.get(f"/incidents/{expected['id']}").json()
            actual["replay"] = [
                {key: row[key] for key in expected["replay"][0]} for row in actual["replay"]
            ]
            assert ({key: actual[key] for key in expected}, actual["kind"]) == (expected, "unusual")
        unreviewed_ids = [
            expected["id"] for expected in RECORDED["incidents"] if not expected["verdict"]
        ]
        assert server.http.get("/incidents/overview").json()["unreviewed"] == len(unreviewed_ids)
        incidents = server.http.get("/incidents?verdict=unreviewed").json()
        assert {incident["id"] for incident in incidents} >= set(unreviewed_ids) != set()
        for expected, actual in zip(
            RECORDED["cameras"], server.http.get("/cameras").json(), strict=True
        ):
            assert actual["settings"].items() >= expected["settings"].items()

        # The session is not migrated, so the open incident ends and a new session starts.
        [started] = get_incident_changes(RECORDED["replies"])
        with server.connect_camera("gate", session="s") as camera:
            replies = camera.request_replies(RECORDED["messages"][80:])
        assert replies[0]["warnings"] == ["session_lost"]
        assert server.http.get(f"/incidents/{started['id']}").json()["end_reason"] == "restarted"


def test_restore_migrates_incidents_in_a_backup(tmp_path):
    """`backup` does not migrate, so its file holds the incidents as they were stored."""
    shutil.copytree(RELEASE_DIRECTORY / "data", tmp_path / "old")
    run_cli("backup", tmp_path / "backup.zip", "--data-dir", tmp_path / "old")
    with run_server(tmp_path, **LONG_RETENTION_VARIABLES) as server:
        run_cli("restore", tmp_path / "backup.zip", "--data-dir", tmp_path / "my data")
        for expected in RECORDED["incidents"]:
            actual = server.http.get(f"/incidents/{expected['id']}").json()
            assert [row["keypoints"] for row in actual["replay"]] == [
                row["keypoints"] for row in expected["replay"]
            ]
            assert (actual["verdict"], actual["state"]) == (expected["verdict"], "ended")
        assert len(RECORDED["incidents"]) == len(server.http.get("/incidents").json()) > 0


def test_migration_is_retried_when_a_full_store_recovers(tmp_path):
    shutil.copytree(RELEASE_DIRECTORY / "data", tmp_path / "my data")
    with run_store(tmp_path / "my data") as url, redis.from_url(url) as client:
        client.config_set("maxmemory", 1)
        with run_server(tmp_path, "--redis-url", url, **LONG_RETENTION_VARIABLES) as server:
            assert not client.keys("*:migrated")
            client.config_set("maxmemory", 0)
            wait_until(lambda: len(client.keys("*:migrated")) == len(SHARDS))
            for expected in RECORDED["incidents"]:
                replay = server.http.get(f"/incidents/{expected['id']}").json()["replay"]
                assert len(replay) == len(expected["replay"])


def test_falls_of_migration_1_are_indexed_and_expired_reminders_stay_off(tmp_path, redis_url):
    with (
        run_server(tmp_path, "--redis-url", redis_url) as server,
        server.connect_camera("a") as camera,
    ):
        messages = make_messages(make_frames(simulate_fall_and_recovery(1)), flush=True)
        fall = get_incident_changes(camera.request_replies(messages))[-1]
    with redis.from_url(redis_url) as store:
        store.delete(*store.keys("*:unacknowledged"), *store.keys("*:reminders"))
        store.mset(dict.fromkeys(store.keys("*:migrated"), 1))
        with run_server(tmp_path, "--redis-url", redis_url) as server:
            server.http.patch(f"/incidents/{fall['id']}", json={"verdict": "abnormal"})
            assert (len(store.keys("*:unacknowledged")), store.keys("*:reminders")) == (1, [])
