"""Fits the prototypes, the k-means centroids of normal motions."""

import torch
from torch import Tensor

from mocodad.measures.motion import (
    MotionExtractor,
    compute_joint_weights,
    expand_prototypes,
    find_nearest_indices,
)
from mocodad.network.normalisation import Normaliser
from mocodad.poses.skeleton import JOINT_COUNT
from mocodad.poses.windows import Batch
from mocodad.training.run import TrainingRun

_ITERATION_COUNT = 8
_TILE_SIZE = 512
# The weight of a prototype's previous value. It preserves a joint that all its windows lack.
_PREVIOUS_VALUE_WEIGHT = 0.01


def compute_motions(normaliser: Normaliser, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the motions (windows, 2, 17, 2) and joint weights (windows, 17) of `batch`."""
    windows, weights = normaliser.normalise_batch(batch)
    motions = MotionExtractor(torch.from_numpy(normaliser.spread)).compute_actual_motions(windows)
    return motions.contiguous(), compute_joint_weights(weights)


def fit_prototypes(
    normaliser: Normaliser,
    batch: Batch,
    max_prototypes: int,
    seed: int,
    run: TrainingRun,
    prior_prototypes: Tensor | None = None,
) -> Tensor:
    """Cluster the motions of `batch` into up to `max_prototypes` prototypes (prototypes, 2, 17, 2).

    scikit-learn's k-means is not used because it cannot weight each joint. Each of
    `prior_prototypes` counts as one more window, so their influence falls as `batch` grows.
    """
    motions, joint_weights = compute_motions(normaliser, batch)
    if prior_prototypes is not None:
        motions = torch.cat([motions, prior_prototypes])
        joint_weights = torch.cat([joint_weights, torch.ones(len(prior_prototypes), JOINT_COUNT)])
    weights = joint_weights[:, None, :, None].expand_as(motions)

    permutation = torch.randperm(len(motions), generator=torch.Generator().manual_seed(seed))
    prototypes = motions[permutation[:max_prototypes]]
    for _ in run.track_progress("clustering", range(_ITERATION_COUNT)):
        terms = expand_prototypes(prototypes)
        tiles = zip(motions.split(_TILE_SIZE), joint_weights.split(_TILE_SIZE), strict=True)
        assignments = torch.cat([find_nearest_indices(*tile, terms) for tile in tiles])
        motion_sums = _PREVIOUS_VALUE_WEIGHT * prototypes
        motion_sums.index_add_(0, assignments, motions * weights)
        weight_sums = torch.full_like(motion_sums, _PREVIOUS_VALUE_WEIGHT)
        weight_sums.index_add_(0, assignments, weights)
        prototypes = motion_sums / weight_sums
    return prototypes
