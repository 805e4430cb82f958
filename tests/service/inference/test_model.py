import math
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from mocodad.checkpoint.contents import STARTER_PATH
from mocodad.poses.simulator import simulate
from mocodad.poses.windows import find_windows
from mocodad_service.inference.model import ServedDetector
from tests.service.harness import (
    find_child_pids,
    make_messages,
    run_server,
    wait_for_child_pid,
    wait_until,
)


@pytest.fixture
def served_detector(small_checkpoint_path):
    served_detector = ServedDetector(lambda: None)
    served_detector.load_model(small_checkpoint_path, "cpu", "diffusion", "auto")
    return served_detector


def test_only_failing_windows_score_nan(served_detector, scene, monkeypatch):
    batch = find_windows(scene.clip, 25)[:7]
    score_windows = served_detector.detector.score_windows
    expected = score_windows(batch)
    batch.sizes[2], batch.keypoints[5] = -1, math.nan
    expected[2] = expected[5] = math.nan

    def score_or_raise(batch, *arguments):
        if (batch.sizes < 0).any():
            raise ZeroDivisionError
        return score_windows(batch, *arguments)

    monkeypatch.setattr(served_detector.detector, "score_windows", score_or_raise)
    scores, _ = served_detector.score_windows(batch)
    assert scores == pytest.approx(expected, abs=1e-5, nan_ok=True)
    [single_score], _ = served_detector.score_windows(batch[2:3])
    assert math.isnan(single_score)


@pytest.mark.parametrize(
    "failing_scorer", [lambda *_: 1 / 0, lambda batch, *_: [math.nan] * len(batch)]
)
def test_worker_exits_when_self_test_fails(served_detector, scene, monkeypatch, failing_scorer):
    monkeypatch.setattr(served_detector.detector, "score_windows", failing_scorer)
    with pytest.raises(SystemExit):
        served_detector.score_windows(find_windows(scene.clip, 25)[:7])


def test_low_fidelity_checkpoint_uses_diffusion_and_logs_throughput(starter, tmp_path, caplog):
    fidelity = starter.fidelity.model_copy(update={"correlation": 0.989})
    distilled = replace(starter.distilled, fidelity=fidelity)
    path = tmp_path / "model"
    replace(starter, distilled=distilled).save(path)
    model, _ = ServedDetector(lambda: None).load_model(path, "cpu", "auto", "auto")
    assert model.sampler == "diffusion"
    assert f"throughput is {model.windows_per_second} windows/s" in caplog.text
    assert "fidelity of 0.989" in caplog.text


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return bool(state) and not state.startswith(b"Z")


@pytest.mark.slow
def test_hung_or_killed_worker_is_restarted_and_exits_with_server(tmp_path):
    path = tmp_path / "model"
    shutil.copy(STARTER_PATH, path)
    messages = iter(make_messages(simulate(seed=2, seconds=300, people=1).clip))
    with (
        run_server(tmp_path, "--checkpoint", path) as server,
        server.connect_camera("gate") as camera,
    ):
        path.write_bytes(b"invalid checkpoint")
        camera.request_replies([next(messages) for _ in range(6)])
        for signal_number in (signal.SIGSTOP, signal.SIGKILL):
            worker_pid = wait_for_child_pid(server, "inference.model")
            os.kill(worker_pid, signal_number)
            wait_until(lambda: server.http.get("/readyz").status_code == 503)
            assert server.http.get("/readyz").json()["status"] == "model_unavailable"
            assert camera.request_reply(next(messages))["warnings"] == ["model_failed"]
            assert server.get_metric("mocodad_model_up") == 0
            assert not is_running(worker_pid)
            wait_until(lambda: server.http.get("/readyz").status_code == 200)
            assert camera.request_reply(next(messages))["score"] > 0
        child_pids = find_child_pids(server, "inference.")
        server.process.kill()
        wait_until(lambda: not any(map(is_running, child_pids)))
    assert len(child_pids) == 2
    assert "model process timed out after 5 s" in server.log.read_text()


def test_server_process_does_not_import_torch():
    code = "import sys, mocodad_service.lifecycle; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
