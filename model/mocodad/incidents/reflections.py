"""Recognises a person's reflection in a mirror or a window."""

import numpy as np

from mocodad.incidents.recogniser import POSITIONS, WEIGHTS, compute_features
from mocodad.poses.skeleton import Doubles, Floats, Mask

# The limit on the mean difference in the joints' heights, in units of the body's RMS radius.
_MAX_HEIGHT_DIFFERENCE = 0.15


def find_reflections(history: Floats, other_histories: Floats) -> Mask:
    """Return which of `other_histories` (people, lags, 12, 3) mirror `history` (lags, 12, 3).

    A vertical mirror changes the viewpoint, so only the joints' heights must match over time. Their
    horizontal positions must be nearer to reversed than to equal, which two people who move in step
    are not. An estimator may or may not swap a reflection's left and right.
    """
    features = compute_features(np.concatenate([history[None], other_histories])[:, None])
    positions = features[..., POSITIONS].reshape(*features.shape[:2], -1, 2)
    is_present = features[..., WEIGHTS] > 0
    joint_indices = np.arange(is_present.shape[2])
    height_errors, mirrored_errors, direct_errors = [], [], []
    for joint_order in (joint_indices, joint_indices ^ 1):
        weights = is_present[0] & is_present[1:, :, joint_order]
        x, y = np.moveaxis(positions[0], -1, 0)
        other_x, other_y = np.moveaxis(positions[1:, :, joint_order], -1, 0)
        height_errors.append(_compute_mean_error(y - other_y, weights))
        mirrored_errors.append(height_errors[-1] + _compute_mean_error(x + other_x, weights))
        direct_errors.append(height_errors[-1] + _compute_mean_error(x - other_x, weights))
    is_reversed = np.min(mirrored_errors, axis=0) < np.min(direct_errors, axis=0)
    is_reflection: Mask = is_reversed & (np.min(height_errors, axis=0) < _MAX_HEIGHT_DIFFERENCE)
    return is_reflection


def _compute_mean_error(differences: Floats, is_shared: Mask) -> Doubles:
    """Average over the shared joints of each person's history. With none, return infinity."""
    counts = is_shared.sum(axis=(1, 2))
    totals = (np.abs(differences) * is_shared).sum(axis=(1, 2))
    return np.where(counts > 0, totals / np.maximum(counts, 1), np.inf)
