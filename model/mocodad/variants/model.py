"""Scoring for variants, with the paper's alternative aggregations of futures (Section 5.2)."""

import torch
from torch import Tensor, nn

from mocodad.measures.window_score import PaperScore, explain_scores
from mocodad.poses.windows import PAST_LENGTH
from mocodad.variants.config import Aggregate
from mocodad.variants.network import VariantNetwork

_QUANTILES = {"min": 0.0, "median": 0.5, "max": 1.0}


def aggregate_errors(method: Aggregate, errors: Tensor, futures: Tensor) -> Tensor:
    """Reduce `futures` (windows, draws, 3, 17, 2) and `errors` (windows, draws) to scores."""
    match method:
        case "mean":
            return errors.mean(dim=1)
        case "diversity":  # rF
            return errors.mean(dim=1) / errors.amin(dim=1).clamp(min=1e-12)
        case "multimodality":  # Eq. 12
            pair_count = futures.shape[1] // 2
            differences = futures[:, :pair_count] - futures[:, -pair_count:]
            distances: Tensor = differences.flatten(2).norm(dim=2)
            return distances.mean(dim=1)
        case _:
            quantile = _QUANTILES[method] if isinstance(method, str) else method
            return errors.quantile(quantile, dim=1)


class VariantModel(nn.Module):
    """The counterpart of `ScoringModel` for a variant. Its fixed noise is drawn from `seed`."""

    def __init__(self, network: VariantNetwork, clamp: float | None, seed: int) -> None:
        super().__init__()
        self.network = network
        self.clamp = clamp
        self.score_module = PaperScore()
        variant = network.variant
        step_count = variant.start or variant.diffusion_steps - 1
        generator = torch.Generator().manual_seed(seed)
        noise = network.draw_noise(variant.futures * step_count, generator)
        self.noise = nn.Buffer(torch.unflatten(noise, 0, (variant.futures, step_count)))

    def predict_masked_poses(
        self, windows: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the predictions, and `windows` and `weights` reordered with masked poses last."""
        order = self.network.select_pose_order(windows)
        windows = windows.take_along_dim(order, dim=1)
        weights = weights.take_along_dim(order, dim=1)
        observed, masked = windows[:, :PAST_LENGTH], windows[:, PAST_LENGTH:]
        futures = self.network.sample_masked_poses(observed, masked, self.noise, self.clamp)
        return futures, windows, weights

    def forward(self, windows: Tensor, weights: Tensor) -> Tensor:
        futures, windows, weights = self.predict_masked_poses(windows, weights)
        errors = self.score_module.compute_errors(futures, windows, weights).sum(dim=(2, 3, 4))
        return aggregate_errors(self.network.variant.aggregate, errors, futures)

    def explain_windows(self, windows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return `windows` with the nearest prediction as masked poses, and per-joint errors."""
        futures, reordered, weights = self.predict_masked_poses(windows, weights)
        predicted, joint_errors = explain_scores(self.score_module, futures, reordered, weights)
        inverse_order = self.network.select_pose_order(windows).argsort(dim=1)
        return predicted.take_along_dim(inverse_order, dim=1), joint_errors
