"""Runs the model on batches of windows, with one sampler in one precision on one device."""

import copy
import logging
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from mocodad.checkpoint.contents import Checkpoint
from mocodad.errors import MocodadError
from mocodad.measures.context import WindowMeasures
from mocodad.network.boxes import BoxedWindows
from mocodad.network.normalisation import Normaliser
from mocodad.options import Precision, SamplerChoice
from mocodad.poses.simulator import simulate
from mocodad.poses.skeleton import JOINT_COUNT, Floats, Indices
from mocodad.poses.windows import WINDOW_LENGTH, Batch, Windows, find_windows
from mocodad.sampling.fidelity import MIN_CORRELATION, compute_rank_correlation
from mocodad.sampling.folding import fold_module
from mocodad.sampling.graphs import CudaGraphRunner
from mocodad.scoring.devices import (
    GpuError,
    convert_gpu_memory_errors,
    has_fast_bfloat16,
    has_triton_support,
    map_in_threads,
)
from mocodad.scoring.model import SamplerName, ScoringModel, build_model

logger = logging.getLogger("mocodad")

# (tile size, batch size), in windows. A tile is one forward pass: a power of two that fits a CPU's
# cache or saturates a GPU. A batch takes tens of milliseconds.
_TILE_AND_BATCH_SIZES = {
    ("cpu", "diffusion"): (4, 8),
    ("cpu", "distilled"): (512, 1024),
    ("cuda", "diffusion"): (512, 1024),
    ("cuda", "distilled"): (2048, 4096),
}


