"""From keypoints to the network's inputs and `WindowMeasures`, as one Triton kernel.

It is the GPU's form of `match_sides`, `fit_window_boxes`, `Normaliser.standardise_windows` and
`measure_windows`, which document each step. A program handles one window, as blocks of (poses,
joints) that are padded with missing joints.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from mocodad.measures import compiled_motion, motion
from mocodad.measures.context import MEASURE_COUNT
from mocodad.network import boxes
from mocodad.network.normalisation import NormalisedWindows, Normaliser
from mocodad.poses import sides, skeleton, windows

_JOINT_COUNT = tl.constexpr(skeleton.JOINT_COUNT)
_POSE_COUNT = tl.constexpr(windows.WINDOW_LENGTH)
_PAST_LENGTH = tl.constexpr(windows.PAST_LENGTH)
_PART_COUNT = tl.constexpr(sides.PART_COUNT)
_MEASURE_COUNT = tl.constexpr(MEASURE_COUNT)
_UNRELIABLE_RATIO = tl.constexpr(skeleton.UNRELIABLE_CONFIDENCE_RATIO)
_FULL_CONFIDENCE = tl.constexpr(skeleton.FULL_CONFIDENCE)
_MAX_COORDINATE = tl.constexpr(boxes.MAX_COORDINATE)
_MIN_EXTENT = tl.constexpr(boxes.MIN_EXTENT)
_MIN_WEIGHT = tl.constexpr(boxes.MIN_WEIGHT)
_PACE_SCALE = tl.constexpr(motion.PACE_SCALE)
_REST_SPEED = tl.constexpr(motion.REST_SPEED)


@triton.jit
def _sum_joints(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _sum_poses(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 0, keep_dims=True)


@triton.jit
def _load_keypoints(keypoints: tl.tensor, poses: tl.tensor, joints: tl.tensor) -> tl.tuple:
    pointers = keypoints + 3 * (poses * _JOINT_COUNT + joints)
    mask = (poses >= 0) & (poses < _POSE_COUNT) & (joints < _JOINT_COUNT)
    return (
        tl.load(pointers, mask, 0),
        tl.load(pointers + 1, mask, 0),
        tl.load(pointers + 2, mask, 0),
    )


@triton.jit
def _compute_directions(
    keypoints: tl.tensor, poses: tl.tensor, joints: tl.tensor, mirrored_joints: tl.tensor
) -> tl.tuple:
    x, y, confidences = _load_keypoints(keypoints, poses, joints)
    other_x, other_y, other_confidences = _load_keypoints(keypoints, poses, mirrored_joints)
    min_confidences = _UNRELIABLE_RATIO * _sum_joints(confidences) / _JOINT_COUNT
    is_reliable = tl.minimum(confidences, other_confidences) > min_confidences
    return tl.where(is_reliable, x - other_x, 0), tl.where(is_reliable, y - other_y, 0)


@triton.jit
def _match_sides(
    keypoints: tl.tensor, poses: tl.tensor, joints: tl.tensor, parts: tl.tensor
) -> tl.tuple:
    mirrored_joints = tl.where(joints > 0, ((joints - 1) ^ 1) + 1, 0)
    x, y = _compute_directions(keypoints, poses, joints, mirrored_joints)
    previous_x, previous_y = _compute_directions(keypoints, poses - 1, joints, mirrored_joints)
    agreements = x * previous_x + y * previous_y
    reversals = tl.zeros(x.shape, tl.int32)
    for part in tl.static_range(_PART_COUNT):
        is_reversed = _sum_joints(tl.where(parts == part, agreements, 0)) < 0
        reversals += (is_reversed & (parts == part)).to(tl.int32)
    swaps = tl.where(poses < _POSE_COUNT, tl.cumsum(reversals, 0) % 2, 0)
    is_minority = (swaps == 1) != (2 * _sum_poses(swaps) > _POSE_COUNT)
    return _load_keypoints(keypoints, poses, tl.where(is_minority, mirrored_joints, joints))


@triton.jit
def _compute_weights(confidences: tl.tensor) -> tl.tensor:
    present_counts = tl.maximum(_sum_joints((confidences > 0).to(tl.float32)), 1)
    min_confidences = _UNRELIABLE_RATIO * _sum_joints(tl.minimum(confidences, 1)) / present_counts
    return tl.where(
        confidences >= min_confidences, tl.minimum(confidences / _FULL_CONFIDENCE, 1), 0
    )


@triton.jit
def _impute_joints(values: tl.tensor, weights: tl.tensor, poses: tl.tensor) -> tl.tensor:
    min_weights = tl.min(tl.where(poses < _POSE_COUNT, weights, 1), 0, keep_dims=True)
    centre_weights = min_weights + 1e-6 * weights
    centres = _sum_joints(centre_weights * values) / (_sum_joints(centre_weights) + _MIN_WEIGHT)
    offsets = _sum_poses(weights * (values - centres)) / tl.maximum(
        _sum_poses(weights), _MIN_WEIGHT
    )
    max_weights = tl.maximum(tl.max(weights, 0, keep_dims=True), _MIN_WEIGHT)
    return values + (1 - weights / max_weights) * (centres + offsets - values)


@triton.jit
def _average_joints(values: tl.tensor, joint_weights: tl.tensor) -> tl.tensor:
    return tl.sum(joint_weights * values) / (tl.sum(joint_weights) + _MIN_WEIGHT)


@triton.jit
def _compute_moments(x: tl.tensor, y: tl.tensor, joint_weights: tl.tensor) -> tl.tuple:
    mean_x, mean_y = _average_joints(x, joint_weights), _average_joints(y, joint_weights)
    x, y = x - mean_x, y - mean_y
    return mean_x, mean_y, tl.sqrt(_average_joints(x * x + y * y, joint_weights))


@triton.jit
def _load_pairs(table: tl.tensor, joints: tl.tensor) -> tl.tuple:
    mask = joints < _JOINT_COUNT
    return tl.load(table + 2 * joints, mask, 1), tl.load(table + 2 * joints + 1, mask, 1)


@triton.jit
def _fit_box(
    x: tl.tensor, y: tl.tensor, joint_weights: tl.tensor, poses: tl.tensor, standing: tl.tuple
) -> tl.tuple:
    past_x = _sum_poses(tl.where(poses < _PAST_LENGTH, x, 0)) / _PAST_LENGTH
    past_y = _sum_poses(tl.where(poses < _PAST_LENGTH, y, 0)) / _PAST_LENGTH
    mean_x, mean_y, spread = _compute_moments(past_x, past_y, joint_weights)
    standing_x, standing_y, standing_spread = _compute_moments(
        standing[0], standing[1], joint_weights
    )
    extent = tl.maximum(spread / tl.maximum(standing_spread, _MIN_EXTENT), _MIN_EXTENT)
    return mean_x - extent * standing_x, mean_y - extent * standing_y, extent


@triton.jit
def _project_poses(
    x: tl.tensor, y: tl.tensor, poses: tl.tensor, basis: tl.tensor, row: tl.constexpr
) -> tl.tuple:
    """Return each joint's sum over the poses, weighted by a row of `basis`, and its square."""
    weights = tl.load(basis + row * _POSE_COUNT + poses, poses < _POSE_COUNT, 0)
    x, y = _sum_poses(weights * x), _sum_poses(weights * y)
    return x, y, x * x + y * y


