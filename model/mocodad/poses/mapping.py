"""Conversion of other skeletons to COCO-17."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from mocodad.compilation import compile_kernel
from mocodad.errors import MocodadError
from mocodad.poses.geometry import compute_norm, get_joint, to_kernel_floats
from mocodad.poses.skeleton import (
    BONES,
    JOINT_COUNT,
    STANDING_POSE,
    Floats,
    Mask,
    as_points,
    to_float32,
)

type JointRows = Sequence[Sequence[float | None] | None]
"""A pose in JSON form: [x, y], [x, y, confidence] or null for each joint."""


class _SkeletonSpec(NamedTuple):
    joint_counts: tuple[int, ...]
    coco_indices: Sequence[int]


_SKELETONS = {
    "coco": _SkeletonSpec((17,), range(JOINT_COUNT)),
    "openpose18": _SkeletonSpec((18,), (0, 15, 14, 17, 16, 5, 2, 6, 3, 7, 4, 11, 8, 12, 9, 13, 10)),
    "body25": _SkeletonSpec((25,), (0, 16, 15, 18, 17, 5, 2, 6, 3, 7, 4, 12, 9, 13, 10, 14, 11)),
    "body25b": _SkeletonSpec((25,), range(JOINT_COUNT)),
    "halpe": _SkeletonSpec((26, 136), range(JOINT_COUNT)),
    "mediapipe": _SkeletonSpec(
        (33,), (0, 2, 5, 7, 8, 11, 12, 13, 14, 15, 16, 23, 24, 25, 26, 27, 28)
    ),
    "wholebody": _SkeletonSpec((133,), range(JOINT_COUNT)),
}
_ALIASES = {
    "coco17": "coco",
    "coco18": "openpose18",
    "halpe26": "halpe",
    "halpe136": "halpe",
    "blazepose": "mediapipe",
    "cocowholebody": "wholebody",
}
_BONES = np.array(BONES)
_REFERENCE_BONE_LENGTHS = np.abs(np.diff(as_points(STANDING_POSE)[_BONES])[:, 0])
JOINT_COUNTS = sorted({count for spec in _SKELETONS.values() for count in spec.joint_counts})
MAX_JOINTS = JOINT_COUNTS[-1]
BODY25_JOINT_COUNT = 25
_SKELETON_OPTION = "--skeleton (`skeleton` in the APIs)"


def resolve_skeleton_name(name: str) -> str:
    """Return the canonical form of `name`, ignoring case and punctuation. Raise if unsupported."""
    normalised_name = "".join(filter(str.isalnum, name.lower()))
    canonical_name = _ALIASES.get(normalised_name, normalised_name)
    if canonical_name not in _SKELETONS:
        raise MocodadError(
            f"the skeleton {name[:40]!r} cannot be mapped to COCO-17: "
            f"expected {', '.join(_SKELETONS)}"
        )
    return canonical_name


def to_pose_array(poses: Sequence[JointRows]) -> Floats:
    """Convert poses with equal joint counts to an array of shape (poses, joints, 3)."""
    joint_counts = {len(pose) for pose in poses}
    if len(joint_counts) > 1:
        raise MocodadError(f"expected one skeleton, got poses of {sorted(joint_counts)} joints")
    values: list[float | None] = []
    for joint in chain.from_iterable(poses):
        if joint is None:
            values += (0, 0, 0)
        else:
            values += joint if len(joint) == 3 else (*joint, 1)
    return to_float32(values).reshape(-1, max(joint_counts or [JOINT_COUNT]), 3)


def infer_values_per_joint(value_count: int) -> int:
    """Return 3 if a flat pose of `value_count` numbers includes confidences, otherwise 2."""
    for values_per_joint in (3, 2):
        joint_count, remainder = divmod(value_count, values_per_joint)
        if not remainder and joint_count in JOINT_COUNTS:
            return values_per_joint
    raise MocodadError(
        f"a pose has {value_count} numbers: expected x, y and an optional confidence for each of "
        f"{_format_joint_counts()} joints"
    )


def ensure_confidence(poses: Floats) -> Floats:
    """Convert (poses, joints, 2 or 3) to (poses, joints, 3), with a default confidence of 1."""
    return poses if poses.shape[2] == 3 else np.dstack([poses, np.ones_like(poses[..., 0])])


def drop_depth(poses: Floats) -> Floats:
    """Drop z from poses that have four values for each joint: x, y, z and a confidence."""
    return poses[..., [0, 1, 3]] if poses.shape[-1] == 4 else poses


def _format_joint_counts() -> str:
    *leading_counts, last_count = map(str, JOINT_COUNTS)
    return f"{', '.join(leading_counts)} or {last_count}"


def to_coco(poses: Floats, skeleton: str | None = None) -> Floats:
    """Convert (poses, joints, 3) to (poses, 17, 3).

    `skeleton` may be None if exactly one supported skeleton has this joint count.
    """
    joint_count = poses.shape[1]
    if not len(poses):
        return np.empty((0, JOINT_COUNT, 3), np.float32)
    name = _infer_skeleton(poses) if skeleton is None else resolve_skeleton_name(skeleton)
    spec = _SKELETONS[name]
    if joint_count not in spec.joint_counts:
        raise MocodadError(
            f"the skeleton {skeleton} has {spec.joint_counts[0]} joints, got {joint_count}"
        )
    if name == "mediapipe" and (poses[..., 2] < 0).any():
        raise MocodadError(
            "expected x, y and visibility for each joint, got a negative third value, "
            "which suggests a depth"
        )
    return poses if joint_count == JOINT_COUNT else poses[:, spec.coco_indices]


def _infer_skeleton(poses: Floats) -> str:
    joint_count = poses.shape[1]
    candidates = [name for name, spec in _SKELETONS.items() if joint_count in spec.joint_counts]
    if not candidates:
        raise MocodadError(
            f"expected a skeleton of {_format_joint_counts()} joints, got {joint_count}"
        )
    if joint_count == JOINT_COUNT and _is_mostly_h36m(poses):
        raise MocodadError("these are the 17 joints of H36M, which cannot be mapped to COCO-17")
    if len(candidates) > 1:
        raise MocodadError(
            f"{joint_count} joints do not identify the skeleton: "
            f"set {_SKELETON_OPTION} to {' or '.join(candidates)}"
        )
    return candidates[0]


def validate_body25(poses: Floats) -> None:
    """Raise if the bone lengths of (poses, 25, 3) fit BODY_25B twice as well as BODY_25.

    OpenPose writes both models with the same keys, and BODY_25 is its default.
    """
    if 2 * _compute_bone_error(poses, "body25b") < _compute_bone_error(poses, "body25"):
        raise MocodadError(
            "the bone lengths fit BODY_25B better than OpenPose's default, BODY_25: "
            f"set {_SKELETON_OPTION} to body25b or body25"
        )


@np.errstate(all="ignore")
def _compute_bone_error(poses: Floats, skeleton: str) -> float:
    """Return the mean cosine distance of `skeleton`'s bone lengths from the reference lengths."""
    bone_joints = np.array(_SKELETONS[skeleton].coco_indices)[_BONES]
    endpoints = poses[:: 1 + len(poses) // 100, bone_joints]
    is_visible = (endpoints[..., 2] > 0).all(axis=2) & np.isfinite(endpoints).all(axis=(2, 3))
    bone_vectors = as_points(endpoints[:, :, 0, :2] - endpoints[:, :, 1, :2])
    lengths = np.where(is_visible, np.abs(bone_vectors), 0)
    reference_lengths = is_visible * _REFERENCE_BONE_LENGTHS
    norms = np.sqrt((lengths**2).sum(axis=1) * (reference_lengths**2).sum(axis=1))
    cosines = (lengths * reference_lengths).sum(axis=1) / norms
    # Skip poses with at most half of their bones visible, since those fit any skeleton.
    valid_cosines = cosines[is_visible.sum(axis=1) > len(_BONES) / 2]
    return float(1 - valid_cosines.sum() / len(valid_cosines))


def _is_mostly_h36m(poses: Floats) -> bool:
    return bool(detect_h36m_poses(poses[:: 1 + len(poses) // 100]).mean() > 0.5)


def detect_h36m_poses(poses: Floats) -> Mask:
    """Return a mask of the 17-joint poses whose geometry matches H36M's joint order.

    In H36M, joint 3 is a foot, far from joint 0 (the root). In COCO it is an ear, near joint 0
    (the nose). H36M's root also lies between the hips, its spine between the root and the thorax,
    and its thorax between the shoulders.
    """
    is_h36m = np.empty(len(poses), bool)
    _detect_h36m_poses(to_kernel_floats(poses), is_h36m)
    return is_h36m


@compile_kernel
def _detect_h36m_poses(poses: Floats, is_h36m: Mask) -> None:
    for index in range(len(poses)):
        pose = poses[index]
        root = get_joint(pose, 0)
        trunk_length = compute_norm(get_joint(pose, 8) - root)
        is_match = compute_norm(get_joint(pose, 3) - root) > trunk_length
        for middle, start, end in ((0, 1, 4), (7, 0, 8), (8, 11, 14)):
            offset = 2 * get_joint(pose, middle) - get_joint(pose, start) - get_joint(pose, end)
            is_match &= compute_norm(offset) < 0.6 * trunk_length
        for joint in range(JOINT_COUNT):
            is_match &= get_joint(pose, joint) != 0
        is_h36m[index] = is_match
