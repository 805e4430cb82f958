"""The inference model: the encoder, a sampler and the score function in one module."""

from itertools import batched
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from mocodad.checkpoint.contents import AnyNetwork, Checkpoint
from mocodad.errors import MocodadError
from mocodad.measures.compiled_motion import compute_forecast_errors
from mocodad.measures.motion import MEAN_WEIGHTS
from mocodad.measures.window_score import MotionScore, explain_scores
from mocodad.network.model import Network
from mocodad.poses.skeleton import JOINT_COUNT, Floats
from mocodad.poses.windows import FUTURE_LENGTH, PAST_LENGTH
from mocodad.sampling.diffusion import DiffusionSampler
from mocodad.sampling.distilled import DistilledSampler
from mocodad.sampling.folding import fold_module
from mocodad.sampling.kernels import ArrayLinear
from mocodad.variants.model import VariantModel

type SamplerName = Literal["diffusion", "distilled"]


class ScoringModel(nn.Module):
    """Maps normalised windows and their weights (windows, 6, 17, 2) to errors (windows,)."""

    def __init__(self, checkpoint: Checkpoint, network: Network, sampler: SamplerName) -> None:
        super().__init__()
        self.scoring = checkpoint.build_score_module()
        self.encoder: nn.Module = network.encoder
        self.sampler: nn.Module
        if sampler == "diffusion":
            clamp = checkpoint.recipe.clamp or None
            self.sampler = DiffusionSampler(network.denoiser, checkpoint.noise, clamp)
        elif checkpoint.distilled:
            self.sampler = fold_module(checkpoint.distilled.sampler)
            if not checkpoint.distilled.sampler.needs_encoder:
                self.encoder = nn.Flatten()
        else:
            raise MocodadError(
                "the checkpoint has no distilled sampler: add one with `mocodad distil`"
            )

    def sample_futures(self, windows: Tensor) -> Tensor:
        futures: Tensor = self.sampler(self.encoder(windows[:, :PAST_LENGTH]))
        return futures

    def forward(self, windows: Tensor, weights: Tensor) -> Tensor:
        scores: Tensor = self.scoring(self.sample_futures(windows), windows, weights)
        return scores

    def explain_windows(self, windows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return explain_scores(self.scoring, self.sample_futures(windows), windows, weights)


class CompiledMotionModel(ScoringModel):
    """The distilled sampler and the motion score on a CPU, without computing the futures.

    Each draw's output head is linear, and so is the projection of a future onto its motion. Both
    are fused into one matrix, and a compiled loop reduces its output to the forecast error. The
    rest runs in NumPy, whose calls cost a fraction of torch's on a small batch.
    """

    def __init__(self, checkpoint: Checkpoint, network: Network) -> None:
        super().__init__(checkpoint, network, "distilled")
        assert isinstance(self.sampler, DistilledSampler)
        assert isinstance(self.scoring, MotionScore)
        self._needs_encoder, self._spread = self.sampler.needs_encoder, checkpoint.normaliser.spread
        self._trunk = [
            (weight.detach().numpy().T.copy(), bias.detach().numpy())
            for weight, bias in batched(self.sampler.trunk.parameters(), 2, strict=True)
        ]
        self._prototypes = ArrayLinear(self.scoring.prototype_terms)
        heads = torch.column_stack([self.sampler.heads.weight, self.sampler.heads.bias])
        projected_heads = self.scoring.motion_extractor.project_futures(
            heads.view(-1, FUTURE_LENGTH, JOINT_COUNT, 2, heads.shape[1])
        )
        # From (draws, 2, 17, 2, features) to (17, 2, 2, draws, features): the loop is over draws.
        self._heads = ArrayLinear(projected_heads.permute(2, 1, 3, 0, 4).flatten(0, 3))

    def forward(self, windows: Tensor, weights: Tensor) -> Tensor:
        poses, joint_weights = windows.numpy(), MEAN_WEIGHTS @ weights.numpy()[..., 0]
        past = poses[:, :PAST_LENGTH].reshape(len(poses), -1)
        inputs = self.encoder(windows[:, :PAST_LENGTH]).numpy() if self._needs_encoder else past
        futures = self._heads(self._compute_features(inputs)).reshape(
            len(poses), JOINT_COUNT, 2, 2, -1
        )
        terms = np.empty((len(poses), 5 * JOINT_COUNT), np.float32)
        errors = compute_forecast_errors(futures, poses, joint_weights, self._spread, terms)
        errors += self._prototypes(terms).min(axis=1)
        return torch.from_numpy(np.maximum(errors, 0))

    @np.errstate(all="ignore")
    def _compute_features(self, inputs: Floats) -> Floats:
        """Return `DistilledSampler.compute_features`, and a column of ones for the heads' bias."""
        *hidden_layers, (last_weight, last_bias) = self._trunk
        for weight, bias in hidden_layers:
            halves = inputs @ weight
            halves += bias
            halves *= 0.5
            inputs = np.tanh(halves)
            inputs *= halves
            inputs += halves  # SiLU.
        features = np.ones((len(inputs), len(last_bias) + 1), np.float32)
        np.add(inputs @ last_weight, last_bias, out=features[:, :-1])
        return features


def build_model(
    checkpoint: Checkpoint, network: AnyNetwork, sampler: SamplerName, device: torch.device
) -> ScoringModel | VariantModel:
    if not isinstance(network, Network):
        if sampler == "distilled":
            checkpoint.require_standard_network("distilled")
        clamp = checkpoint.recipe.clamp or None
        seed = checkpoint.origin.seed or 0
        return VariantModel(network, clamp, seed).to(device)
    if (sampler, device.type) == ("distilled", "cpu") and checkpoint.prototypes is not None:
        return CompiledMotionModel(checkpoint, network)
    return ScoringModel(checkpoint, network, sampler).to(device)
