"""Compares the default model's single-core throughput with that of an earlier revision.

python -m benchmarks.release [REVISION]

Each version runs in a separate process, with its own starter model. The versions alternate, so that
variation in the machine's speed affects both equally.
"""

import os
import subprocess
import sys

import numpy as np
import typer

from benchmarks.revisions import RELEASE, check_out_versions

BATCH_SIZES = 1, 24, 256, 4096
ROUND_COUNT = 7

# Prints the median seconds per window for each batch size. It must use only names that exist in
# every compared revision.
_TIMING_PROGRAM = """
import statistics, sys, timeit
from mocodad import Detector
from mocodad.poses.simulator import simulate
from mocodad.poses.windows import find_windows

detector = Detector.load(device="cpu")
windows = find_windows(simulate(seed=0, seconds=60, people=10).clip, detector.fps)[:]
for size in map(int, sys.argv[1:]):
    batch = windows[:size]
    repeat = 9 + 4096 // (size + 20)
    times = timeit.repeat(lambda: detector.score_windows(batch), number=1, repeat=repeat)
    print(statistics.median(times) / size)
"""


def time_version(variables: dict[str, str]) -> list[float]:
    environment = os.environ | variables | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", _TIMING_PROGRAM, *map(str, BATCH_SIZES)]
    return list(map(float, subprocess.check_output(command, env=environment).split()))


def main(revision: str = typer.Argument(RELEASE)) -> None:
    with check_out_versions(revision) as versions:
        rounds = [[time_version(version) for version in versions] for _ in range(ROUND_COUNT)]
    print(f"{'batch':>6}{revision:>12}{'this':>12}  windows a second")
    window_seconds = np.median(rounds, axis=0)
    for size, earlier, current in zip(BATCH_SIZES, *window_seconds, strict=True):
        print(f"{size:>6}{1 / earlier:>12,.0f}{1 / current:>12,.0f}{earlier / current:>6.1f}x")


if __name__ == "__main__":
    typer.run(main)