class ModelRunner:
    """Runs the folded network. On a GPU, it is captured as CUDA graphs.

    With `uses_triton`, windows are normalised on the GPU. Precision float16 requires it, and
    selects the fused diffusion sampler.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        sampler: SamplerName,
        precision: Precision,
        *,
        uses_triton: bool = False,
    ) -> None:
        self.sampler, self.precision = sampler, precision
        self.tile_size, self.batch_size = _TILE_AND_BATCH_SIZES[device.type, sampler]
        # Each input size costs a CUDA graph, or 20 ms and 5 MB of CPU kernels, so batches are
        # padded to a power of two, three quarters of one, or on a CPU a multiple of 64.
        powers = [2**exponent for exponent in range(self.tile_size.bit_length())]
        steps = range(64, self.tile_size if device.type == "cpu" else 0, 64)
        self._padded_sizes = sorted({*powers, *(power - power // 4 for power in powers), *steps})
        self._checkpoint, self.device = checkpoint, device
        network = fold_module(checkpoint.network)
        network.denoiser.to(getattr(torch, precision))
        self.model = build_model(checkpoint, network, sampler, device)
        self._device_lock = threading.Lock() if device.type == "cuda" else nullcontext()
        self._fused_normaliser = self._load_triton_kernels() if uses_triton else None
        self._forward: Callable[..., Tensor] = self._compute_errors
        input_shapes = [(WINDOW_LENGTH, JOINT_COUNT, 2)] * 2
        if self._fused_normaliser:
            self._forward, input_shapes = (
                self._compute_errors_and_measures,
                [(WINDOW_LENGTH, JOINT_COUNT, 3)],
            )
        if device.type == "cuda" and isinstance(self.model, ScoringModel):
            self._forward = CudaGraphRunner(self._forward, input_shapes, device, self._padded_sizes)

    def _load_triton_kernels(self) -> nn.Module | None:
        """Install the fused sampler for float16. Return the fused normaliser, if it applies."""
        # Only torch's CUDA builds for Linux install Triton.
        from mocodad.measures.fused_inputs import FusedNormaliser
        from mocodad.sampling.fused import FusedDiffusionSampler

        checkpoint, normaliser = self._checkpoint, self._checkpoint.normaliser
        if self.precision == "float16":
            denoiser = checkpoint.require_standard_network("run in float16").denoiser
            clamp = checkpoint.recipe.clamp or None
            self.model.sampler = FusedDiffusionSampler(denoiser, checkpoint.noise, clamp).to(
                self.device
            )
        is_supported = type(normaliser) is Normaliser and normaliser.kind == "window"
        return FusedNormaliser(normaliser).to(self.device) if is_supported else None

    def score_tiles(self, windows: Windows | Batch) -> Iterator[Floats]:
        """Yield each tile's scores in order. Tiles are prepared in parallel; GPU use is serial."""

        def score_slice(start: int) -> Floats:
            return self._score_tile(windows[start : start + self.tile_size])

        starts = range(0, len(windows), self.tile_size)
        return map_in_threads(score_slice, starts)

    @torch.inference_mode()
    def _score_tile(self, batch: Batch) -> Floats:
        """Return the scores of `batch`, which has at most `tile_size` windows."""
        window_count = len(batch)
        padded_size = self._padded_sizes[bisect_left(self._padded_sizes, window_count)]
        if padded_size > window_count:
            batch = batch[np.arange(padded_size) % window_count]
        checkpoint = self._checkpoint
        windows: BoxedWindows | WindowMeasures
        if self._fused_normaliser:
            errors, *measures = self._run_forward(torch.from_numpy(batch.keypoints)).T
            windows = WindowMeasures(*measures)
        else:
            windows = checkpoint.normaliser.fit_boxes(batch)
            errors = self._run_forward(*checkpoint.normaliser.standardise_windows(windows))
        scores: Floats = errors * checkpoint.compute_score_factors(batch, windows).total
        return scores[:window_count]

    def _run_forward(self, *inputs: Tensor) -> Floats:
        with self._device_lock:
            outputs: Floats = self._forward(*inputs).cpu().numpy()
        return outputs

    def _compute_errors(self, windows: Tensor, weights: Tensor) -> Tensor:
        errors: Tensor = self.model(windows.to(self.device), weights.to(self.device))
        return errors

    def _compute_errors_and_measures(self, keypoints: Tensor) -> Tensor:
        assert self._fused_normaliser
        inputs, measures = self._fused_normaliser(keypoints)
        return torch.column_stack([self.model(*inputs), measures])

    def warm_up(self) -> None:
        """Run each padded size once, so that later batches have no first-call latency."""
        batch = self._simulate_batch()
        for row_indices in self._make_padded_indices(len(batch)):
            self._score_tile(batch[row_indices])

    @torch.inference_mode()
    def matches_reference_model(self) -> bool:
        """Return whether every padded size matches the unfolded float32 model on simulated data."""
        batch, checkpoint = self._simulate_batch(), self._checkpoint
        reference_model = build_model(
            checkpoint, copy.deepcopy(checkpoint.network), self.sampler, self.device
        )
        expected = reference_model(*checkpoint.normalise_batch(batch, self.device)).cpu().numpy()
        boxed = checkpoint.normaliser.fit_boxes(batch)
        expected *= checkpoint.compute_score_factors(batch, boxed).total
        actual = np.concatenate(list(self.score_tiles(batch)))

        tolerance = 1e-3 if self.precision == "float32" else 0.05
        match_fractions = []
        for row_indices in self._make_padded_indices(len(batch)):
            scores = self._score_tile(batch[row_indices])
            is_close = np.isclose(scores, expected[row_indices], rtol=tolerance, atol=1e-4)
            match_fractions.append(is_close.mean())
        return (
            min(match_fractions) > 0.8
            and compute_rank_correlation(actual.tolist(), expected.tolist()) >= MIN_CORRELATION
        )

    def _make_padded_indices(self, row_count: int) -> list[Indices]:
        """Return, for each padded size, that many indices cycling through `row_count` rows."""
        return [np.arange(size) % row_count for size in self._padded_sizes]

    def _simulate_batch(self) -> Batch:
        """Return about 100 normal and abnormal windows, from the first camera with a scene model.

        If the checkpoint has no scene models, the windows have no camera.
        """
        fps, cameras = self._checkpoint.fps, self._checkpoint.scenes.cameras
        clip = simulate(seed=0, seconds=20, abnormal=0.7, fps=fps).clip
        clip = replace(clip, declared_camera=cameras[0].name if cameras else None)
        windows = find_windows(clip, fps)
        return windows[:: 1 + len(windows) // 100]


def _list_candidates(
    checkpoint: Checkpoint, sampler: SamplerName, precision: Precision, device: torch.device
) -> list[tuple[Precision, bool]]:
    """Return the pairs of precision and `uses_triton` to try, fastest first."""
    supports_triton = has_triton_support(device) and not checkpoint.recipe.variant
    if precision in ("bfloat16", "float16"):
        if sampler == "distilled":
            raise MocodadError(
                f"the distilled sampler does not support precision {precision}: "
                "add --sampler diffusion"
            )
        checkpoint.require_standard_network(f"run in {precision}")
        if precision == "float16" and not supports_triton:
            raise MocodadError(
                f"precision float16 needs Triton and a GPU of compute capability 8.0 or later, and "
                f"the device is {device}: use precision float32"
            )
        if not has_fast_bfloat16(device):
            raise MocodadError(f"device {device} has no bfloat16 arithmetic: use precision float32")
        return [(precision, precision == "float16")]
    candidates: list[tuple[Precision, bool]] = [("float32", False)]
    if sampler == "distilled":
        return [("float32", True), *candidates] if supports_triton else candidates
    # Unclamped draws can diverge, which amplifies rounding errors.
    can_round = precision == "auto" and checkpoint.recipe.clamp and not checkpoint.recipe.variant
    if can_round and device.type == "cuda" and has_fast_bfloat16(device):
        candidates.insert(0, ("bfloat16", False))
    return [("float16", True), *candidates] if can_round and supports_triton else candidates


def _build_verified_runner(
    checkpoint: Checkpoint,
    device: torch.device,
    sampler: SamplerName,
    precision: Precision,
    uses_triton: bool,
) -> ModelRunner | str:
    """Return the runner, or the reason why it cannot be used."""
    try:
        with convert_gpu_memory_errors():
            runner = ModelRunner(checkpoint, device, sampler, precision, uses_triton=uses_triton)
    except Exception as error:  # Triton's compilers and linker raise many types.
        if isinstance(error, MocodadError) or not uses_triton:
            raise
        return f"Triton's kernels do not compile for {device} ({error!r:.200})"
    if (device.type, precision) == ("cpu", "float32") or runner.matches_reference_model():
        return runner
    return f"scores on {device} in {precision} differ from the float32 reference model's"


@convert_gpu_memory_errors()
def select_runner(
    checkpoint: Checkpoint, sampler: SamplerChoice, precision: Precision, device: torch.device
) -> ModelRunner:
    """Return the fastest runner that `sampler` and `precision` allow.

    Every configuration except float32 on a CPU is first verified against the reference model.
    """
    default_sampler: SamplerName = "distilled" if checkpoint.has_fast_sampler else "diffusion"
    sampler_name = default_sampler if sampler == "auto" else sampler
    reason = ""
    for candidate in _list_candidates(checkpoint, sampler_name, precision, device):
        if reason:
            logger.warning("falling back to a slower implementation: %s", reason)
        result = _build_verified_runner(checkpoint, device, sampler_name, *candidate)
        if not isinstance(result, str):
            return result
        reason = result
    error_type = GpuError if device.type == "cuda" else MocodadError
    raise error_type(f"{reason}: use precision float32, or device cpu")
