"""Compares the commands' wall time and peak memory with an earlier revision's. Needs Linux.

python -m benchmarks.commands [REVISION]
"""

import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import numpy as np
import typer

from benchmarks.readers import READ_SCRIPT, write_poses
from benchmarks.revisions import RELEASE, check_out_versions
from mocodad_service.bench.launch import MOCODAD_COMMAND, launch_server

SCORED_FORMATS = "trajectories", "stg-nf"
UNTRACKED_FORMATS = "alphapose", "openpose", "mmpose", "mediapipe"


def time_startup(variables: Mapping[str, str]) -> float:
    with TemporaryDirectory() as directory, httpx.Client(trust_env=False, timeout=60) as http:
        start_time = time.perf_counter()
        with launch_server(Path(directory), variables=variables) as server:
            http.get(f"{server.url}/readyz").raise_for_status()
            return time.perf_counter() - start_time


def measure_command(command: list[str], variables: Mapping[str, str]) -> str:
    start_time, environment = time.perf_counter(), {**os.environ, **variables}
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    assert process.returncode == 0
    return f"{time.perf_counter() - start_time:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def main(
    revision: str = typer.Argument(RELEASE), poses: int = 1_000_000, untracked_poses: int = 500_000
) -> None:
    with check_out_versions(revision) as versions:
        rounds = [list(map(time_startup, versions)) for _ in range(5)]
        earlier_seconds, current_seconds = np.median(rounds, axis=0)
        print(f"mocodad serve, until ready: {earlier_seconds:.1f} s; now {current_seconds:.1f} s")
        for name in (*SCORED_FORMATS, *UNTRACKED_FORMATS):
            with TemporaryDirectory() as directory:
                if name in SCORED_FORMATS:
                    write_poses(name, Path(directory), poses)
                    label, command = f"score {poses:,}", [*MOCODAD_COMMAND, "score", directory]
                else:
                    write_poses(name, Path(directory), untracked_poses)
                    label = f"read {untracked_poses:,}"
                    command = [sys.executable, "-c", READ_SCRIPT, directory]
                earlier, current = (measure_command(command, variables) for variables in versions)
                print(f"{label} poses as {name}: {earlier}; now {current}", flush=True)


if __name__ == "__main__":
    typer.run(main)
