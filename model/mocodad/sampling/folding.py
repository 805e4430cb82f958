"""Folding: an equivalent form of a trained network that runs fewer, larger operations."""

import copy
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mocodad.network.denoiser import Denoiser
from mocodad.network.layers import GraphLayer
from mocodad.sampling.denoiser import FoldedDenoiser
from mocodad.sampling.kernels import apply_linear


class FoldedLinear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x, self.weight, self.bias)


class FoldedGraphLayer(nn.Module):
    """A folded `GraphLayer` without conditioning. `forward` may overwrite its input."""

    def __init__(self, layer: GraphLayer) -> None:
        super().__init__()
        weight, residual_weight, bias = layer.as_linear()
        self.mixing_matrix = nn.Buffer(layer.compute_mixing_matrix().contiguous())
        self.weight, self.bias = nn.Buffer(weight), nn.Buffer(bias)
        self.residual_weight = None if residual_weight is None else nn.Buffer(residual_weight)
        self.slope = layer.slope.item()

    def forward(self, x: Tensor, _: None = None) -> Tensor:
        position_count, batch_size, input_channels = x.shape
        output_channels = len(self.weight)
        rows = x.view(-1, input_channels)
        if self.residual_weight is None:
            residual, bias = rows, self.bias
        else:
            residual, bias = apply_linear(rows, self.residual_weight, self.bias), None
        # Position mixing and channel projection commute, so mix on the side with fewer channels.
        if output_channels < input_channels:
            projected = apply_linear(rows, self.weight).view(position_count, -1)
            addend = residual.view(position_count, -1)
            y = apply_linear(self.mixing_matrix, projected.T, addend=addend)
        else:
            mixed = apply_linear(self.mixing_matrix, x.view(position_count, -1).T)
            y = apply_linear(mixed.view(-1, input_channels), self.weight, bias, addend=residual)
        return F.leaky_relu_(y, self.slope).view(position_count, batch_size, output_channels)


def _fold_recursively(module: nn.Module) -> nn.Module:
    match module:
        case Denoiser():
            return FoldedDenoiser(module)
        case GraphLayer():
            return FoldedGraphLayer(module)
        case nn.Linear():
            return FoldedLinear(module)
    for name, child in module.named_children():
        module.set_submodule(name, _fold_recursively(child))
    return module


@torch.no_grad()
def fold_module[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """Return an inference-only copy of `module` with every layer folded."""
    return cast(ModuleT, _fold_recursively(copy.deepcopy(module).eval().requires_grad_(False)))
