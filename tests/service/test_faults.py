"""Fault injection on real processes: kills, suspension, data loss, overload and model reloads."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from dataclasses import replace

import httpx
import numpy as np
import pytest
import redis
from websockets import ConnectionClosed, InvalidStatus

from benchmarks.kills import run_with_restarts
from mocodad.checkpoint.contents import STARTER_PATH
from mocodad.poses.simulator import simulate
from mocodad_service.bench.load import encode_scene, run_trial
from tests.datasets import assert_same_scores
from tests.service.harness import (
    SHORT_TIMEOUT,
    find_child_pids,
    get_final_scores,
    get_incident_changes,
    make_messages,
    read_stored_events,
    run_server,
    wait_until,
)


@pytest.mark.parametrize(
    "stop_signal", [signal.SIGKILL, signal.SIGTERM], ids=lambda value: value.name
)
@pytest.mark.slow
def test_rolling_restarts_neither_lose_nor_duplicate_results(tmp_path, redis_url, stop_signal):
    baseline, restarted = run_with_restarts(tmp_path, redis_url, 3, stop_signal)
    assert_same_scores(restarted.final_scores, baseline.final_scores)
    assert restarted[1:] == baseline[1:]
    assert len(baseline.events) >= 2 * len(baseline.stored_incidents) > 0
    assert baseline.warnings == set()


def test_sigterm_fails_readiness_and_drains_received_messages(tmp_path, scene):
    with (
        run_server(tmp_path, MOCODAD_DRAIN_SECONDS="60") as server,
        server.connect_camera("gate") as camera,
    ):
        server.process.terminate()
        wait_until(lambda: server.http.get("/readyz").status_code == 503)
        assert server.http.post("/score", json={"windows": []}).status_code == 200
        with pytest.raises(InvalidStatus, match="503"), server.connect_camera("new"):
            pass
        messages = make_messages(scene.clip)[:60]
        for message in messages:
            camera.send(message)
        camera.socket.ping().wait()
        server.process.terminate()  # A second SIGTERM ends the drain period.
        assert [camera.receive()["frame"] for _ in messages] == list(range(60))
        with pytest.raises(ConnectionClosed, match="1012"):
            camera.receive()
        assert server.process.wait() == 0


def find_store_pid(server):
    """Return the PID of the server's embedded store, or 0 if it is not running."""
    command = ["pgrep", "-P", str(server.process.pid), "valkey"]
    return int(subprocess.run(command, capture_output=True).stdout or 0)


@pytest.mark.slow
def test_empty_restarted_store_is_repopulated(tmp_path, runner_clip):
    messages = make_messages(runner_clip, flush=True)

    def list_incident_cameras(server):
        reply = server.http.get("/incidents")
        return reply.is_success and sorted(incident["camera"] for incident in reply.json())

    with run_server(tmp_path, **SHORT_TIMEOUT) as server, server.connect_camera("steady") as steady:
        server.http.patch("/cameras/steady/settings", json={"sensitivity": 1.5})
        expected = get_final_scores(steady.request_replies(messages))
        store_pid = find_store_pid(server)
        os.kill(store_pid, signal.SIGSTOP)
        assert "store_unavailable" in steady.request_reply(messages[0])["warnings"]
        assert server.http.get("/readyz").json() == {"status": "ok", "store": "unavailable"}
        assert server.get_metric("mocodad_store_up") == 0
        with server.connect_camera("transient") as transient:
            assert_same_scores(get_final_scores(transient.request_replies(messages)), expected)

        shutil.rmtree(tmp_path / "my data/store/appendonlydir")
        os.kill(store_pid, signal.SIGKILL)
        wait_until(lambda: list_incident_cameras(server))
        wait_until(
            lambda: (
                steady.request_reply({"flush": True})
                and list_incident_cameras(server) == ["steady", "transient"]
            )
        )
        cameras = {info["camera"]: info for info in server.http.get("/cameras").json()}
        assert cameras["steady"]["settings"]["sensitivity"] == 1.5
        restarted_store_pid = find_store_pid(server)
        server.process.kill()
    assert restarted_store_pid != store_pid
    ps_command = ["ps", "-o", "stat=", "-p", str(restarted_store_pid)]
    wait_until(lambda: subprocess.run(ps_command, capture_output=True).stdout[:1] in (b"", b"Z"))


