"""Detects a camera that is mounted sideways or upside down, from how people walk in its image.

A still person cannot show it, since one who stands in a rotated image looks like one who lies on
the floor. But only an upright person keeps moving at right angles to their trunk.
"""

import math

import numpy as np

from mocodad.compilation import compile_helper
from mocodad.incidents.history import LAGS
from mocodad.incidents.table import NONE, CameraRow
from mocodad.poses.geometry import compute_norm, get_joint
from mocodad.poses.skeleton import Floats, Indices, as_points

PRIOR_UPRIGHT_SECONDS = 0.25
"""A new camera counts as having seen this much upright walking."""

# Three samples of a history, about 0.75 s apart.
_LAG_INDICES = np.searchsorted(LAGS, [0, 8, 15])
# The indices of left joints among a history's twelve joints.
_SHOULDER, _HIP, _KNEE = _TRUNK_AND_THIGH_JOINTS = 0, 6, 8
# As fractions of the length from shoulders to knees: how far a walker moves between two samples,
# and how much the gap between their knees varies.
_MIN_STRIDE_RATIO = 0.25
_MIN_KNEE_SWING_RATIO = 0.1
# The last this many seconds of walking decide the orientation.
_MEMORY_SECONDS = 20.0
# Another orientation is adopted when it has this many times the walking of the current one.
_SWITCH_RATIO = 3


@compile_helper
def record_walkers(camera: CameraRow, histories: Floats) -> bool:
    """Update the camera's orientation from its people's `histories`. Return whether it changed."""
    counts = np.zeros(4)
    for history in histories:
        turns = _find_walking_turns(history)
        if turns != NONE:
            counts[turns] += 1
    walker_count = counts.sum()
    if not walker_count:
        return False
    seconds, elapsed_seconds, best_turns = camera.walking_seconds, camera.recognition_seconds, 0
    for turns in range(4):
        seconds[turns] *= 1 - elapsed_seconds / _MEMORY_SECONDS
        seconds[turns] += elapsed_seconds * counts[turns] / walker_count
        if seconds[turns] > seconds[best_turns]:
            best_turns = turns
    if seconds[best_turns] <= _SWITCH_RATIO * seconds[camera.quarter_turns]:
        return False
    camera.quarter_turns = best_turns
    return True


@compile_helper
def _get_midpoint(pose: Floats, left_joint: int) -> complex:
    return (get_joint(pose, left_joint) + get_joint(pose, left_joint + 1)) * 0.5


@compile_helper
def _find_walking_turns(history: Floats) -> int:
    """Return the trunk's quarter turns from upright if the person walks across the image, or NONE.

    `history` is (lags, 12, 3).
    """
    turns, axis = NONE, 0j
    for lag in _LAG_INDICES:
        pose = history[lag]
        for joint in _TRUNK_AND_THIGH_JOINTS:
            if pose[joint, 2] == 0 or pose[joint + 1, 2] == 0:
                return NONE
        hips = _get_midpoint(pose, _HIP)
        trunk, thighs = _get_midpoint(pose, _SHOULDER) - hips, hips - _get_midpoint(pose, _KNEE)
        turns = _to_quarter_turns(trunk) if turns == NONE else turns
        # The trunk and the thighs keep one direction, and neither is foreshortened.
        is_straight = _to_quarter_turns(trunk) == _to_quarter_turns(thighs) == turns
        if not (is_straight and 0.8 < compute_norm(trunk) / compute_norm(thighs) < 2.5):
            return NONE
        axis += (trunk + thighs) * (1 / len(_LAG_INDICES))
    axis_length = compute_norm(axis)
    min_stride, max_stride = math.inf, -math.inf
    for index in range(1, len(_LAG_INDICES)):
        later, earlier = history[_LAG_INDICES[index - 1]], history[_LAG_INDICES[index]]
        for joint in _TRUNK_AND_THIGH_JOINTS:
            step = _get_midpoint(earlier, joint) - _get_midpoint(later, joint)
            stride = (step * axis.conjugate()).imag / axis_length  # At right angles to `axis`.
            min_stride, max_stride = min(min_stride, stride), max(max_stride, stride)
    # Someone who is dragged along the floor also moves that way, but takes no steps.
    min_gap, max_gap = math.inf, 0.0
    for lag in range(_LAG_INDICES[1]):
        gap = compute_norm(get_joint(history[lag], _KNEE) - get_joint(history[lag], _KNEE + 1))
        min_gap, max_gap = min(min_gap, gap), max(max_gap, gap)
    is_walking = max(min_stride, -max_stride) > _MIN_STRIDE_RATIO * axis_length
    return turns if is_walking and max_gap - min_gap > _MIN_KNEE_SWING_RATIO * axis_length else NONE


@compile_helper
def _to_quarter_turns(direction: complex) -> int:
    """A trunk points along -y in an upright image, and along +x after one quarter turn."""
    if abs(direction.real) > abs(direction.imag):
        return 1 if direction.real > 0 else 3
    return 2 if direction.imag > 0 else 0


def rotate_upright(histories: Floats, quarter_turns: Indices) -> Floats:
    """Undo each person's camera's `quarter_turns`. A missing joint stays at (0, 0)."""
    rotations = ((-1j) ** quarter_turns).astype(np.complex64)
    rotated = histories.copy()
    points = as_points(histories[..., :2]) * rotations[:, None, None]
    rotated[..., :2] = points[..., None].view(np.float32)
    return rotated
