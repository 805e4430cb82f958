"""The reverse diffusion process, which converts noise to futures."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mocodad.network.schedule import DIFFUSION_STEP_COUNT, PUBLISHED_SCHEDULE, NoiseSchedule
from mocodad.poses.skeleton import JOINT_COUNT
from mocodad.poses.windows import FUTURE_LENGTH

DEFAULT_DRAW_COUNT = 50


def draw_noise(seed: int, draw_count: int = DEFAULT_DRAW_COUNT) -> Tensor:
    """Draw all sampling noise (draws, 9, 3, 17, 2): the initial X_9, then z for t = 9..2."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(
        draw_count, DIFFUSION_STEP_COUNT - 1, FUTURE_LENGTH, JOINT_COUNT, 2, generator=generator
    )


class StepCoefficients(NamedTuple):
    """One reverse step: x ← (x − ε · `epsilon_scale`) · `gain` + z · `noise_scale` (Eq. 3).

    ε is first clamped to within `radius` of x · `centre_scale`.
    """

    centre_scale: float
    radius: float
    epsilon_scale: float
    gain: float
    noise_scale: float


def compute_step_coefficients(
    step: int, clamp: float | None, schedule: NoiseSchedule = PUBLISHED_SCHEDULE
) -> StepCoefficients:
    beta, alpha_bar = schedule.betas[step], schedule.alpha_bars[step]
    sigma = math.sqrt(1 - alpha_bar)
    radius = math.inf if clamp is None else math.sqrt(alpha_bar) * clamp / sigma
    return StepCoefficients(
        1 / sigma, radius, beta / sigma, 1 / math.sqrt(1 - beta), math.sqrt(beta)
    )


def run_reverse_process(
    denoiser: Callable[[Tensor, Tensor, Tensor], Tensor],
    latent: Tensor,
    noise: Tensor,
    clamp: float | None,
    schedule: NoiseSchedule = PUBLISHED_SCHEDULE,
) -> Tensor:
    """Apply Eq. 3 for t = 9..1, and return a future (batch, 3, 17, 2) per `latent` (batch, 16).

    `noise` is (batch, 9, 3, 17, 2). `clamp` bounds the denoised future that each step implies;
    without it, draws can diverge even for a normal past.
    """
    x, start_step = noise[:, 0], noise.shape[1]
    for t in range(start_step, 0, -1):
        centre_scale, radius, epsilon_scale, gain, noise_scale = compute_step_coefficients(
            t, clamp, schedule
        )
        epsilon = denoiser(x, latent.new_full((1,), t), latent)
        if clamp is not None:
            centre = x * centre_scale
            epsilon = epsilon.clamp(centre - radius, centre + radius)
        x = x.sub(epsilon, alpha=epsilon_scale) * gain
        if t > 1:
            x = x.add(noise[:, start_step + 1 - t], alpha=noise_scale)
    return x


class DiffusionSampler(nn.Module):
    """Samples all futures of all windows as one batch, with fixed `noise`."""

    def __init__(self, denoiser: nn.Module, noise: Tensor, clamp: float | None) -> None:
        super().__init__()
        self.denoiser = denoiser
        self.noise = nn.Buffer(noise)
        self.clamp = clamp

    def forward(self, latent: Tensor) -> Tensor:
        """Sample futures (windows, draws, 3, 17, 2) for the latent vectors h (windows, 16)."""
        return torch.unflatten(self.sample_rows(latent, len(self.noise)), 0, (len(latent), -1))

    def sample_rows(self, latent: Tensor, rows_per_latent: int) -> Tensor:
        """Sample futures (rows, 3, 17, 2) for each latent vector in turn. Rows cycle through draws.

        The row count must be a multiple of the draw count.
        """
        row_latents = latent.repeat_interleave(rows_per_latent, dim=0)
        noise = self.noise.expand(len(row_latents) // len(self.noise), *self.noise.shape)
        return run_reverse_process(self.denoiser, row_latents, noise.flatten(0, 1), self.clamp)
