"""The cosine noise schedule, and the forward process that adds noise to a future."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from operator import mul

import torch
from torch import Tensor

DIFFUSION_STEP_COUNT = 10


@cache
def _to_tensor(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Cached, because a CUDA graph cannot capture a copy from the host."""
    return torch.tensor(values, device=device)


@dataclass(frozen=True, slots=True)
class NoiseSchedule:
    betas: list[float]
    alpha_bars: tuple[float, ...]

    def add_noise(self, future: Tensor, step: Tensor, noise: Tensor) -> Tensor:
        """Return X_t for `future` (batch, 3, 17, 2), with t given per row by `step` (batch,)."""
        alpha_bar = _to_tensor(self.alpha_bars, future.device)[step].view(-1, 1, 1, 1)
        return alpha_bar.sqrt() * future + (1 - alpha_bar).sqrt() * noise


def build_cosine_schedule(step_count: int) -> NoiseSchedule:
    def compute_alpha_bar(step: int) -> float:
        return math.cos((step / step_count + 0.008) / 1.008 * math.pi / 2) ** 2

    # Round to float32 as the authors' code does: the first reverse step divides by √(1 − 0.999),
    # which amplifies the rounding error.
    float64_betas = [
        min(1 - compute_alpha_bar(t + 1) / compute_alpha_bar(t), 0.999) for t in range(step_count)
    ]
    betas: list[float] = torch.tensor(float64_betas).tolist()
    return NoiseSchedule(betas, tuple(accumulate((1 - beta for beta in betas), mul)))


PUBLISHED_SCHEDULE = build_cosine_schedule(DIFFUSION_STEP_COUNT)
