"""The folded denoiser, for inference.

An addition uses as much memory bandwidth as a matrix product, so every addition is fused into a
product. Activations (positions + 2, batch, channels) have two extra rows for that:

    x[-2]   shift row: the previous layer's shift, not yet added to the positions
    x[-1]   constant row: the next product writes a constant here, and has a weight column for it
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mocodad.network.denoiser import Denoiser, embed_step
from mocodad.network.layers import GraphLayer, Resampler, to_poses, to_positions


def _extend_matrix(matrix: Tensor, constant_column: Tensor) -> Tensor:
    """Append the columns for the shift row and the constant row to a `matrix` over positions."""
    return torch.column_stack([matrix, matrix.sum(dim=1), constant_column])


def _build_resampling_matrix(resampler: Resampler) -> Tensor:
    """Return `resampler` as a matrix for activations whose constant row is 1."""
    weight, bias = resampler.as_linear()
    frame_count = resampler.frame_count
    return _extend_matrix(torch.block_diag(*[weight] * frame_count), bias.repeat(frame_count))


def _project_channels(x: Tensor, weight: Tensor) -> Tensor:
    """Apply `weight` to the channels of `x[:-1]`. The result's constant row is uninitialised."""
    y = x.new_empty(*x.shape[:2], len(weight))
    torch.mm(x[:-1].flatten(0, 1), weight.T, out=y[:-1].flatten(0, 1))
    return y


class _FoldedLayer(nn.Module):
    """A folded graph layer. Both subclasses mix positions on the side with fewer channels."""

    def __init__(self, layer: GraphLayer) -> None:
        super().__init__()
        assert layer.shift is not None
        self.slope, self.shift = layer.slope.item(), layer.shift

    def _apply_activation_and_shift(self, y: Tensor, condition: Tensor) -> Tensor:
        F.leaky_relu_(y[:-2], self.slope)
        torch.addmm(self.shift.bias, condition, self.shift.weight.T, out=y[-2])
        return y


class _WideningLayer(_FoldedLayer):
    """A layer that increases the channel count.

    One product applies `resampler`, if any, and yields both the unmixed and the mixed activations.
    """

    def __init__(self, layer: GraphLayer, resampler: Resampler | None) -> None:
        super().__init__(layer)
        weight, residual_weight, bias = layer.as_linear()
        mixing_matrix = layer.compute_mixing_matrix()
        assert residual_weight is not None
        zeros = mixing_matrix.new_zeros(len(mixing_matrix))
        if resampler:
            input_matrix = _build_resampling_matrix(resampler)
        else:
            input_matrix = _extend_matrix(torch.diag(zeros + 1), zeros)
        self.matrix = nn.Buffer(torch.cat([input_matrix, mixing_matrix @ input_matrix]))
        self.weight = nn.Buffer(torch.cat([residual_weight, weight], dim=1))
        self.bias = nn.Buffer(bias)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        x[-1].fill_(1)
        # The unmixed and mixed halves of the product are concatenated along the channel axis.
        concatenated = torch.cat((self.matrix @ x.flatten(1)).view(2, -1, x.shape[2]).unbind(), 1)
        y = x.new_empty(len(self.matrix) // 2 + 2, x.shape[1], len(self.weight))
        torch.addmm(self.bias, concatenated, self.weight.T, out=y[:-2].flatten(0, 1))
        return self._apply_activation_and_shift(y, condition)


class _NarrowingLayer(_FoldedLayer):
    """A layer that reduces the channel count, or keeps it and then overwrites its input."""

    def __init__(self, layer: GraphLayer) -> None:
        super().__init__(layer)
        weight, residual_weight, bias = layer.as_linear()
        mixing_matrix = layer.compute_mixing_matrix()
        self.matrix = nn.Buffer(
            _extend_matrix(mixing_matrix, mixing_matrix.new_ones(len(mixing_matrix)))
        )
        self.weight, self.bias = nn.Buffer(weight), nn.Buffer(bias)
        self.residual_weight = None if residual_weight is None else nn.Buffer(residual_weight)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        main = _project_channels(x, self.weight)
        y = x if self.residual_weight is None else _project_channels(x, self.residual_weight)
        torch.add(y[-2], self.bias, out=main[-1])
        y[:-2].flatten(1).addmm_(self.matrix, main.flatten(1))
        return self._apply_activation_and_shift(y, condition)


class _Upsampler(nn.Module):
    """A folded resampler whose output is added in place to the skip connection."""

    def __init__(self, resampler: Resampler) -> None:
        super().__init__()
        self.matrix = nn.Buffer(_build_resampling_matrix(resampler))

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x[-1].fill_(1)
        skip[:-2].flatten(1).addmm_(self.matrix, x.flatten(1))
        return skip


class _FoldedStage(nn.ModuleList):
    """A folded `Stage`, preceded by `resampler` if one is given.

    With a `resampler`, the first layer must be the only widening layer.
    """

    def __init__(self, layers: Iterable[Any], resampler: Resampler | None = None) -> None:
        super().__init__(
            _WideningLayer(layer, resampler) if layer.is_widening else _NarrowingLayer(layer)
            for layer in layers
        )

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for layer in self:
            x = layer(x, condition)
        return x


class FoldedDenoiser(nn.Module):
    def __init__(self, denoiser: Denoiser) -> None:
        super().__init__()
        self.entry = _FoldedStage(denoiser.entry)
        self.down_17 = _FoldedStage(denoiser.down_17)
        self.down_12 = _FoldedStage(denoiser.down_12, resampler=denoiser.shrink_to_12)
        self.bottom = _FoldedStage(denoiser.bottom, resampler=denoiser.shrink_to_10)
        self.grow_to_12 = _Upsampler(denoiser.grow_to_12)
        self.up_12 = _FoldedStage(denoiser.up_12)
        self.grow_to_17 = _Upsampler(denoiser.grow_to_17)
        self.up_17 = _FoldedStage(denoiser.up_17)

    def forward(self, noisy: Tensor, step: Tensor, latent: Tensor) -> Tensor:
        """Predict noise as `Denoiser` does. Layers use their weights' dtype; output is float32."""
        dtype = next(self.parameters()).dtype
        condition = F.silu(latent + embed_step(step)).to(dtype)
        x = F.pad(to_positions(noisy.to(dtype)), (0, 0, 0, 0, 0, 2))
        skip_17 = self.down_17(self.entry(x, condition), condition)
        skip_12 = self.down_12(skip_17, condition)
        x = self.up_12(self.grow_to_12(self.bottom(skip_12, condition), skip_12), condition)
        x = self.up_17(self.grow_to_17(x, skip_17), condition)
        return noisy + to_poses(x[:-2] + x[-2])
