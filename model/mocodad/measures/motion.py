"""A window's motion: a posture and a pace for each joint (2, 17, 2), in body heights.

Posture is a joint's mean position. Pace is its velocity, rescaled to the square root of its
magnitude. That makes standing differ from walking about as much as walking from running, and
reduces the effect of a single tracking error.

Windows are the last axis in memory, so that a CPU vectorises over them and not over (x, y).
"""

import numpy as np
import torch
from torch import Tensor, nn

from mocodad.poses.windows import PAST_LENGTH, WINDOW_LENGTH
from mocodad.sampling.kernels import apply_linear

# Summing six values with these weights gives their mean, and their least-squares slope.
MEAN_WEIGHTS = np.full(WINDOW_LENGTH, 1 / WINDOW_LENGTH, np.float32)
_CENTRED_TIMES = np.arange(WINDOW_LENGTH) - (WINDOW_LENGTH - 1) / 2
SLOPE_WEIGHTS = (_CENTRED_TIMES * 12 / (WINDOW_LENGTH**3 - WINDOW_LENGTH)).astype(np.float32)
REST_SPEED = 0.001
"""In body heights per frame. Below this speed, a joint's direction is only tracker jitter."""
PACE_SCALE = 0.6
"""The weight of pace relative to posture."""


class MotionExtractor(nn.Module):
    """Computes motions. `spread` (17, 2) is the normaliser's, and rescales to body heights."""

    def __init__(self, spread: Tensor) -> None:
        super().__init__()
        self.spread = nn.Buffer(spread[..., None])
        weights = torch.from_numpy(np.stack([MEAN_WEIGHTS, SLOPE_WEIGHTS]))
        past_weights, future_weights = weights.split(PAST_LENGTH, dim=1)
        self.past_weights = nn.Buffer(past_weights.clone())
        self.future_weights = nn.Buffer(future_weights.clone())

    def forward(self, past: Tensor, futures: Tensor) -> Tensor:
        """Return the motions (windows, draws, 2, 17, 2) of `past` followed by each future.

        `past` is (windows, 3, 17, 2) and `futures` is (windows, draws, 3, 17, 2).
        """
        past = past.movedim(0, -1)
        sums = torch.unflatten(self.past_weights @ past.flatten(1), 1, past.shape[1:])
        motions = self.project_futures(futures.movedim(0, -1)).add_(sums.mul_(self.spread))
        x, y = motions[:, 1].unbind(2)
        gain = x.square().addcmul_(y, y).sqrt_().add_(REST_SPEED).rsqrt_().mul_(PACE_SCALE)
        motions[:, 1].mul_(gain[:, :, None])
        return motions.movedim(-1, 0)

    def project_futures(self, futures: Tensor) -> Tensor:
        """Return the posture and velocity contributed by `futures` (draws, 3, 17, 2, windows)."""
        sums = torch.unflatten(self.future_weights @ futures.flatten(2), 2, futures.shape[2:])
        return sums.mul_(self.spread)

    def compute_actual_motions(self, windows: Tensor) -> Tensor:
        """Return the motions (windows, 2, 17, 2) of `windows` (windows, 6, 17, 2)."""
        return self.forward(windows[:, :PAST_LENGTH], windows[:, None, PAST_LENGTH:])[:, 0]


def compute_joint_weights(weights: Tensor) -> Tensor:
    """Average `weights` (windows, 6, 17, 2) over time, and return (windows, 17)."""
    return weights[..., 0].mean(dim=1)


def expand_prototypes(prototypes: Tensor) -> Tensor:
    """Return per-joint |p|² and −2p, as (count, 85), for `prototypes` p (count, 2, 17, 2)."""
    return torch.cat([prototypes.square().sum(dim=(1, 3)), -2 * prototypes.flatten(1)], dim=1)


def find_nearest_distances(motions: Tensor, joint_weights: Tensor, terms: Tensor) -> Tensor:
    """Return each motion's weighted squared distance to its nearest prototype."""
    relative_distances, squared_norms = _compare_with_prototypes(motions, joint_weights, terms)
    return squared_norms.add_(relative_distances.amin(dim=1)).clamp_(min=0)


def find_nearest_indices(motions: Tensor, joint_weights: Tensor, terms: Tensor) -> Tensor:
    """Return the index of each motion's nearest prototype."""
    return _compare_with_prototypes(motions, joint_weights, terms)[0].argmin(dim=1)


def _compare_with_prototypes(
    motions: Tensor, joint_weights: Tensor, terms: Tensor
) -> tuple[Tensor, Tensor]:
    """Return |p|² − 2mp (motions, prototypes) and |m|² (motions,), weighted by `joint_weights`.

    `terms` is the result of `expand_prototypes`.
    """
    weighted = (joint_weights[:, None, :, None] * motions).flatten(1)
    squared_norms = (weighted * motions.flatten(1)).sum(dim=1)
    return apply_linear(torch.cat([joint_weights, weighted], dim=1), terms), squared_norms
