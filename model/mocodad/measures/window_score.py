"""Window scores from predicted futures: the paper's score and the motion score.

`windows` are normalised, and they and `weights` are (windows, 6, 17, 2). `futures` are (windows,
draws, 3, 17, 2).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mocodad.measures.motion import (
    MotionExtractor,
    compute_joint_weights,
    expand_prototypes,
    find_nearest_distances,
    find_nearest_indices,
)
from mocodad.poses.windows import PAST_LENGTH


class PaperScore(nn.Module):
    """The mean smooth-L1 distance to the nearest future (Eq. 2 and Section 3.1)."""

    def compute_errors(self, futures: Tensor, windows: Tensor, weights: Tensor) -> Tensor:
        """Return each future's weighted error per coordinate (windows, draws, 3, 17, 2)."""
        actual, weights = windows[:, None, PAST_LENGTH:], weights[:, None, PAST_LENGTH:]
        weight_fractions = weights / weights.sum(dim=(2, 3, 4), keepdim=True).clamp(min=1)
        errors = F.smooth_l1_loss(futures, actual.expand_as(futures), reduction="none")
        return errors * weight_fractions

    def forward(self, futures: Tensor, windows: Tensor, weights: Tensor) -> Tensor:
        return self.compute_errors(futures, windows, weights).sum(dim=(2, 3, 4)).amin(dim=1)

    def find_nearest_draws(
        self, futures: Tensor, windows: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the nearest future's index (windows,) and the score per joint (windows, 17)."""
        return _select_nearest_draws(self.compute_errors(futures, windows, weights))


class MotionScore(nn.Module):
    """The squared motion distance to the nearest future, plus that to the nearest prototype.

    The forecast term measures how unexpected a window's future is, given its past. The prototype
    term measures the whole window's distance from all normal motion. The forecast term alone misses
    that, because the model extrapolates an abnormal past as accurately as a normal one.
    """

    def __init__(self, spread: Tensor, prototypes: Tensor) -> None:
        super().__init__()
        self.motion_extractor = MotionExtractor(spread)
        self.prototypes = nn.Buffer(prototypes)
        self.prototype_terms = nn.Buffer(expand_prototypes(prototypes))

    def _compare_motions(
        self, futures: Tensor, windows: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the actual motions, their joint weights, and the errors of `futures`."""
        actual = self.motion_extractor.compute_actual_motions(windows)
        joint_weights = compute_joint_weights(weights)
        predicted = self.motion_extractor(windows[:, :PAST_LENGTH], futures)
        return actual, joint_weights, _compute_motion_errors(predicted, actual, joint_weights)

    def compute_score_terms(
        self, futures: Tensor, windows: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the forecast term and the prototype term of each score, both (windows,)."""
        actual, joint_weights, errors = self._compare_motions(futures, windows, weights)
        forecast_errors = errors.permute(1, 2, 3, 4, 0).sum(dim=(1, 2, 3)).amin(dim=0)
        return forecast_errors, find_nearest_distances(actual, joint_weights, self.prototype_terms)

    def forward(self, futures: Tensor, windows: Tensor, weights: Tensor) -> Tensor:
        return torch.add(*self.compute_score_terms(futures, windows, weights))

    def find_nearest_draws(
        self, futures: Tensor, windows: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the nearest future's index (windows,) and the score per joint (windows, 17)."""
        actual, joint_weights, errors = self._compare_motions(futures, windows, weights)
        draw_indices, forecast_errors = _select_nearest_draws(errors)
        prototype_indices = find_nearest_indices(actual, joint_weights, self.prototype_terms)
        prototype_errors = (actual - self.prototypes[prototype_indices]).square().sum(dim=(1, 3))
        return draw_indices, forecast_errors + prototype_errors * joint_weights


def explain_scores(
    score_module: PaperScore | MotionScore, futures: Tensor, windows: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each window's past followed by its nearest future, and its score per joint."""
    draw_indices, joint_errors = score_module.find_nearest_draws(futures, windows, weights)
    nearest_futures = futures[torch.arange(len(windows)), draw_indices]
    return torch.cat([windows[:, :PAST_LENGTH], nearest_futures], dim=1), joint_errors


def _compute_motion_errors(predicted: Tensor, actual: Tensor, joint_weights: Tensor) -> Tensor:
    """Overwrite `predicted` (windows, draws, 2, 17, 2) with its weighted squared errors."""
    return predicted.sub_(actual[:, None]).square_().mul_(joint_weights[:, None, None, :, None])


def _select_nearest_draws(errors: Tensor) -> tuple[Tensor, Tensor]:
    joint_errors = errors.sum(dim=(2, 4))
    draw_indices = joint_errors.sum(dim=2).argmin(dim=1)
    return draw_indices, joint_errors[torch.arange(len(errors)), draw_indices]
