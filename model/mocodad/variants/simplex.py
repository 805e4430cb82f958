"""Simplex noise, which is smooth across frames and joints, with less variance than N(0, 1)."""

from functools import cache

import numpy as np
import torch
from opensimplex import OpenSimplex
from torch import Tensor

from mocodad.poses.skeleton import JOINT_COUNT
from mocodad.poses.windows import FUTURE_LENGTH

_GRID_SIZE = 192
_GRID_SPACING = 0.3


@cache
def _build_patches() -> Tensor:
    """Return every (3, 17) patch of one fixed two-dimensional noise field."""
    axis = _GRID_SPACING * np.arange(_GRID_SIZE)
    noise_field = torch.from_numpy(OpenSimplex(seed=0).noise2array(axis, axis)).float()
    return noise_field.unfold(0, FUTURE_LENGTH, 1).unfold(1, JOINT_COUNT, 1).flatten(0, 1)


def draw_simplex_noise(count: int, generator: torch.Generator | None = None) -> Tensor:
    """Draw noise (`count`, 3, 17, 2), with an independent random patch for x and for y."""
    patch_indices = torch.randint(len(_build_patches()), (count, 2), generator=generator)
    return _build_patches()[patch_indices].movedim(1, -1)
