"""Rules for track IDs that are missing, duplicated or assigned to the wrong person.

Files, `POST /score` and streams all use these rules.
"""

import math
import re

import numpy as np

from mocodad.compilation import compile_helper, compile_kernel
from mocodad.poses.clip import Clip
from mocodad.poses.geometry import compute_joint_distance, compute_norm
from mocodad.poses.skeleton import Floats, Mask
from mocodad.poses.timing import is_pause

NO_ID = ""
MAX_BODY_LENGTHS_PER_SECOND = 6.0
"""The maximum plausible speed, that of a cyclist."""

# The IDs that trackers emit before a track is confirmed. 2⁶⁴ − 1 becomes 2⁶⁴ in a float.
_PLACEHOLDER_IDS = {"-1", str(2**64 - 1), str(2**64), "nan", "none", "null"}
_INTEGRAL_FLOAT_PATTERN = re.compile(r"(-?\d+)\.0+")
# The displacement allowed between frames, in addition to `MAX_BODY_LENGTHS_PER_SECOND`.
_JUMP_MARGIN_BODY_LENGTHS = 1.0


def normalise_track_id(value: object) -> str:
    """Convert a tracker's ID to a string, so that 7, 7.0 and "7" are one track.

    Return `NO_ID` for a placeholder such as -1, None or NaN.
    """
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not (value is None or type(value) in (str, int) or value != value):
        raise ValueError(f"expected a string or an integer, got {type(value).__name__}")
    track_id = str(value)
    if "." in track_id and (match := _INTEGRAL_FLOAT_PATTERN.fullmatch(track_id)):
        track_id = match[1]
    return NO_ID if track_id.lower() in _PLACEHOLDER_IDS else track_id


@compile_helper
def is_jump(displacement: complex, body_length: float, seconds: float) -> bool:
    """Return whether a centre's `displacement` in `seconds` is too large for one person."""
    max_body_lengths = _JUMP_MARGIN_BODY_LENGTHS + MAX_BODY_LENGTHS_PER_SECOND * seconds
    return compute_norm(displacement) > body_length * max_body_lengths


@compile_kernel
def select_duplicate(duplicates: Floats, previous_pose: Floats, seconds: float) -> int:
    """Return the index of the pose to keep among `duplicates`, which share a track ID.

    It is the nearest to the track's `previous_pose`, which is `seconds` old. After a pause, it is
    the most confident.
    """
    selected_index, min_cost = 0, math.inf
    for index in range(len(duplicates)):
        cost = compute_joint_distance(duplicates[index], previous_pose)
        if is_pause(seconds):
            cost = -float(duplicates[index, :, 2].sum())
        if cost < min_cost:
            selected_index, min_cost = index, cost
    return selected_index


def compute_deduplication_mask(clip: Clip) -> Mask:
    """Return a mask (poses,) that keeps one pose for each track in each frame of `clip`."""
    track_indices, keypoints = clip.track_indices, clip.keypoints
    times = clip.times[clip.frame_indices]
    # A group is the poses of one track in one frame. Each group's first pose is selected initially.
    is_track_start = np.diff(track_indices, prepend=-1) != 0
    is_group_start = is_track_start | (np.diff(clip.frame_indices, prepend=-1) != 0)
    selected_indices = np.flatnonzero(is_group_start)
    group_sizes = np.diff(selected_indices, append=len(is_group_start))
    for group in np.flatnonzero(group_sizes > 1).tolist():
        start_index, previous_index = selected_indices[group], selected_indices[group - 1]
        is_same_track = group > 0 and track_indices[previous_index] == track_indices[start_index]
        seconds = times[start_index] - times[previous_index] if is_same_track else math.inf
        duplicates = keypoints[start_index : start_index + group_sizes[group]]
        selected_indices[group] += select_duplicate(duplicates, keypoints[previous_index], seconds)
    return np.bincount(selected_indices, minlength=len(is_group_start)) > 0
