"""Identifies clips by pose hashes, independently of clip name, track IDs and file format."""

from collections.abc import Sequence

import numpy as np

from mocodad.poses.clip import Clip
from mocodad.poses.skeleton import JOINT_COUNT, Indices

_HASHES_PER_CLIP = 16
_HASH_MULTIPLIER = 0x1E3779B97F4A7C15


def _hash_poses(clip: Clip) -> Indices:
    """Hash each pose's coordinates, truncated to integers. Integer overflow is intended."""
    multipliers = np.full(JOINT_COUNT * 2, _HASH_MULTIPLIER, np.int64)
    powers = multipliers.cumprod().reshape(JOINT_COUNT, 2)
    hashes: Indices = np.einsum("pjc,jc->p", clip.keypoints[..., :2].astype(np.int32), powers)
    return hashes


def compute_fingerprints(clips: Sequence[Clip]) -> Indices:
    """Return the `_HASHES_PER_CLIP` lowest pose hashes of each clip: a deterministic sample."""
    lowest_hashes = [np.unique(_hash_poses(clip))[:_HASHES_PER_CLIP] for clip in clips]
    return np.unique(np.concatenate(lowest_hashes))


def matches_fingerprints(clip: Clip, fingerprints: Indices) -> bool:
    """Return whether the hash of any pose in `clip` is in `fingerprints`."""
    return bool(np.isin(_hash_poses(clip), fingerprints).any())