@triton.jit
def _measure_motion(
    x: tl.tensor, y: tl.tensor, joint_weights: tl.tensor, poses: tl.tensor, basis: tl.tensor
) -> tl.tuple:
    """Return the jitter and the pace. `basis` has the slope's weights, then the residual basis."""
    velocity_x, velocity_y, squared_speeds = _project_poses(x, y, poses, basis, 0)
    gains = _PACE_SCALE / tl.sqrt(tl.sqrt(squared_speeds) + _REST_SPEED)
    squared_residuals = tl.zeros_like(gains)
    for row in tl.static_range(1, 4):
        squared_residuals += _project_poses(x, y, poses, basis, row)[2]
    return (
        tl.sqrt(_average_joints(squared_residuals, joint_weights) / _POSE_COUNT),
        _average_joints(gains * velocity_x, joint_weights),
        _average_joints(gains * velocity_y, joint_weights),
    )


@triton.jit
def _prepare_windows(
    keypoints: tl.tensor,
    output_windows: tl.tensor,
    output_weights: tl.tensor,
    output_measures: tl.tensor,
    part_table: tl.tensor,
    standing_table: tl.tensor,
    centre_table: tl.tensor,
    spread_table: tl.tensor,
    basis: tl.tensor,
) -> None:
    window, poses, joints = tl.program_id(0), tl.arange(0, 8)[:, None], tl.arange(0, 32)[None, :]
    first_joint = window * _POSE_COUNT * _JOINT_COUNT
    parts = tl.load(part_table + joints, joints < _JOINT_COUNT, -1)
    x, y, confidences = _match_sides(keypoints + 3 * first_joint, poses, joints, parts)

    weights = _compute_weights(confidences)
    joint_weights = _sum_poses(weights) / _POSE_COUNT
    x, y = _impute_joints(x, weights, poses), _impute_joints(y, weights, poses)
    standing = _load_pairs(standing_table, joints)
    origin_x, origin_y, extent = _fit_box(x, y, joint_weights, poses, standing)
    x = tl.clamp((x - origin_x) / extent, -_MAX_COORDINATE, _MAX_COORDINATE)
    y = tl.clamp((y - origin_y) / extent, -_MAX_COORDINATE, _MAX_COORDINATE)

    centre_x, centre_y = _load_pairs(centre_table, joints)
    spread_x, spread_y = _load_pairs(spread_table, joints)
    offsets, is_known = first_joint + poses * _JOINT_COUNT + joints, joint_weights > 0
    mask = (poses < _POSE_COUNT) & (joints < _JOINT_COUNT)
    tl.store(output_windows + 2 * offsets, tl.where(is_known, (x - centre_x) / spread_x, 0), mask)
    tl.store(
        output_windows + 2 * offsets + 1, tl.where(is_known, (y - centre_y) / spread_y, 0), mask
    )
    tl.store(output_weights + offsets, weights, mask)

    jitter, pace_x, pace_y = _measure_motion(x, y, joint_weights, poses, basis)
    joint_fraction = tl.sum(joint_weights) / _JOINT_COUNT
    measures = origin_x, origin_y, extent, joint_fraction, jitter, pace_x, pace_y
    for index in tl.static_range(_MEASURE_COUNT):
        tl.store(output_measures + window * _MEASURE_COUNT + index, measures[index])


