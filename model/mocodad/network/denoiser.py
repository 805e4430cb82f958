"""The U-Net that predicts the noise in a corrupted future (Section 3.3)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mocodad.network.layers import (
    FRAME_COUNT,
    LATENT_WIDTH,
    Resampler,
    Stage,
    to_poses,
    to_positions,
)
from mocodad.poses.skeleton import JOINT_COUNT


def embed_step(step: Tensor) -> Tensor:
    """Return τ(t), the sinusoidal embedding (batch, 16) of the diffusion `step` (batch,)."""
    frequency_count = LATENT_WIDTH // 2
    last_exponent = 1 / frequency_count - 1
    frequencies = torch.logspace(0, last_exponent, frequency_count, base=10_000, device=step.device)
    angles = step[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class Denoiser(nn.Module):
    def __init__(self, frame_count: int = FRAME_COUNT) -> None:
        super().__init__()
        self.entry = Stage([2, 16], JOINT_COUNT, frame_count, is_conditioned=True)
        self.down_17 = Stage([16, 32, 32], JOINT_COUNT, frame_count, is_conditioned=True)
        self.shrink_to_12 = Resampler(JOINT_COUNT, 12, frame_count)
        self.down_12 = Stage([32, 64, 64], 12, frame_count, is_conditioned=True)
        self.shrink_to_10 = Resampler(12, 10, frame_count)
        self.bottom = Stage([64, 128, 64], 10, frame_count, is_conditioned=True)
        self.grow_to_12 = Resampler(10, 12, frame_count)
        self.up_12 = Stage([64, 64, 32], 12, frame_count, is_conditioned=True)
        self.grow_to_17 = Resampler(12, JOINT_COUNT, frame_count)
        self.up_17 = Stage([32, 32, 2], JOINT_COUNT, frame_count, is_conditioned=True)

    def forward(self, noisy: Tensor, step: Tensor, latent: Tensor) -> Tensor:
        """Return ε_θ(X_t, t, h), the noise in `noisy` (batch, 3, 17, 2), in the same shape."""
        condition = F.silu(latent + embed_step(step))
        skip_17 = self.down_17(self.entry(to_positions(noisy), condition), condition)
        skip_12 = self.down_12(self.shrink_to_12(skip_17), condition)
        x = self.bottom(self.shrink_to_10(skip_12), condition)
        x = self.up_12(self.grow_to_12(x).add_(skip_12), condition)
        x = self.up_17(self.grow_to_17(x).add_(skip_17), condition)
        return noisy + to_poses(x)
