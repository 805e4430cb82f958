"""Reads and resamples motion capture.

A motion is an array (frames, 17, 3) of COCO joint positions in metres, with Y up.
"""

import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from mocodad.poses.skeleton import Doubles
from scripts.simulation.body import ANKLES, blend_motions

CAPTURE_FPS = 24
ANKLE_HEIGHT_METRES = 0.08

_METRES_PER_STORED_UNIT = 0.002


@dataclass(frozen=True, slots=True, eq=False)
class MotionRecording:
    """One motion-capture recording, sampled at `CAPTURE_FPS`.

    `category` is "everyday", "run", "fight", "fall" or "other". A model inferred it from
    `description`, which is in lower case.
    """

    name: str
    category: str
    description: str
    motion: Doubles

    @classmethod
    def from_index_row(cls, directory: Path, row: dict[str, str]) -> Self:
        """Load the recording that `row` of `index.csv` describes, with the floor at Y = 0."""
        frame_deltas = np.load(directory / "trials" / f"{row['trial']}.npy")  # (17, 3, frames)
        motion = frame_deltas.cumsum(axis=-1).transpose(2, 0, 1) * _METRES_PER_STORED_UNIT
        lower_ankle_heights = motion[:, ANKLES, 1].min(axis=1)
        floor_height = np.percentile(lower_ankle_heights, 10) - ANKLE_HEIGHT_METRES
        motion[..., 1] -= floor_height
        return cls(row["trial"], row["guess"], row["description"].lower(), motion)


def read_recordings(directory: Path) -> list[MotionRecording]:
    """Read the recordings in `directory/index.csv`, except those flagged for a doubtful speed."""
    with (directory / "index.csv").open(encoding="utf-8", newline="") as index_file:
        rows = [row for row in csv.DictReader(index_file) if "speed" not in row["flags"]]
    return [MotionRecording.from_index_row(directory, row) for row in rows]


def resample_motion(motion: Doubles, seconds: Doubles) -> Doubles:
    """Interpolate `motion` linearly at `seconds`, which are clamped to its first and last frame."""
    last_index = len(motion) - 1
    fractional_indices = np.clip(seconds * CAPTURE_FPS, 0, last_index)
    previous_indices = fractional_indices.astype(int)
    next_indices = np.minimum(previous_indices + 1, last_index)
    weights = fractional_indices - previous_indices
    return blend_motions(motion[previous_indices], motion[next_indices], weights)
