"""Aggregation of window scores into actor scores and frame scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from mocodad.compilation import compile_kernel
from mocodad.poses.links import Link
from mocodad.poses.skeleton import Doubles, Indices
from mocodad.poses.windows import Windows
from mocodad.rows import Rows

UNSCORED = -1.0
"""The score of a pose that no window covers."""


@dataclass(frozen=True, slots=True)
class FrameScore:
    """A frame number, and the scores of the frame's scored actors by track ID."""

    frame: int
    actors: dict[str, float] = field(default_factory=dict)

    @property
    def score(self) -> float | None:
        """Eq. 10, or None if no actor has a score."""
        if not (scores := self.actors.values()):
            return None
        return math.fsum(scores) / len(scores) + math.log((1 + max(scores)) / (1 + min(scores)))


def select_scored(track_ids: Sequence[str], scores: list[float]) -> dict[str, float]:
    """Return `scores` by track ID, without those that are `UNSCORED` or NaN."""
    return dict(compress(zip(track_ids, scores, strict=True), map(UNSCORED.__lt__, scores)))


@compile_kernel
def apply_window_scores(
    links: Rows[Link], starts: Indices, ends: Indices, scores: Doubles, pose_scores: Doubles
) -> None:
    """Raise each pose's score to that of every window that covers it. A NaN score is skipped."""
    for window in range(len(ends)):
        index = ends[window]
        while True:
            if scores[window] > pose_scores[index]:
                pose_scores[index] = scores[window]
            if index == starts[window]:
                break
            index -= links[index].previous


def compute_frame_scores(
    windows: Windows, scores: Sequence[float], *, is_live: bool = False
) -> list[FrameScore]:
    """Return the final scores of every frame of `windows.clip`.

    If `is_live` is true, return live scores: a window applies only to its last frame.
    """
    clip, (starts, ends, *_) = windows.clip, windows.indices
    pose_scores = np.full(len(windows.links), UNSCORED)
    starts = ends if is_live else starts
    apply_window_scores(windows.links, starts, ends, np.array(scores, float), pose_scores)
    frames = [FrameScore(number, {}) for number in clip.frame_numbers.tolist()]
    for frame_index, track_index, score in zip(
        clip.frame_indices.tolist(), clip.track_indices.tolist(), pose_scores.tolist(), strict=True
    ):
        actors, track_id = frames[frame_index].actors, clip.track_ids[track_index]
        if score > actors.get(track_id, UNSCORED):  # Several tracks may share an ID.
            actors[track_id] = score
    return frames