@pytest.mark.slow
def test_late_write_does_not_mask_store_data_loss(tmp_path, runner_clip):
    messages = make_messages(runner_clip, flush=True)
    with run_server(tmp_path, **SHORT_TIMEOUT) as server, server.connect_camera("gate") as camera:
        server.http.patch("/cameras/gate/settings", json={"sensitivity": 1.5})
        camera.request_replies(messages)
        store_pid = find_store_pid(server)
        os.kill(store_pid, signal.SIGSTOP)
        camera.request_replies(messages)
        shutil.rmtree(tmp_path / "my data/store/appendonlydir")
        os.kill(store_pid, signal.SIGKILL)
        wait_until(lambda: (reply := server.http.get("/incidents")).is_success and reply.json())
        wait_until(
            lambda: (
                camera.request_reply({"flush": True})
                and len(server.http.get("/incidents").json()) == 2
            )
        )
        assert server.http.get("/cameras").json()[0]["settings"]["sensitivity"] == 1.5


@pytest.mark.slow
def test_camera_connecting_during_store_outage_keeps_settings(tmp_path, runner_clip):
    messages = make_messages(runner_clip, flush=True)
    with run_server(tmp_path, **SHORT_TIMEOUT) as server:
        server.http.patch("/cameras/gate/settings", json={"muted_until": "2999-01-01T00:00Z"})
        with server.connect_camera("gate") as camera:
            changes_before_outage = get_incident_changes(camera.request_replies(messages))
        store_pid = find_store_pid(server)
        os.kill(store_pid, signal.SIGSTOP)
        try:
            with server.connect_camera("gate") as camera:
                changes_during_outage = get_incident_changes(camera.request_replies(messages))
        finally:
            os.kill(store_pid, signal.SIGCONT)
    assert [change["muted"] for change in changes_before_outage] == [True, True]
    assert [change["muted"] for change in changes_during_outage] == [True, True]


@pytest.mark.slow
def test_server_stops_store_after_watchdog_is_killed(tmp_path):
    with run_server(tmp_path) as server:
        watchdog_pid = subprocess.check_output(
            ["pgrep", "-P", str(find_store_pid(server)), "-x", "sh"]
        )
        os.kill(int(watchdog_pid), signal.SIGKILL)
        server.process.terminate()
        assert server.process.wait(timeout=30) == 0


@pytest.mark.slow
def test_sighup_reloads_model_mid_stream_and_rejects_invalid_checkpoint(
    tmp_path, starter, runner_clip
):
    path = tmp_path / "model"
    shutil.copy(STARTER_PATH, path)
    messages = iter(make_messages(simulate(seed=2, seconds=600, people=1).clip))
    with (
        run_server(tmp_path, "--checkpoint", path) as server,
        server.connect_camera("gate") as camera,
    ):
        replies, initial_model_id = [], server.http.get("/model").json()["id"]

        def send_frame_and_get_model():
            replies.append(camera.request_reply(next(messages)))
            return server.http.get("/model").json()

        path.write_bytes(b"half a file")
        server.process.send_signal(signal.SIGHUP)
        reload_error = wait_until(lambda: send_frame_and_get_model()["reload_error"])
        assert "not a mocodad checkpoint" in reload_error
        assert send_frame_and_get_model()["id"] == initial_model_id

        initial_threshold = server.http.get("/cameras").json()[0]["threshold"]
        thresholds = [
            row.model_copy(update={"window": 9 * row.window})
            for row in starter.calibration.thresholds
        ]
        calibration = starter.calibration.model_copy(update={"thresholds": thresholds})
        replace(starter, calibration=calibration).save(path)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: send_frame_and_get_model()["id"] != initial_model_id)
        assert send_frame_and_get_model()["reload_error"] is None
        replies.append(camera.request_reply({"flush": True}))
        new_threshold = server.http.get("/cameras").json()[0]["threshold"]
        assert new_threshold == pytest.approx(9 * initial_threshold, rel=1e-3)
        wait_until(lambda: len(find_child_pids(server, "inference.model")) == 1)
    final_scores = get_final_scores(replies)
    assert [frame["frame"] for frame in final_scores] == list(range(len(replies) - 1))
    assert None not in [frame["score"] for frame in final_scores[6:-6]]
    assert get_incident_changes(replies) == []


