"""The whole reverse process as one Triton kernel, whose activations never leave the chip.

A program takes one future through all steps. Its activations are (positions, channels) in float16.
Triton needs sizes that are powers of two and at least 16, so every tensor is padded with zeros.

`pointers` are the addresses of the next layer's parameters and of its shift. The kernel reads them
in the order in which `_pack_parameters` writes them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.nn import functional as F

from mocodad.network.denoiser import Denoiser, embed_step
from mocodad.network.layers import FRAME_COUNT, GraphLayer, Resampler
from mocodad.poses.skeleton import JOINT_COUNT
from mocodad.sampling.diffusion import DiffusionSampler, StepCoefficients, compute_step_coefficients

_MIN_BLOCK_SIZE = tl.constexpr(16)
_POSITION_COUNT = tl.constexpr(FRAME_COUNT * JOINT_COUNT)
_COEFFICIENT_COUNT = tl.constexpr(len(StepCoefficients._fields))
# One warp spills registers. Four select Hopper's own matrix instructions, which Triton 3.6
# miscompiles here.
_WARP_COUNT = 2


@triton.jit
def _load_matrix(pointer: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + WIDTH * tl.arange(0, HEIGHT)[:, None] + tl.arange(0, WIDTH))


@triton.jit
def _mix_positions(x: tl.tensor, matrix: tl.tensor, POSITIONS: tl.constexpr) -> tl.tensor:
    # Accumulating in float32 would take twice the registers, and spill them.
    return tl.dot(_load_matrix(matrix, POSITIONS, x.shape[0]), x, out_dtype=tl.float16)


@triton.jit
def _mix_channels(x: tl.tensor, weight: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.dot(x, _load_matrix(weight, x.shape[1], CHANNELS), out_dtype=tl.float16)


@triton.jit
def _apply_layer(
    x: tl.tensor, pointers: tl.tuple, CHANNELS: tl.constexpr, IS_FIRST: tl.constexpr = False
) -> tl.tuple:
    """Apply a `GraphLayer` with `CHANNELS` outputs. Return them, and the advanced `pointers`."""
    POSITIONS: tl.constexpr = x.shape[0]
    INPUTS: tl.constexpr = x.shape[1]
    mixing, shift = pointers
    weight = mixing + POSITIONS * POSITIONS
    residual = weight + INPUTS * CHANNELS
    bias = residual + INPUTS * CHANNELS
    gains = bias + CHANNELS

    y = x
    if IS_FIRST or CHANNELS != INPUTS:
        y = _mix_channels(x, residual, CHANNELS)
    # The two mixes commute, so positions are mixed on the side with fewer channels.
    if CHANNELS < INPUTS:
        y += _mix_positions(_mix_channels(x, weight, CHANNELS), mixing, POSITIONS)
    else:
        y += _mix_channels(_mix_positions(x, mixing, POSITIONS), weight, CHANNELS)
    channels = tl.arange(0, CHANNELS)
    y += tl.load(bias + channels)
    # PReLU as a · y + b · |y|, which compiles to instructions on pairs of values.
    y = y * tl.load(gains) + tl.load(shift + channels) + tl.abs(y) * tl.load(gains + 1)
    return y, (gains + _MIN_BLOCK_SIZE, shift + CHANNELS)


@triton.jit
def _resample(x: tl.tensor, pointers: tl.tuple, POSITIONS: tl.constexpr) -> tl.tuple:
    matrix, shift = pointers
    bias = matrix + POSITIONS * x.shape[0]
    y = _mix_positions(x, matrix, POSITIONS) + tl.load(bias + tl.arange(0, POSITIONS)[:, None])
    return y, (bias + POSITIONS, shift)


@triton.jit
def _apply_denoiser(x: tl.tensor, pointers: tl.tuple) -> tl.tensor:
    """`Denoiser.forward`, without its outermost residual."""
    x, pointers = _apply_layer(x, pointers, 16, IS_FIRST=True)
    x, pointers = _apply_layer(x, pointers, 32)
    skip_17, pointers = _apply_layer(x, pointers, 32)
    x, pointers = _resample(skip_17, pointers, 64)
    x, pointers = _apply_layer(x, pointers, 64)
    skip_12, pointers = _apply_layer(x, pointers, 64)
    x, pointers = _resample(skip_12, pointers, 32)
    x, pointers = _apply_layer(x, pointers, 128)
    x, pointers = _apply_layer(x, pointers, 64)
    x, pointers = _resample(x, pointers, 64)
    x, pointers = _apply_layer(x + skip_12, pointers, 64)
    x, pointers = _apply_layer(x, pointers, 32)
    x, pointers = _resample(x, pointers, 64)
    x, pointers = _apply_layer(x + skip_17, pointers, 32)
    return _apply_layer(x, pointers, 16)[0]


@triton.jit
def _sample_futures(
    futures: tl.tensor,
    noise: tl.tensor,
    shifts: tl.tensor,
    coefficients: tl.tensor,
    parameters: tl.tensor,
    parameter_stride: tl.tensor,
    SHIFTS: tl.constexpr,
    STEPS: tl.constexpr,
    DRAWS: tl.constexpr,
    ROWS_PER_LATENT: tl.constexpr,
) -> None:
    """`run_reverse_process` for one row.

    `parameter_stride` is 0. The compiler does not know that, so it keeps the loads inside the loop,
    where it would otherwise hoist every weight into shared memory.
    """
    row, positions, channels = tl.program_id(0), tl.arange(0, 64)[:, None], tl.arange(0, 16)
    offsets, mask = 2 * positions + channels, (positions < _POSITION_COUNT) & (channels < 2)
    VALUES: tl.constexpr = 2 * _POSITION_COUNT
    noise += row % DRAWS * STEPS * VALUES
    shifts += row // ROWS_PER_LATENT * STEPS * SHIFTS
    x = tl.load(noise + offsets, mask, 0)
    for step in range(STEPS):
        pointers = parameters + step * parameter_stride, shifts + step * SHIFTS
        epsilon = x + _apply_denoiser(x.to(tl.float16), pointers)
        fields = coefficients + step * _COEFFICIENT_COUNT
        centre, radius = x * tl.load(fields), tl.load(fields + 1)
        epsilon = tl.clamp(epsilon, centre - radius, centre + radius)
        z = tl.load(noise + (step + 1) * VALUES + offsets, mask & (step + 1 < STEPS), 0)
        x = (x - epsilon * tl.load(fields + 2)) * tl.load(fields + 3) + z * tl.load(fields + 4)
        x = tl.where(mask, x, 0)
    tl.store(futures + row * VALUES + offsets, x, mask)


def _pad_block(tensor: Tensor) -> Tensor:
    shape = [max(triton.next_power_of_2(size), _MIN_BLOCK_SIZE.value) for size in tensor.shape]
    block = tensor.new_zeros(shape)
    block[tuple(map(slice, tensor.shape))] = tensor
    return block


def _pack_parameters(denoiser: Denoiser) -> Tensor:
    tensors: list[Tensor] = []
    for module in denoiser.modules():
        if isinstance(module, Resampler):
            weight, bias = module.as_linear()
            tensors += torch.block_diag(*[weight] * FRAME_COUNT), bias.repeat(FRAME_COUNT)
        elif isinstance(module, GraphLayer):
            weight, residual, bias = module.as_linear()
            residual = torch.eye(len(weight)) if residual is None else residual
            gains = torch.cat([1 + module.slope, 1 - module.slope]) / 2
            tensors += module.compute_mixing_matrix(), weight.T, residual.T, bias, gains
    return torch.cat([_pad_block(tensor).flatten() for tensor in tensors]).half()


class FusedDiffusionSampler(DiffusionSampler):
    """The sampler for a GPU, in float16. It needs the `denoiser` unfolded, and on the CPU."""

    @torch.no_grad()
    def __init__(self, denoiser: Denoiser, noise: Tensor, clamp: float | None) -> None:
        super().__init__(nn.Identity(), noise.contiguous(), clamp)
        layers = (module for module in denoiser.modules() if isinstance(module, GraphLayer))
        shifts = [layer.shift for layer in layers if layer.shift]
        steps = range(noise.shape[1], 0, -1)
        self.packed_parameters = nn.Buffer(_pack_parameters(denoiser))
        self.shift_weight = nn.Buffer(torch.cat([_pad_block(shift.weight) for shift in shifts]))
        self.shift_bias = nn.Buffer(torch.cat([_pad_block(shift.bias) for shift in shifts]))
        self.step_embeddings = nn.Buffer(embed_step(torch.tensor(steps)))
        coefficients = [compute_step_coefficients(step, clamp) for step in steps]
        self.coefficients = nn.Buffer(torch.tensor(coefficients))

    def sample_rows(self, latent: Tensor, rows_per_latent: int) -> Tensor:
        conditions = F.silu(latent[:, None] + self.step_embeddings)
        shifts = F.linear(conditions, self.shift_weight, self.shift_bias).half()
        draw_count, step_count, *future_shape = self.noise.shape
        futures = latent.new_empty(len(latent) * rows_per_latent, *future_shape)
        with torch.cuda.device_of(latent):
            _sample_futures[(len(futures),)](
                futures,
                self.noise,
                shifts,
                self.coefficients,
                self.packed_parameters,
                parameter_stride=0,
                SHIFTS=len(self.shift_bias),
                STEPS=step_count,
                DRAWS=draw_count,
                ROWS_PER_LATENT=rows_per_latent,
                num_warps=_WARP_COUNT,
                num_stages=1,
                enable_fp_fusion=True,
            )
        return futures
