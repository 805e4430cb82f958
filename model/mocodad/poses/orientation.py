"""Detects poses that are stored as (y, x), and distinguishes them from people who lie down.

With swapped axes, an upright person appears to lie with their head to the left. Unlike a person on
the floor, they also move perpendicular to their trunk as they walk.
"""

import numpy as np

from mocodad.poses.clip import Clip
from mocodad.poses.geometry import compute_centres_and_heights
from mocodad.poses.skeleton import Floats, Indices, Mask

_SHOULDERS_AND_HIPS = [5, 6, 11, 12]
# The maximum displacement of a lying person, perpendicular to their trunk.
_MAX_LYING_SHIFT_BODY_LENGTHS = 0.7


def classify_trunks(poses: Floats) -> tuple[Mask, Mask]:
    """Return whether each cleaned pose's trunk is visible, and whether it lies head to the left."""
    corners = poses[:, _SHOULDERS_AND_HIPS]
    x, y = (corners[:, :2, :2] - corners[:, 2:, :2]).sum(axis=1).T
    is_visible: Mask = corners[..., 2].min(axis=1) > 0
    return is_visible, is_visible & (-x > np.abs(y))


def _detect_transposed_motion(start_poses: Floats, end_poses: Floats) -> Mask:
    """Return whether each pair of poses lies head to the left, and is displaced along y."""
    start_centres, body_lengths = compute_centres_and_heights(start_poses)
    end_centres, _ = compute_centres_and_heights(end_poses)
    y_distances = np.abs((end_centres - start_centres).imag)
    has_moved: Mask = y_distances > _MAX_LYING_SHIFT_BODY_LENGTHS * body_lengths
    return classify_trunks(start_poses)[1] & classify_trunks(end_poses)[1] & has_moved


def has_transposed_track(clip: Clip) -> bool:
    """Return whether any track in `clip` moves along y while it lies head to the left."""
    sample = np.s_[:: 1 + len(clip.track_indices) // 10_000]
    track_indices, poses = clip.track_indices[sample], clip.keypoints[sample]
    track_start_poses = poses[track_indices.searchsorted(track_indices)]
    return bool(_detect_transposed_motion(track_start_poses, poses).any())


def has_swapped_axes(track_keys: Indices, keypoints: Floats, latest_count: int) -> bool:
    """Return whether a stream appears to send (y, x), from its recent poses in order of arrival.

    It does if every visible trunk among the `latest_count` poses of its latest frame lies head to
    the left, and at least one has moved along y since its track's first pose.
    """
    latest = np.s_[len(keypoints) - latest_count :]
    is_visible, is_lying = classify_trunks(keypoints[latest])
    if not is_lying.any() or (is_visible & ~is_lying).any():
        return False
    unique_keys, first_indices = np.unique(track_keys, return_index=True)
    start_poses = keypoints[first_indices[unique_keys.searchsorted(track_keys[latest])]]
    return bool(_detect_transposed_motion(start_poses, keypoints[latest]).any())
