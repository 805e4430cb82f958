"""`serve --workers 3`, with real processes."""

import os
import shutil
import signal
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest
from websockets import ConnectionClosed, InvalidStatus

from mocodad.checkpoint.contents import STARTER_PATH
from tests.datasets import assert_same_scores
from tests.service.harness import (
    find_child_pids,
    get_final_scores,
    get_incident_changes,
    make_messages,
    run_server,
    wait_until,
)

NAMES = "abcdef"


@pytest.fixture(scope="module")
def checkpoint_path(tmp_path_factory):
    return shutil.copy(STARTER_PATH, tmp_path_factory.mktemp("model") / "model")


@pytest.fixture(scope="module")
def pool_server(tmp_path_factory, checkpoint_path):
    options = "--workers", 3, "--checkpoint", checkpoint_path
    with run_server(tmp_path_factory.mktemp("pool"), *options, MOCODAD_MAX_CAMERAS="6") as server:
        yield server


@pytest.fixture
def server(pool_server):
    """The server, with all its workers ready and no camera connected."""
    wait_until(lambda: pool_server.get_metric("mocodad_workers") == 3)
    wait_until(lambda: pool_server.get_metric("mocodad_connected_cameras") == 0)
    time.sleep(0.6)  # The server polls its workers' connection counts.
    return pool_server


def connect_cameras(stack, server, prefix):
    return {
        prefix + name: stack.enter_context(server.connect_camera(prefix + name, session="s"))
        for name in NAMES
    }


def test_workers_share_one_model_one_store_and_one_set_of_metrics(server, runner_clip):
    messages = make_messages(runner_clip, seq=True, flush=True)
    initial_count = server.get_metric("mocodad_windows_scored_total")
    with ExitStack() as stack:
        cameras = connect_cameras(stack, server, "shared-")
        replies = [camera.request_replies(messages) for camera in cameras.values()]
        assert server.get_metric("mocodad_connected_cameras") == 6
        assert server.get_metric("mocodad_windows_scored_total") - initial_count == 6 * 95
        assert server.get_metric("mocodad_model_up") == server.get_metric("mocodad_store_up") == 1
        assert {server.get_metric("mocodad_active_tracks", camera=name) for name in cameras} == {0}
        with pytest.raises(InvalidStatus, match="503"), server.connect_camera("seventh"):
            pass
    for camera_replies in replies:
        assert_same_scores(get_final_scores(camera_replies), get_final_scores(replies[0]))
    assert {incident["camera"] for incident in server.http.get("/incidents").json()} >= {*cameras}
    assert len(find_child_pids(server, "inference.model")) == 1


def test_workers_reject_invalid_handshakes(server):
    with ExitStack() as stack:
        for index in range(3):  # Each connection makes the next go to another engine.
            with pytest.raises(InvalidStatus, match="422"), server.connect_camera("x", fps=0):
                pass
            headers = {"Origin": "http://example.org"}
            with pytest.raises(InvalidStatus, match="403"), server.connect_camera("x", headers):
                pass
            stack.enter_context(server.connect_camera(f"idle-{index}"))


@pytest.mark.slow
def test_killed_worker_is_replaced_while_its_cameras_resume(server, runner_clip):
    messages = make_messages(runner_clip, seq=True, flush=True)
    with ExitStack() as stack:
        cameras = connect_cameras(stack, server, "killed-")
        replies = {name: camera.request_replies(messages[:85]) for name, camera in cameras.items()}
        scored_count = server.get_metric("mocodad_windows_scored_total")
        os.kill(find_child_pids(server, "worker")[0], signal.SIGKILL)
        wait_until(lambda: server.get_metric("mocodad_workers") == 2)
        assert server.get_metric("mocodad_windows_scored_total") == scored_count
        moved_count = 0
        for name, camera in cameras.items():
            try:
                replies[name] += camera.request_replies(messages[85:])
            except ConnectionClosed:
                moved_count += 1
                with server.connect_camera(name, session="s") as moved_camera:
                    replies[name] += moved_camera.request_replies(messages[85:])
    assert moved_count == 2
    for camera_replies in replies.values():
        assert_same_scores(get_final_scores(camera_replies), get_final_scores(replies["killed-a"]))
        started, ended = get_incident_changes(camera_replies)
        assert started["id"] == ended["id"]
    wait_until(lambda: server.get_metric("mocodad_workers") == 3)


@pytest.mark.slow
def test_metrics_do_not_wait_for_hung_worker(server):
    pids = find_child_pids(server, "worker")
    os.kill(pids[0], signal.SIGSTOP)
    try:
        assert server.get_metric("mocodad_workers") == 3
    finally:
        os.kill(pids[0], signal.SIGCONT)
    assert find_child_pids(server, "worker") == pids


@pytest.mark.slow
def test_workers_follow_model_restart_and_reload(server, checkpoint_path, starter, runner_clip):
    messages = make_messages(runner_clip, flush=True)

    def get_model_ids(cameras):
        """Return the models in each camera's incidents, or None if it gets no scores."""
        replies = [camera.request_replies(messages) for camera in cameras]
        if any(reply[-2]["score"] is None for reply in replies):
            return None
        return {change["model"] for reply in replies for change in get_incident_changes(reply)}

    with ExitStack() as stack:
        cameras = [stack.enter_context(server.connect_camera(name)) for name in "xyz"]
        initial_ids = get_model_ids(cameras)
        os.kill(find_child_pids(server, "inference.model")[0], signal.SIGKILL)
        assert get_model_ids(cameras) is None
        wait_until(lambda: get_model_ids(cameras) == initial_ids)
        calibration = starter.calibration.model_copy(update={"incident_threshold": 0.5})
        replace(starter, calibration=calibration).save(checkpoint_path)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.http.get("/model").json()["threshold"] == 0.5)
        wait_until(lambda: get_model_ids(cameras) == {server.http.get("/model").json()["id"]})


@pytest.mark.slow
def test_shutdown_drains_workers_and_keeps_their_sessions(tmp_path, runner_clip):
    messages = make_messages(runner_clip, seq=True)
    with run_server(tmp_path, "--workers", 2) as server, ExitStack() as stack:
        cameras = connect_cameras(stack, server, "")
        for camera in cameras.values():
            camera.request_replies(messages[:10])
        server.process.terminate()
        for camera in cameras.values():
            with pytest.raises(ConnectionClosed, match="1012"):
                camera.receive()
        assert server.process.wait() == 0
    with run_server(tmp_path) as server, ExitStack() as stack:
        for camera in connect_cameras(stack, server, "").values():
            assert camera.request_reply(messages[10])["score"] > 0
