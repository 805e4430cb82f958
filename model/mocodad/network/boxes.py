"""Bounding-box normalisation of keypoints (windows, 6, 17, 3), per frame or per window."""

import math
from typing import NamedTuple

import numpy as np

from mocodad.compilation import compile_kernel
from mocodad.poses.geometry import to_kernel_floats
from mocodad.poses.sides import match_sides
from mocodad.poses.skeleton import (
    FULL_CONFIDENCE,
    JOINT_COUNT,
    STANDING_POSE,
    UNRELIABLE_CONFIDENCE_RATIO,
    Floats,
)
from mocodad.poses.windows import PAST_LENGTH, WINDOW_LENGTH

# In box units. The limit far exceeds any real motion, and keeps the network's arithmetic finite.
MAX_COORDINATE = 100
MIN_EXTENT = 1e-3
MIN_WEIGHT = 1e-12


class BoxedWindows(NamedTuple):
    """Windows in box units: a joint's pixel position is `origins + extents * xy`.

    `xy` is (windows, 6, 17, 2), and is NaN where a coordinate is unknown. `origins` and `extents`
    broadcast to it. `weights` (windows, 6, 17) are the joints' weights in an error.
    """

    xy: Floats
    weights: Floats
    origins: Floats
    extents: Floats


def fit_frame_boxes(keypoints: Floats, image_sizes: Floats) -> BoxedWindows:
    """Normalise each pose by its bounding box, padded and clipped to the image, as in the paper."""
    poses = to_kernel_floats(keypoints).reshape(-1, JOINT_COUNT, 3)
    low, high = _find_bounds(poses).reshape(2, -1, WINDOW_LENGTH, 1, 2)
    # In NumPy, since compiled code may round a bound that ends in .5 differently from the authors'.
    with np.errstate(invalid="ignore"):
        margin = 0.1 * (high - low + 1)
        padded_bounds = np.nan_to_num([low - margin, high + margin], posinf=0, neginf=0)
    low, high = padded_bounds.clip(0, image_sizes[:, None, None] - 1).round()
    origins, extents = (low + high) / 2, high - low
    xy = _apply_frame_boxes(poses, origins.reshape(-1, 2), extents.reshape(-1, 2))
    shape = keypoints.shape[:-1]
    return BoxedWindows(xy.reshape(*shape, 2), np.ones(shape, np.float32), origins, extents)


@compile_kernel
def _find_bounds(poses: Floats) -> Floats:
    """Return the minimum and the maximum (2, poses, 2) of each pose's non-zero coordinates."""
    bounds = np.empty((2, len(poses), 2), np.float32)
    for pose in range(len(poses)):
        for axis in range(2):
            low, high = np.inf, -np.inf
            for joint in range(JOINT_COUNT):
                value = poses[pose, joint, axis]
                if value != 0:
                    low, high = min(low, value), max(high, value)
            bounds[0, pose, axis], bounds[1, pose, axis] = low, high
    return bounds


@compile_kernel
def _apply_frame_boxes(poses: Floats, origins: Floats, extents: Floats) -> Floats:
    """As in the authors' code, a coordinate is unknown if it is 0 before or after centring."""
    xy = np.empty((len(poses), JOINT_COUNT, 2), np.float32)
    for pose in range(len(poses)):
        for joint in range(JOINT_COUNT):
            for axis in range(2):
                value, origin, extent = (
                    poses[pose, joint, axis],
                    origins[pose, axis],
                    extents[pose, axis],
                )
                is_known = value != 0 and value != origin and extent > 0
                xy[pose, joint, axis] = (value - origin) / extent if is_known else np.nan
    return xy


def fit_window_boxes(keypoints: Floats) -> BoxedWindows:
    """Normalise all six poses of a window by one box, which preserves displacement.

    The box is the shift and scale that give the past the centre and spread of `STANDING_POSE`, so
    its origin is the point between the feet, and its extent is the body height.
    """
    window_count = len(keypoints)
    xy = np.empty((window_count, WINDOW_LENGTH, JOINT_COUNT, 2), np.float32)
    weights = np.empty((window_count, WINDOW_LENGTH, JOINT_COUNT), np.float32)
    boxes = np.empty((window_count, 3), np.float32)
    _fit_window_boxes_kernel(match_sides(keypoints), xy, weights, boxes)
    return BoxedWindows(xy, weights, boxes[:, None, None, :2], boxes[:, None, None, 2:])


@compile_kernel
def _fit_window_boxes_kernel(keypoints: Floats, xy: Floats, weights: Floats, boxes: Floats) -> None:
    """Fill `xy`, `weights` and `boxes` (windows, 3). The x and y of `keypoints` are overwritten."""
    joint_weights = np.empty(JOINT_COUNT, np.float32)
    body_centres = np.empty((WINDOW_LENGTH, 2), np.float32)
    for index in range(len(keypoints)):
        poses, pose_weights = keypoints[index], weights[index]
        _compute_weights(poses, pose_weights, joint_weights)
        _impute_joints(poses, pose_weights, joint_weights, body_centres)
        boxes[index, 0], boxes[index, 1], boxes[index, 2] = _fit_box(poses, joint_weights)
        scale = np.float32(1) / boxes[index, 2]
        for pose in range(WINDOW_LENGTH):
            for joint in range(JOINT_COUNT):
                for axis in range(2):
                    value = (poses[pose, joint, axis] - boxes[index, axis]) * scale
                    value = min(max(value, -MAX_COORDINATE), MAX_COORDINATE)
                    xy[index, pose, joint, axis] = value if joint_weights[joint] > 0 else np.nan


