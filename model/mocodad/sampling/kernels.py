"""The matrix product that dominates inference time."""

import platform

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mocodad.poses.skeleton import Floats

# Below this multiplication count, oneDNN's setup overhead exceeds its speed-up.
_ONEDNN_MIN_MULTIPLICATIONS = 500_000
# For fewer rows, a call into torch costs more than its faster product saves.
_MIN_TORCH_ROWS = 48


def _apply_torch_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None
) -> Tensor:
    if addend is None:
        return F.linear(x, weight, bias)
    if bias is not None:
        addend.add_(bias)
    return addend.addmm_(x, weight.T)


def _apply_onednn_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, addend: Tensor | None
) -> Tensor:
    """Call the private oneDNN operator that `torch.compile` emits."""
    operator = torch.ops.mkldnn._linear_pointwise
    y: Tensor = (
        operator.default(x, weight, bias, "none", [], "")
        if addend is None
        else operator.binary(x, addend, weight, bias, "add")
    )
    return y


def _probe_onednn() -> bool:
    """Return whether the private operator is usable: torch may remove or redefine it."""
    if platform.machine() not in ("x86_64", "AMD64"):
        return False
    x, weight, addend = torch.arange(12.0).view(3, 2, 2)
    cases = (x, weight, x[0], None), (x, weight, x[0], addend)
    try:
        return all(_apply_onednn_linear(*case).equal(_apply_torch_linear(*case)) for case in cases)
    except AttributeError, RuntimeError, TypeError:
        return False


_HAS_ONEDNN = _probe_onednn()


def apply_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, addend: Tensor | None = None
) -> Tensor:
    """Return `x @ weight.T + bias + addend` for a matrix `x`. `addend` may be overwritten.

    On AMD processors, oneDNN is up to twice as fast as the MKL backend of `F.linear`.
    """
    if _HAS_ONEDNN and x.is_cpu and len(x) * weight.numel() >= _ONEDNN_MIN_MULTIPLICATIONS:
        return _apply_onednn_linear(x, weight, bias, addend)
    return _apply_torch_linear(x, weight, bias, addend)


class ArrayLinear:
    """Computes `x @ weight.T` for a NumPy matrix `x`, with `apply_linear` if `x` is large."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight.detach().contiguous()
        self._transposed = self._weight.numpy().T.copy()

    @np.errstate(all="ignore")
    def __call__(self, x: Floats) -> Floats:
        is_small = len(x) < _MIN_TORCH_ROWS
        product: Floats = (
            x @ self._transposed
            if is_small
            else apply_linear(torch.from_numpy(x), self._weight).numpy()
        )
        return product
