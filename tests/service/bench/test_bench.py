import asyncio
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mocodad_service.bench.capacity import search_max_count
from mocodad_service.bench.launch import MOCODAD_COMMAND
from mocodad_service.bench.load import encode_scene, run_trial
from tests.datasets import run_cli


@given(st.integers(0, 1200))
def test_search_finds_capacity_within_ten_percent(capacity):
    result = search_max_count(lambda count: count <= capacity, limit=1000)
    assert 0.9 * min(capacity, 1000) <= result <= min(capacity, 1000)


def test_trial_scores_every_window(server):
    initial_count = server.get_metric("mocodad_windows_scored_total")
    trial = asyncio.run(
        run_trial(server.url, encode_scene(2, 25), camera_count=2, fps=25, seconds=0.4)
    )
    assert (trial.latencies.shape, trial.answered_fraction) == ((2, 10), 1)
    assert server.get_metric("mocodad_windows_scored_total") - initial_count == 2 * 2 * 5


def test_bench_uses_isolated_server(real_installation):
    lines = run_cli("bench", "--device", "cpu", "--cameras", 2, "--seconds", 1).stdout.splitlines()
    assert lines[0] == "The distilled sampler on cpu, 10 people at 25 fps"
    assert lines[2].split()[:2] == ["2", "100.0%"]


@pytest.mark.slow
def test_terminated_bench_removes_server_and_files(tmp_path):
    command, environment = [*MOCODAD_COMMAND, "bench"], os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert b"sampler" in process.stdout.readline()
        process.terminate()
        process.stdout.read()  # EOF requires the server to have closed the pipe too.
    assert not list(tmp_path.glob("mocodad-*"))


@pytest.mark.slow
def test_bench_reports_server_startup_error():
    [line] = run_cli("bench", "--checkpoint", "nowhere").stderr.splitlines()
    assert line.startswith("error: cannot read the checkpoint nowhere")