@compile_kernel
def _compute_weights(poses: Floats, weights: Floats, joint_weights: Floats) -> None:
    """Fill `weights` (6, 17), from 0 to 1, and `joint_weights` (17,), their sum over the poses.

    A pose estimator also outputs coordinates for occluded joints, so a joint whose confidence is
    below `UNRELIABLE_CONFIDENCE_RATIO` times its pose's mean gets weight 0.
    """
    joint_weights[:] = 0
    for pose in range(WINDOW_LENGTH):
        total_confidence, present_count = 0.0, 0
        for joint in range(JOINT_COUNT):
            total_confidence += min(poses[pose, joint, 2], 1)
            present_count += poses[pose, joint, 2] > 0
        min_confidence = UNRELIABLE_CONFIDENCE_RATIO * total_confidence / max(present_count, 1)
        for joint in range(JOINT_COUNT):
            confidence = poses[pose, joint, 2]
            is_reliable = confidence >= min_confidence
            weights[pose, joint] = min(confidence / FULL_CONFIDENCE, 1) * is_reliable
            joint_weights[joint] += weights[pose, joint]


@compile_kernel
def _impute_joints(
    poses: Floats, weights: Floats, joint_weights: Floats, body_centres: Floats
) -> None:
    """Blend each missing or low-weight joint in `poses` towards its mean offset from the body."""
    _compute_body_centres(poses, weights, body_centres)
    for joint in range(JOINT_COUNT):
        max_weight, offset_x, offset_y = MIN_WEIGHT, 0.0, 0.0
        for pose in range(WINDOW_LENGTH):
            max_weight = max(max_weight, weights[pose, joint])
            weight_fraction = weights[pose, joint] / max(joint_weights[joint], MIN_WEIGHT)
            offset_x += weight_fraction * (poses[pose, joint, 0] - body_centres[pose, 0])
            offset_y += weight_fraction * (poses[pose, joint, 1] - body_centres[pose, 1])
        for pose in range(WINDOW_LENGTH):
            if weights[pose, joint] < max_weight:
                blend_weight = 1 - weights[pose, joint] / max_weight
                imputed_x = body_centres[pose, 0] + offset_x
                imputed_y = body_centres[pose, 1] + offset_y
                poses[pose, joint, 0] += blend_weight * (imputed_x - poses[pose, joint, 0])
                poses[pose, joint, 1] += blend_weight * (imputed_y - poses[pose, joint, 1])


@compile_kernel
def _compute_body_centres(poses: Floats, weights: Floats, body_centres: Floats) -> None:
    """Fill `body_centres` (6, 2) from the joints that are present in all six poses, if any."""
    min_weights = np.ones(JOINT_COUNT, np.float32)
    for pose in range(WINDOW_LENGTH):
        for joint in range(JOINT_COUNT):
            min_weights[joint] = min(min_weights[joint], weights[pose, joint])
    for pose in range(WINDOW_LENGTH):
        x, y, total_weight = 0.0, 0.0, MIN_WEIGHT
        for joint in range(JOINT_COUNT):
            weight = min_weights[joint] + 1e-6 * weights[pose, joint]
            x += weight * poses[pose, joint, 0]
            y += weight * poses[pose, joint, 1]
            total_weight += weight
        body_centres[pose, 0], body_centres[pose, 1] = x / total_weight, y / total_weight


@compile_kernel
def _fit_box(poses: Floats, joint_weights: Floats) -> tuple[float, float, float]:
    """Return (origin x, origin y, extent) that map `STANDING_POSE` onto the mean past pose.

    Both poses use the same `joint_weights`, so occluded legs do not change the extent.
    """
    mean_past_pose = np.zeros((JOINT_COUNT, 2), np.float32)
    for pose in range(PAST_LENGTH):
        for joint in range(JOINT_COUNT):
            for axis in range(2):
                mean_past_pose[joint, axis] += poses[pose, joint, axis] / PAST_LENGTH
    x, y, spread = _compute_moments(mean_past_pose, joint_weights)
    standing_x, standing_y, standing_spread = _compute_moments(STANDING_POSE, joint_weights)
    extent = max(spread / max(standing_spread, MIN_EXTENT), MIN_EXTENT)
    return x - extent * standing_x, y - extent * standing_y, extent


@compile_kernel
def _compute_moments(joints: Floats, weights: Floats) -> tuple[float, float, float]:
    """Return the weighted mean x and y of `joints` (17, 2), and their RMS distance from it."""
    x, y, variance, total_weight = 0.0, 0.0, 0.0, MIN_WEIGHT
    for joint in range(JOINT_COUNT):
        x += weights[joint] * joints[joint, 0]
        y += weights[joint] * joints[joint, 1]
        total_weight += weights[joint]
    x, y = x / total_weight, y / total_weight
    for joint in range(JOINT_COUNT):
        variance += weights[joint] * ((joints[joint, 0] - x) ** 2 + (joints[joint, 1] - y) ** 2)
    return x, y, math.sqrt(variance / total_weight)
