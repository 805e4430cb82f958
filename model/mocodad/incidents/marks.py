"""Marks: motions that an operator has labelled normal, and matching of live motion against them.

A mark is computed from an incident's poses alone, so it is independent of the checkpoint.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from mocodad.incidents.history import LAGS, ClipHistory
from mocodad.incidents.incident import FALL, KINDS, UNUSUAL, Kind
from mocodad.incidents.recogniser import POSITIONS, VELOCITIES, WEIGHTS, compute_features
from mocodad.incidents.replay import ReplayPose
from mocodad.poses.clip import Clip
from mocodad.poses.sides import swap_sides
from mocodad.poses.skeleton import JOINT_COUNT, Floats, Mask

MAX_MARKS = 20
"""Only this many of a camera's latest marks are used."""

# For each kind, the descriptor distance below which a motion matches a mark. A fight's is smaller,
# since a match by either person suppresses both. docs/accuracy.md has the numbers of false and true
# incidents that these values suppress.
_MAX_MATCH_DISTANCES: dict[Kind, float] = {"fight": 1.0, "running": 1.55, "unusual": 1.55}
# A descriptor uses this many of the newest lags, which cover about one second.
_DESCRIPTOR_LAG_COUNT = 9
_MIRROR_SCALE = np.array([-1, 1, 1], np.float32)


def compute_motion_descriptors(histories: Floats) -> Floats:
    """Return a vector per person: each joint's mean position, velocity and speed along each axis.

    `histories` is (people, lags, 12, 3). Like the recogniser's features, a descriptor is invariant
    to the person's position and size in the image.
    """
    is_recent = np.arange(len(LAGS)) <= _DESCRIPTOR_LAG_COUNT
    recent_poses = histories * is_recent[:, None, None]
    features = compute_features(recent_poses[:, None])[:, :_DESCRIPTOR_LAG_COUNT]
    positions, velocities = features[..., POSITIONS], features[..., VELOCITIES]
    weights = np.tile(features[..., WEIGHTS].repeat(2, axis=2), 3)
    values = np.concatenate([positions, velocities, np.abs(velocities)], axis=2)
    means: Floats = (values * weights).sum(axis=1) / np.maximum(weights.sum(axis=1), 1e-6)
    return means


class Mark(NamedTuple):
    """A false incident's kind, and the motion descriptors of its samples and their mirrors."""

    kind: Kind
    descriptors: Floats

    @classmethod
    def from_replay(
        cls, kind: Kind, replay: Sequence[ReplayPose], first_frame: int, last_frame: int
    ) -> list[Self]:
        """Build a mark from the frames `first_frame` to `last_frame` of an incident's `replay`.

        Return a list of one mark, or an empty list for a fall or if there are no such frames.
        """
        if not replay or kind == "fall":
            return []
        numbers, times, _, poses, _ = zip(*replay, strict=True)
        frames, keypoints = np.arange(len(replay)), np.array(poses)
        mirrored = swap_sides(keypoints, np.ones(JOINT_COUNT // 2, bool)) * _MIRROR_SCALE
        histories = []
        for track in (keypoints, mirrored):
            clip = Clip(
                "", None, np.array(numbers), np.array(times), ("",), 0 * frames, frames, track
            )
            history = ClipHistory(clip)
            sampled_numbers = clip.frame_numbers[history.sample_frames]
            is_marked = (first_frame <= sampled_numbers) & (sampled_numbers <= last_frame)
            end_frames = history.sample_frames[is_marked]
            histories.append(history.gather_poses(0 * end_frames, end_frames))
        if not is_marked.any():
            return []
        return [cls(kind, compute_motion_descriptors(np.concatenate(histories)))]


def find_suppressed_kinds(histories: Floats, marks: Sequence[Mark]) -> Mask:
    """Return a mask (people, kinds) of the kinds to suppress because the motion matches a mark.

    A mark suppresses its own kind and `unusual`. A fall is never suppressed.
    """
    descriptors = compute_motion_descriptors(histories)
    is_suppressed = np.zeros((len(histories), len(KINDS)), bool)
    for mark in marks:
        distances = np.linalg.norm(descriptors[:, None] - mark.descriptors, axis=2).min(axis=1)
        is_match = distances < _MAX_MATCH_DISTANCES[mark.kind]
        is_suppressed[:, [KINDS.index(mark.kind), UNUSUAL]] |= is_match[:, None]
    is_suppressed[:, FALL] = False
    return is_suppressed
