"""Starting, stopping and restarting real processes."""

import os
import signal
import socket
import subprocess
from dataclasses import replace

import pytest
import redis
from websockets import ConnectionClosed

from mocodad.checkpoint.contents import Checkpoint
from mocodad.scoring.detector import Detector
from mocodad_service.bench.launch import MOCODAD_COMMAND
from tests.datasets import assert_same_scores, make_frame, run_cli
from tests.service.harness import (
    SHORT_TIMEOUT,
    get_final_scores,
    make_messages,
    read_pose_buffer,
    run_server,
    wait_until,
)

MESSAGES = make_messages([make_frame(index) for index in range(14)], seq=True, flush=True)


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGKILL"])
@pytest.mark.slow
def test_session_resumes_mid_window_after_restart(
    server, small_checkpoint_path, scene, tmp_path, signal_name
):
    messages = make_messages(list(scene.clip)[:20], seq=True, flush=True)
    with server.connect_camera("undisturbed", session=signal_name) as camera:
        expected = get_final_scores(camera.request_replies(messages))

    with (
        run_server(tmp_path, "--checkpoint", small_checkpoint_path) as first_server,
        first_server.connect_camera("c", session="s") as camera,
    ):
        replies_before = camera.request_replies(messages[:9])
        first_server.process.send_signal(getattr(signal, signal_name))
        assert first_server.process.wait() == (0 if signal_name == "SIGTERM" else -9)
    # The data directory's lock is released only after the first server's store exits.
    with (
        run_server(tmp_path, "--checkpoint", small_checkpoint_path) as restarted_server,
        restarted_server.connect_camera("c", session="s") as camera,
    ):
        repeated_reply, *replies_after = camera.request_replies(messages[8:])
    assert repeated_reply == replies_before[8]
    assert replies_after[0]["score"] is not None
    assert_same_scores(get_final_scores(replies_before + replies_after), expected)


def test_replicas_share_sessions_through_redis(small_checkpoint_path, redis_url, tmp_path):
    other_checkpoint = replace(
        Checkpoint.load(small_checkpoint_path), noise=-Checkpoint.load(small_checkpoint_path).noise
    )
    (tmp_path / "my data").mkdir()
    other_checkpoint.save(tmp_path / "my data/model.safetensors")
    with (
        run_server(
            tmp_path, "--checkpoint", small_checkpoint_path, "--redis-url", redis_url
        ) as first_replica,
        run_server(tmp_path, MOCODAD_REDIS_URL=redis_url) as second_replica,
        first_replica.connect_camera("gate", session="s") as old_camera,
        second_replica.connect_camera("gate", session="s") as new_camera,
        redis.from_url(redis_url) as store,
    ):
        assert (
            second_replica.http.get("/model").json()["id"]
            == Detector(other_checkpoint, device="cpu").id
        )
        old_camera.request_replies(MESSAGES[:8])
        assert [pose["frame"] for pose in read_pose_buffer(store, "gate", "a")] == list(range(8))

        # With a different model, the open frames are finalised and the poses are kept.
        reply = new_camera.request_reply(MESSAGES[8])
        assert [final_score["frame"] for final_score in reply["final"]] == [3, 4, 5, 6, 7]
        assert reply["score"] is not None
        with pytest.raises(ConnectionClosed, match="4409"):
            old_camera.request_reply(MESSAGES[8])


def test_store_stall_keeps_scoring_and_rewrites_session(small_checkpoint_path, redis_url, tmp_path):
    with (
        run_server(
            tmp_path,
            "--checkpoint",
            small_checkpoint_path,
            "--redis-url",
            redis_url,
            **SHORT_TIMEOUT,
        ) as server,
        server.connect_camera("gate") as camera,
        redis.from_url(redis_url) as store,
    ):
        messages = (make_messages([make_frame(index)])[0] for index in range(10**6))
        camera.request_replies([next(messages) for _ in range(6)])
        pid = store.info()["process_id"]
        store.flushall()
        os.kill(pid, signal.SIGSTOP)
        try:
            reply = camera.request_reply(next(messages))
            assert server.http.get("/readyz").json() == {"status": "ok", "store": "unavailable"}
        finally:
            os.kill(pid, signal.SIGCONT)
        assert (reply["score"] > 0, reply["warnings"]) == (True, ["store_unavailable"])
        assert server.get_metric("mocodad_store_errors_total") > 0
        wait_until(lambda: not camera.request_reply(next(messages))["warnings"])
        assert 7 in [pose["frame"] for pose in read_pose_buffer(store, "gate", "a")]


def run_failing_command(*args):
    result = subprocess.run(
        [*MOCODAD_COMMAND, *map(str, args)], capture_output=True, text=True, timeout=60
    )
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    return line


@pytest.mark.slow
def test_startup_failure_prints_one_line(server, tmp_path):
    serve_args = "serve", "--port", 0, "--data-dir", tmp_path
    assert "not a mocodad checkpoint" in run_failing_command(*serve_args, "--checkpoint", __file__)
    assert "already in use" in run_failing_command(
        *serve_args, "--port", server.url.rpartition(":")[2]
    )
    assert "another mocodad" in run_failing_command(
        *serve_args, "--data-dir", server.log.parent / "my data"
    )
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{non_listening_socket.getsockname()[1]}"
        line = run_failing_command(*serve_args, "--redis-url", f"redis://:hunter2@{address}")
        assert address in line
        assert "hunter2" not in line
        assert "cannot connect" in run_cli("replay", ".", "--url", f"http://{address}").stderr


@pytest.mark.slow
def test_demo_prints_camera_scores(real_installation):
    command = [*MOCODAD_COMMAND, "demo", "--port", "0", "--seconds", "3"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    name, frame_count, score, *_ = next(
        line.split() for line in reversed(result.stdout.splitlines()) if "lobby" in line
    )
    assert (name, int(frame_count) > 5, float(score) > 0) == ("demo-lobby", True, True)
