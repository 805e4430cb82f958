"""Positions, sizes and distances of cleaned poses (17, 3), in pixels. A point is x + iy."""

import math

import numpy as np

from mocodad.compilation import compile_helper, compile_kernel
from mocodad.poses.skeleton import JOINT_COUNT, Floats, Points

# The ratio of a standing person's height to the RMS distance of their joints from their centre.
_HEIGHT_TO_RMS_RATIO = 3.3


def to_kernel_floats(values: Floats) -> Floats:
    """Return `values` in the one array type that kernels are compiled for, copying if needed."""
    array = np.ascontiguousarray(values, np.float32)
    return array if array.flags.writeable else array.copy()


@compile_helper
def get_joint(pose: Floats, joint: int) -> complex:
    return complex(float(pose[joint, 0]), float(pose[joint, 1]))


@compile_helper
def compute_norm(point: complex) -> float:
    """Return `abs(point)`, without its slow protection against overflow."""
    return math.sqrt(point.real * point.real + point.imag * point.imag)


@compile_helper
def copy_pose(source: Floats, target: Floats) -> None:
    for joint in range(len(source)):
        for channel in range(3):
            target[joint, channel] = source[joint, channel]


@compile_helper
def compute_bounds(pose: Floats, axis: int) -> tuple[float, float]:
    """Return the minimum and the maximum of the present joints along `axis`."""
    low, high = math.inf, -math.inf
    for joint in range(JOINT_COUNT):
        if pose[joint, 2] > 0:
            low, high = min(low, pose[joint, axis]), max(high, pose[joint, axis])
    return low, high


@compile_helper
def measure_pose(pose: Floats) -> tuple[complex, float]:
    """Return the pose's centre, and its body length: an estimate of the standing height."""
    total, squared_total, joint_count = 0j, 0.0, 0
    for joint in range(JOINT_COUNT):
        if pose[joint, 2] > 0:
            point = get_joint(pose, joint)
            total += point
            squared_total += point.real * point.real + point.imag * point.imag
            joint_count += 1
    centre = total * (1 / max(joint_count, 1))
    variance = squared_total / max(joint_count, 1) - centre.real**2 - centre.imag**2
    return centre, _HEIGHT_TO_RMS_RATIO * math.sqrt(max(variance, 0))


@compile_helper
def compute_joint_distance(first: Floats, second: Floats) -> float:
    """Return the mean distance between the joints present in both poses, or infinity if none."""
    total, joint_count = 0.0, 0
    for joint in range(len(first)):
        if first[joint, 2] > 0 and second[joint, 2] > 0:
            total += compute_norm(get_joint(first, joint) - get_joint(second, joint))
            joint_count += 1
    return total / joint_count if joint_count else math.inf


@compile_helper
def compute_mean_displacement(before: Floats, after: Floats) -> complex:
    """Return the mean displacement of the joints present in both poses, or 0 if none."""
    total, joint_count = 0j, 0
    for joint in range(JOINT_COUNT):
        if before[joint, 2] > 0 and after[joint, 2] > 0:
            total += get_joint(after, joint) - get_joint(before, joint)
            joint_count += 1
    return total * (1 / max(joint_count, 1))


def compute_centres_and_heights(keypoints: Floats) -> tuple[Points, Floats]:
    """Apply `measure_pose` to each of `keypoints` (poses, 17, 3)."""
    centres, heights = np.empty(len(keypoints), np.complex64), np.empty(len(keypoints), np.float32)
    _measure_poses(to_kernel_floats(keypoints), centres, heights)
    return centres, heights


@compile_kernel
def _measure_poses(keypoints: Floats, centres: Points, heights: Floats) -> None:
    for index in range(len(keypoints)):
        centres[index], heights[index] = measure_pose(keypoints[index])


@compile_kernel
def compute_step_distances(keypoints: Floats) -> Floats:
    """Return the `compute_joint_distance` from each pose in `keypoints` to the next."""
    distances = np.empty(max(len(keypoints) - 1, 0), np.float32)
    for index in range(len(distances)):
        distances[index] = compute_joint_distance(keypoints[index], keypoints[index + 1])
    return distances
