"""The measures of `motion.py` as compiled CPU kernels, each a single pass over its input."""

import math

import numpy as np

from mocodad.compilation import compile_helper, compile_kernel
from mocodad.measures.motion import MEAN_WEIGHTS, PACE_SCALE, REST_SPEED, SLOPE_WEIGHTS
from mocodad.network.boxes import MIN_WEIGHT
from mocodad.poses.skeleton import JOINT_COUNT, Floats
from mocodad.poses.windows import PAST_LENGTH, WINDOW_LENGTH

# An orthonormal basis (3, 6) for the residuals of a quadratic fit to six values.
RESIDUAL_BASIS = np.linalg.qr(np.vander(np.arange(WINDOW_LENGTH), increasing=True)).Q.T[3:].copy()


@compile_kernel
def _compute_pace(x: np.float32, y: np.float32) -> tuple[np.float32, np.float32]:
    """Convert the velocity (x, y) to a pace. Constants are cast, or Numba would use float64."""
    gain = np.float32(PACE_SCALE) / np.sqrt(np.sqrt(x * x + y * y) + np.float32(REST_SPEED))
    return gain * x, gain * y


@compile_kernel
def _sum_poses(
    poses: Floats, joint: int, axis: int, start: int, end: int
) -> tuple[np.float32, np.float32]:
    """Return the contribution of `poses[start:end]` to one coordinate's posture and velocity."""
    posture, velocity = np.float32(0), np.float32(0)
    for pose in range(start, end):
        posture += MEAN_WEIGHTS[pose] * poses[pose, joint, axis]
        velocity += SLOPE_WEIGHTS[pose] * poses[pose, joint, axis]
    return posture, velocity


@compile_kernel
def compute_forecast_errors(
    future_parts: Floats, windows: Floats, weights: Floats, spread: Floats, terms: Floats
) -> Floats:
    """Return each window's weighted squared motion distance to its nearest future.

    `future_parts` (windows, 17, 2, 2, draws) are each future's contribution to a joint's posture
    and velocity. `weights` are (windows, 17).

    The result also includes the weighted |m|² of the actual motion m. The rest of its distance to a
    prototype is the product of the output `terms` (windows, 85) with `expand_prototypes`.
    """
    errors = np.empty(len(windows), np.float32)
    draw_errors = np.empty(future_parts.shape[-1], np.float32)
    past, future = np.empty((2, 2), np.float32), np.empty((2, 2), np.float32)
    motion = np.empty((2, JOINT_COUNT, 2), np.float32)
    for index in range(len(windows)):
        poses, parts = windows[index], future_parts[index]
        draw_errors[:] = 0
        for joint in range(JOINT_COUNT):
            for axis in range(2):
                scale = spread[joint, axis]
                posture, velocity = _sum_poses(poses, joint, axis, 0, PAST_LENGTH)
                past[0, axis], past[1, axis] = scale * posture, scale * velocity
                posture, velocity = _sum_poses(poses, joint, axis, PAST_LENGTH, WINDOW_LENGTH)
                future[0, axis], future[1, axis] = scale * posture, scale * velocity
                motion[0, joint, axis] = past[0, axis] + future[0, axis]
            future_x, future_y, past_u, past_v = future[0, 0], future[0, 1], past[1, 0], past[1, 1]
            actual_u, actual_v = _compute_pace(past_u + future[1, 0], past_v + future[1, 1])
            motion[1, joint, 0], motion[1, joint, 1] = actual_u, actual_v
            weight = weights[index, joint]
            for draw in range(len(draw_errors)):
                x, y = parts[joint, 0, 0, draw] - future_x, parts[joint, 0, 1, draw] - future_y
                u, v = _compute_pace(
                    past_u + parts[joint, 1, 0, draw], past_v + parts[joint, 1, 1, draw]
                )
                u, v = u - actual_u, v - actual_v
                draw_errors[draw] += weight * (x * x + y * y + u * u + v * v)
        errors[index] = draw_errors.min() + _weight_motion(motion, weights[index], terms[index])
    return errors


@compile_helper
def _weight_motion(motion: Floats, weights: Floats, terms: Floats) -> float:
    """Write `weights` and the weighted `motion` into `terms`, and return the weighted |m|²."""
    squared_norm = 0.0
    for joint in range(JOINT_COUNT):
        terms[joint] = weights[joint]
        for part in range(2):
            for axis in range(2):
                value = motion[part, joint, axis]
                terms[JOINT_COUNT + 2 * (part * JOINT_COUNT + joint) + axis] = (
                    weights[joint] * value
                )
                squared_norm += weights[joint] * value * value
    return squared_norm


@compile_kernel
def compute_body_paces(xy: Floats, weights: Floats) -> Floats:
    """Return the mean pace (windows, 2) of the joints in `xy`, with `weights` (windows, 17)."""
    paces = np.empty((len(xy), 2), np.float32)
    for index in range(len(xy)):
        poses, total_u, total_v, total_weight = xy[index], 0.0, 0.0, MIN_WEIGHT
        for joint in range(JOINT_COUNT):
            weight = weights[index, joint]
            if weight > 0:
                _, velocity_x = _sum_poses(poses, joint, 0, 0, WINDOW_LENGTH)
                _, velocity_y = _sum_poses(poses, joint, 1, 0, WINDOW_LENGTH)
                u, v = _compute_pace(velocity_x, velocity_y)
                total_u += weight * u
                total_v += weight * v
                total_weight += weight
        paces[index, 0], paces[index, 1] = total_u / total_weight, total_v / total_weight
    return paces


@compile_kernel
def compute_jitters(xy: Floats, weights: Floats) -> Floats:
    """Return each boxed window's RMS joint distance from a constant-acceleration trajectory."""
    jitters = np.empty(len(xy), np.float32)
    for index in range(len(xy)):
        squared_residual_sum, total_weight = 0.0, MIN_WEIGHT
        for joint in range(JOINT_COUNT):
            weight = weights[index, joint]
            if weight > 0:
                for row in range(len(RESIDUAL_BASIS)):
                    x, y = 0.0, 0.0
                    for pose in range(WINDOW_LENGTH):
                        x += RESIDUAL_BASIS[row, pose] * xy[index, pose, joint, 0]
                        y += RESIDUAL_BASIS[row, pose] * xy[index, pose, joint, 1]
                    squared_residual_sum += weight * (x * x + y * y)
                total_weight += weight
        jitters[index] = math.sqrt(squared_residual_sum / total_weight / WINDOW_LENGTH)
    return jitters