class FusedNormaliser(nn.Module):
    """A `Normaliser` of kind "window", for a GPU."""

    def __init__(self, normaliser: Normaliser) -> None:
        super().__init__()
        self.parts = nn.Buffer(torch.tensor([-1, *sides.PART_OF_PAIR.repeat(2).tolist()]))
        self.standing_pose = nn.Buffer(torch.tensor(skeleton.STANDING_POSE))
        self.centre = nn.Buffer(torch.tensor(normaliser.centre).contiguous())
        self.spread = nn.Buffer(torch.tensor(normaliser.spread).contiguous())
        basis = np.vstack([motion.SLOPE_WEIGHTS, compiled_motion.RESIDUAL_BASIS])
        self.basis = nn.Buffer(torch.tensor(basis, dtype=torch.float32))

    def forward(self, keypoints: Tensor) -> tuple[NormalisedWindows, Tensor]:
        """Return the inputs for `keypoints` (windows, 6, 17, 3), and measures (windows, 7)."""
        shape = keypoints.shape[:-1]
        normalised, weights = keypoints.new_empty(*shape, 2), keypoints.new_empty(*shape, 1)
        measures = keypoints.new_empty(len(keypoints), MEASURE_COUNT)
        with torch.cuda.device_of(keypoints):
            _prepare_windows[(len(keypoints),)](
                keypoints.contiguous(),
                normalised,
                weights,
                measures,
                *self.buffers(),
                num_warps=1,
                enable_fp_fusion=True,
            )
        return NormalisedWindows(normalised, weights.expand_as(normalised)), measures