def test_stalled_client_does_not_block_other_cameras(server, scene):
    upgrade_request = (
        b"GET /cameras/stalled/stream HTTP/1.1\r\nHost: 127.0.0.1\r\nUpgrade: websocket\r\n"
        b"Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
        b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    # A masked text frame with an invalid message. The error reply quotes the long field name.
    message = json.dumps({"x" * 20_000: 1}).encode()
    frame = b"\x81\xfe" + len(message).to_bytes(2) + bytes(4) + message
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as stalled_client:
        stalled_client.sendall(upgrade_request)
        assert b" 101 " in stalled_client.recv(1000)
        stalled_client.settimeout(1)
        with pytest.raises(TimeoutError):
            stalled_client.sendall(frame * 5000)
        with server.connect_camera("healthy") as camera:
            assert camera.request_replies(make_messages(scene.clip)[:10])[-1]["score"] > 0


def test_in_flight_request_bodies_are_bounded_and_released(server):
    request_head = b"POST /score HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 33000000\r\n\r\n"

    def post_padded_request():
        return server.http.post("/score", content=b'{"windows": []}' + b" " * 2**22)

    # A probe that overtakes a slow client's last bytes gets that client refused, and not itself.
    def probe_beside_slow_clients():
        with ExitStack() as stack, suppress(ConnectionError):
            for _ in range(3):
                slow_client = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
                stack.enter_context(slow_client).sendall(request_head + b" " * 32_900_000)
            time.sleep(0.5)
            return post_padded_request().headers.get("retry-after")

    assert wait_until(probe_beside_slow_clients) == "1"
    wait_until(lambda: post_padded_request().status_code == 200)


def test_camera_limit_rejects_new_cameras_but_allows_reconnects(tmp_path, runner_clip):
    with (
        run_server(tmp_path, MOCODAD_MAX_CAMERAS="1") as server,
        server.connect_camera("existing") as camera,
    ):
        camera.request_reply(make_messages(runner_clip)[0])
        with pytest.raises(InvalidStatus) as rejection, server.connect_camera("new"):
            pass
        assert rejection.value.response.headers["retry-after"] == "1"
        with server.connect_camera("existing") as reconnected:
            assert reconnected.request_reply(make_messages(runner_clip)[0])["frame"] == 0


@pytest.mark.slow
def test_full_store_is_unavailable_and_logged_once_without_poses(tmp_path, redis_url, runner_clip):
    messages = iter(make_messages(simulate(seed=2, seconds=300, people=1).clip))
    with (
        run_server(tmp_path, "--redis-url", redis_url, MOCODAD_OFFLINE_AFTER="2") as server,
        server.connect_camera('a"b') as camera,
        redis.Redis.from_url(redis_url) as store,
    ):
        camera.request_reply(make_messages(runner_clip)[0])
        store.config_set("maxmemory", 1)
        assert server.http.get("/readyz").json()["store"] == "unavailable"
        invalid_message = {"frame": 1, "poses": [{"keypoints": [[654.321]]}]}
        camera.request_replies([*make_messages(runner_clip, flush=True)[1:], invalid_message])
        deadline = time.monotonic() + 3  # Longer than MOCODAD_OFFLINE_AFTER.
        wait_until(
            lambda: (
                "store_unavailable" in camera.request_reply(next(messages))["warnings"]
                and time.monotonic() > deadline
            )
        )
        store.config_set("maxmemory", 0)
        wait_until(lambda: not camera.request_reply(next(messages))["warnings"])
    event_types = [event["type"] for event in read_stored_events(redis_url, 'a"b')]
    assert event_types == ["camera.online", "incident.started", "incident.ended"]
    records = list(map(json.loads, server.log.read_text().splitlines()))
    store_messages = [record["message"] for record in records if "store" in record["message"]]
    assert store_messages == ["the store is unavailable", "the store has recovered"]
    assert max(len(json.dumps(record)) for record in records) < 400
    assert "654.321" not in server.log.read_text()


@pytest.mark.slow
def test_cameras_that_connect_at_once_are_admitted_as_capacity_allows(tmp_path):
    """The diffusion sampler holds only a few such cameras on any CPU."""
    scene = encode_scene(people=1, fps=10)
    with run_server(tmp_path, "--sampler", "diffusion") as server:
        camera_count = server.http.get("/model").json()["windows_per_second"] // 10 * 2 + 4
        trial = asyncio.run(run_trial(server.url, scene, camera_count, 10, 10))
        rejected_count = server.get_metric("mocodad_refusals_total", reason="overloaded")
    assert 0 < rejected_count < camera_count
    is_admitted = np.isfinite(trial.latencies).mean(axis=1) > 0.6
    assert (is_admitted[0], is_admitted[-1]) == (True, False)
