"""Corrects the left-right swaps that pose estimators make between consecutive frames."""

import numpy as np

from mocodad.compilation import compile_kernel
from mocodad.poses.skeleton import JOINT_COUNT, UNRELIABLE_CONFIDENCE_RATIO, Floats, Mask

# After the nose, COCO's joints alternate between left and right.
LEFT_JOINTS = slice(1, None, 2)
RIGHT_JOINTS = slice(2, None, 2)
# Each pair's body part: face, shoulders, arms, hips or legs. A part's pairs are swapped together.
PART_OF_PAIR = np.array([0, 0, 1, 2, 2, 3, 4, 4])
_PAIR_COUNT = 8
PART_COUNT = 5
_SHOULDER_PART = 1
_HIP_PART = 3


def swap_sides(keypoints: Floats, pairs: Mask) -> Floats:
    """Return `keypoints` (..., 17, 3) with left and right swapped where `pairs` (..., 8) is set."""
    joint_offsets = np.zeros(keypoints.shape[:-1], np.intp)
    joint_offsets[..., LEFT_JOINTS] = pairs
    joint_offsets[..., RIGHT_JOINTS] -= pairs
    rows = joint_offsets + np.arange(joint_offsets.size).reshape(joint_offsets.shape)
    return keypoints.reshape(-1, keypoints.shape[-1]).take(rows, axis=0)


def match_sides(keypoints: Floats, *, limbs_may_cross: bool = False) -> Floats:
    """Return `keypoints` (sequences, poses, 17, 3) with consistent sides in each sequence.

    A part is swapped where its left-to-right direction reverses between two poses. It keeps the
    majority's labelling, or the first pose's in a tie. Set `limbs_may_cross` for poses that are
    far apart in time: a part is then swapped only if the trunk is also reversed.
    """
    matched = np.array(keypoints, np.float32, order="C")
    match_sides_in_place(matched, limbs_may_cross)
    return matched


@compile_kernel
def match_sides_in_place(sequences: Floats, limbs_may_cross: bool) -> None:
    pose_count = sequences.shape[1]
    directions = np.empty((pose_count, _PAIR_COUNT, 2), np.float32)
    agreements = np.empty(PART_COUNT, np.float32)
    is_swapped = np.zeros((PART_COUNT, pose_count), np.bool_)
    for index in range(len(sequences)):
        poses = sequences[index]
        _compute_directions(poses, directions)
        for pose in range(1, pose_count):
            agreements[:] = 0
            for pair in range(_PAIR_COUNT):
                for axis in range(2):
                    agreement = directions[pose - 1, pair, axis] * directions[pose, pair, axis]
                    agreements[PART_OF_PAIR[pair]] += agreement
            can_swap = not limbs_may_cross or agreements[_SHOULDER_PART] + agreements[_HIP_PART] < 0
            for part in range(PART_COUNT):
                is_reversed = can_swap and agreements[part] < 0
                is_swapped[part, pose] = is_swapped[part, pose - 1] != is_reversed
        _swap_minority(poses, is_swapped)


@compile_kernel
def _compute_directions(poses: Floats, directions: Floats) -> None:
    """Write each pair's right-to-left vector (poses, 8, 2), or 0 if a joint is unreliable."""
    for pose in range(len(poses)):
        total_confidence = 0.0
        for joint in range(JOINT_COUNT):
            total_confidence += poses[pose, joint, 2]
        min_confidence = UNRELIABLE_CONFIDENCE_RATIO * total_confidence / JOINT_COUNT
        for pair in range(_PAIR_COUNT):
            left, right = 2 * pair + 1, 2 * pair + 2
            is_reliable = min(poses[pose, left, 2], poses[pose, right, 2]) > min_confidence
            for axis in range(2):
                direction = poses[pose, left, axis] - poses[pose, right, axis]
                directions[pose, pair, axis] = direction if is_reliable else 0


@compile_kernel
def _swap_minority(poses: Floats, is_swapped: Mask) -> None:
    """Swap each part in the poses where `is_swapped` (parts, poses) differs from its majority."""
    for pair in range(_PAIR_COUNT):
        part, left, right = PART_OF_PAIR[pair], 2 * pair + 1, 2 * pair + 2
        swapped_count = 0
        for pose in range(len(poses)):
            swapped_count += is_swapped[part, pose]
        for pose in range(len(poses)):
            if is_swapped[part, pose] != (2 * swapped_count > len(poses)):
                for channel in range(3):
                    left_value = poses[pose, left, channel]
                    poses[pose, left, channel] = poses[pose, right, channel]
                    poses[pose, right, channel] = left_value
