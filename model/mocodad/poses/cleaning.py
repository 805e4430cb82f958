"""Validates and cleans a tracker's poses."""

import math

import numpy as np
from numpy.typing import NDArray

from mocodad.compilation import compile_helper, compile_kernel
from mocodad.options import MAX_PIXELS
from mocodad.poses.geometry import compute_bounds
from mocodad.poses.skeleton import (
    FULL_CONFIDENCE,
    JOINT_COUNT,
    MIN_CONFIDENCE,
    MIN_JOINTS,
    Floats,
    ImageSize,
    Mask,
    PoseError,
)

# A pose with no coordinate above this is interpreted as fractions of the image size, not pixels.
# The limit is well above 1 because, in a close-up, the feet lie far outside the image.
_MAX_FRACTIONAL_COORDINATE = 8

_UNUSABLE, _USABLE, _OUT_OF_RANGE, _UNSCALABLE = range(4)


def clean_poses(raw_poses: Floats, size: ImageSize | Floats | None) -> tuple[Floats, Mask]:
    """Convert `raw_poses` (poses, 17, 3) to pixels, with (0, 0, 0) for a missing joint.

    Also return a mask of the scorable poses: those with at least `MIN_JOINTS` joints, not all at
    one point. Cleaning is idempotent. For poses from several cameras, `size` is (poses, 2), with 0
    where it is unknown.
    """
    poses = np.array(raw_poses, np.float32, order="C")
    sizes = np.full((len(poses), 2), 0 if size is None else size, np.float32)
    statuses = np.empty(len(poses), np.int8)
    _clean_poses_in_place(poses, sizes, statuses)
    if statuses.max(initial=0) > _USABLE:
        index = int((statuses > _USABLE).argmax())
        if statuses[index] == _OUT_OF_RANGE:
            raise PoseError(
                index,
                f"expected coordinates within ±{MAX_PIXELS:,} pixels, "
                f"got a magnitude of {np.abs(poses[index, :, :2]).max():.8g}",
            )
        raise PoseError(
            index,
            f"all coordinates are within ±{_MAX_FRACTIONAL_COORDINATE}, so they are fractions "
            "of the image: give its width and height, or coordinates in pixels",
        )
    return poses, statuses == _USABLE


@compile_kernel
def _clean_poses_in_place(poses: Floats, sizes: Floats, statuses: NDArray[np.int8]) -> None:
    for index in range(len(poses)):
        statuses[index] = _clean_pose(poses[index], sizes[index])


@compile_helper
def _clean_pose(pose: Floats, size: Floats) -> int:
    max_magnitude = 0.0
    for joint in range(JOINT_COUNT):
        x, y, confidence = pose[joint, 0], pose[joint, 1], pose[joint, 2]
        if not math.isfinite(confidence):
            pose[joint, 2] = 1
        is_placeholder = math.isnan(x) or math.isnan(y) or (x == y and (x == 0 or x == -1))
        if is_placeholder or pose[joint, 2] < MIN_CONFIDENCE:
            _remove_joint(pose, joint)
        else:
            max_magnitude = max(max_magnitude, abs(x), abs(y))
    if max_magnitude > MAX_PIXELS:
        return _OUT_OF_RANGE
    if max_magnitude <= _MAX_FRACTIONAL_COORDINATE and _is_usable(pose):
        if size[0] == 0:
            return _UNSCALABLE
        for joint in range(JOINT_COUNT):
            pose[joint, 0] *= size[0]
            pose[joint, 1] *= size[1]
    while True:
        clamped_joints = _find_clamped_joints(pose, size)
        if not clamped_joints:
            return _USABLE if _is_usable(pose) else _UNUSABLE
        for joint in range(JOINT_COUNT):
            if clamped_joints >> joint & 1:
                _remove_joint(pose, joint)


@compile_helper
def _remove_joint(pose: Floats, joint: int) -> None:
    pose[joint, 0] = pose[joint, 1] = pose[joint, 2] = 0


@compile_helper
def _is_usable(pose: Floats) -> bool:
    joint_count = 0
    for joint in range(JOINT_COUNT):
        joint_count += pose[joint, 2] > 0
    (left, right), (top, bottom) = compute_bounds(pose, 0), compute_bounds(pose, 1)
    return joint_count >= MIN_JOINTS and max(right - left, bottom - top) > 1e-3


@compile_helper
def _find_clamped_joints(pose: Floats, size: Floats) -> int:
    """Return a bit mask of the joints that an estimator clamped to the image border.

    Such joints lie on a side of the pose's bounding box. That side counts as the border if two of
    these hold: it is at 0 or at the image size; several joints lie exactly on it; their confidence
    is below `FULL_CONFIDENCE` or below the pose's mean.
    """
    total_confidence, joint_count, clamped_joints = 0.0, 0, 0
    for joint in range(JOINT_COUNT):
        total_confidence += pose[joint, 2]
        joint_count += pose[joint, 2] > 0
    min_confidence = max(total_confidence / max(joint_count, 1), FULL_CONFIDENCE) - 1e-3
    for axis in range(2):
        low, high = compute_bounds(pose, axis)
        is_high_at_edge = size[axis] > 0 and (high == size[axis] or high == size[axis] - 1)
        for side, is_at_edge in ((low, low == 0), (high, is_high_at_edge)):
            side_joints, side_count, is_uncertain = 0, 0, True
            for joint in range(JOINT_COUNT):
                if pose[joint, axis] == side and pose[joint, 2] > 0:
                    side_joints |= 1 << joint
                    side_count += 1
                    is_uncertain &= pose[joint, 2] <= min_confidence
            if int(is_at_edge) + int(side_count > 1) + int(is_uncertain) >= 2:
                clamped_joints |= side_joints
    return clamped_joints
