"""Compares the cameras that a server holds with an earlier revision, under one load generator.

python -m benchmarks.capacity [REVISION]

The trials are those of `mocodad bench`. The two versions alternate.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import typer

from benchmarks.revisions import RELEASE, check_out_versions
from mocodad_service.bench.capacity import is_trial_sustained, search_max_count, wait_for_recovery
from mocodad_service.bench.launch import launch_server
from mocodad_service.bench.load import encode_scene, run_parallel_trial

# People, frames a second, and the number of cameras that each version's search starts from.
SCENARIOS = (10, 25, (24, 76)), (50, 30, (5, 15)), (1, 10, (100, 320))
TRIAL_SECONDS = 8
LATENCY_CAMERA_COUNT = 4


def find_capacity(url: str, people: int, fps: int, initial_count: int) -> int:
    scene = encode_scene(people, fps)

    def is_sustainable(camera_count: int) -> bool:
        wait_for_recovery(url)
        trial = run_parallel_trial(url, scene, camera_count, fps, TRIAL_SECONDS, 1)
        print(
            f"  {camera_count} cameras: {trial.answered_fraction:.1%} answered, "
            f"{trial.warning_count} warned, p99 {1e3 * trial.compute_latency_percentile(99):.0f} ms"
        )
        return is_trial_sustained(trial)

    return search_max_count(is_sustainable, initial_count=initial_count)


def main(revision: str = typer.Argument(RELEASE)) -> None:
    with (
        check_out_versions(revision) as versions,
        TemporaryDirectory() as earlier_directory,
        TemporaryDirectory() as current_directory,
        launch_server(Path(earlier_directory), variables=versions[0]) as earlier_server,
        launch_server(Path(current_directory), variables=versions[1]) as current_server,
    ):
        urls, scene = (earlier_server.url, current_server.url), encode_scene(10, 25)
        trials = [
            run_parallel_trial(url, scene, LATENCY_CAMERA_COUNT, 25, TRIAL_SECONDS, 1)
            for url in 3 * urls
        ]
        p99_ms = [1e3 * trial.compute_latency_percentile(99) for trial in trials]
        earlier_ms, current_ms = np.median(np.reshape(p99_ms, (-1, 2)), axis=0)
        print(
            f"p99 of {LATENCY_CAMERA_COUNT} cameras: {earlier_ms:.1f} ms, now {current_ms:.1f} ms"
        )
        for people, fps, initial_counts in SCENARIOS:
            earlier, current = (
                find_capacity(url, people, fps, count)
                for url, count in zip(urls, initial_counts, strict=True)
            )
            print(f"{people} people at {fps} fps: {earlier} cameras, now {current}", flush=True)


if __name__ == "__main__":
    typer.run(main)
