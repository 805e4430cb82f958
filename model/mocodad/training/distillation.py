"""Fits a distilled sampler to a checkpoint's diffusion sampler, and measures its fidelity."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from mocodad.checkpoint.contents import Checkpoint, DistillationResult
from mocodad.checkpoint.recipe import Recipe
from mocodad.measures.motion import MotionExtractor
from mocodad.memory import configure_allocator
from mocodad.options import DISTILLATION_STEPS
from mocodad.poses.clip import Clip
from mocodad.poses.skeleton import JOINT_COUNT
from mocodad.poses.windows import FUTURE_LENGTH, PAST_LENGTH, Batch
from mocodad.sampling.diffusion import DiffusionSampler
from mocodad.sampling.distilled import FUTURE_VALUE_COUNT, DistilledSampler
from mocodad.sampling.fidelity import (
    MIN_CORRELATION,
    MIN_FIDELITY_WINDOWS,
    Fidelity,
    compute_rank_correlation,
)
from mocodad.sampling.folding import fold_module
from mocodad.scoring.detector import Detector
from mocodad.scoring.devices import convert_gpu_memory_errors, has_fast_bfloat16
from mocodad.scoring.runner import select_runner
from mocodad.training.run import Stateful, TrainingRun
from mocodad.training.windows import WindowPool, count_windows

_MIN_WINDOWS = 32
_MAX_WINDOWS = 60_000
_MAX_HELD_OUT_WINDOWS = 1000
_PASTS_PER_STEP = 32
_AMPLIFIED_FRACTION = 0.4
_MAX_RETRIES = 3
# The weights of the errors in the loss. Only `explain` uses the positions themselves.
_POSTURE_WEIGHT = 5
_VELOCITY_WEIGHT = 25
_POSITION_WEIGHT = 0.3


@convert_gpu_memory_errors()
def distil_checkpoint(
    checkpoint: Checkpoint,
    clips: Sequence[Clip],
    *,
    steps: int = DISTILLATION_STEPS,
    seed: int = 0,
    device: torch.device | str = "cpu",
    run: TrainingRun | None = None,
    should_retry: bool = False,
) -> Checkpoint:
    """Return `checkpoint` with a distilled sampler fitted on `clips`, and the clamp enabled.

    Without the clamp, some draws diverge at random, which a small network cannot approximate.
    Enabling it changes the scores, so any calibration is then dropped. With `should_retry`, a
    sampler whose fidelity is too low is refitted with more steps, up to `_MAX_RETRIES` times.
    """
    teacher, run = checkpoint, run or TrainingRun()
    if not checkpoint.recipe.clamp:
        clamped_recipe = checkpoint.recipe.model_copy(update={"clamp": Recipe().clamp})
        teacher = replace(checkpoint, recipe=clamped_recipe, calibration=None)
    count_windows(clips, teacher.fps, min_total=_MIN_WINDOWS)
    train_batch, held_out_batch = _split_windows(
        WindowPool(clips, teacher.fps).sample_windows(_MAX_WINDOWS), seed
    )
    # Scoring a window with the teacher costs as much as generating one step's examples.
    held_out_batch = held_out_batch[: max(steps, MIN_FIDELITY_WINDOWS)]
    held_out_count = len(held_out_batch)
    pasts = teacher.normalise_batch(train_batch).windows[:, :PAST_LENGTH].to(device)

    configure_allocator()
    teacher_detector = Detector(
        teacher, device=str(device), sampler="diffusion", precision="float32"
    )
    advance_progress = run.start_phase("scoring by diffusion", held_out_count)
    teacher_scores = teacher_detector.score_windows(held_out_batch, advance_progress)
    for attempt in range(1 + _MAX_RETRIES):
        phase_suffix = f" again ({attempt})" if attempt else ""
        examples = _generate_examples(teacher, pasts, steps, seed, run, phase_suffix)
        metric = _create_loss_metric(teacher)
        student = _fit_student(*examples, metric, steps, seed, run, phase_suffix)

        placeholder_fidelity = Fidelity(correlation=0, windows=0)
        candidate = replace(teacher, distilled=DistillationResult(student, placeholder_fidelity))
        student_detector = Detector(
            candidate, device=str(device), sampler="distilled", precision="float32"
        )
        student_scores = student_detector.score_windows(held_out_batch)
        correlation = compute_rank_correlation(teacher_scores, student_scores)
        fidelity = Fidelity(correlation=correlation, windows=held_out_count)
        # With under `MIN_FIDELITY_WINDOWS` held-out windows, no retry can be sufficient.
        if fidelity.is_sufficient or not should_retry or held_out_count < MIN_FIDELITY_WINDOWS:
            break
        if attempt < _MAX_RETRIES:
            steps = max(2 * steps, DISTILLATION_STEPS)
            run.log_message(
                f"Fidelity {correlation:.4f} is below {MIN_CORRELATION}: "
                f"retrying distillation with {steps:,} steps"
            )
    return replace(teacher, distilled=DistillationResult(student, fidelity))


def _split_windows(batch: Batch, seed: int) -> tuple[Batch, Batch]:
    """Split `batch` into training and held-out windows, in blocks: adjacent windows correlate."""
    window_count = len(batch)
    block_count = min(100, window_count // 16)
    block_indices = np.arange(window_count) * block_count // window_count
    block_stride = np.clip(window_count // 200, 2, 10)
    is_held_out = block_indices % block_stride == 1
    held_out_indices = np.random.default_rng(seed).permutation(np.flatnonzero(is_held_out))
    return batch[~is_held_out], batch[held_out_indices[:_MAX_HELD_OUT_WINDOWS]]


def _sample_pasts(pasts: Tensor, count: int) -> Tensor:
    """Sample `count` of `pasts`, and amplify some of them to cover abnormal motion too."""
    past, offset_past = pasts[torch.randint(len(pasts), (2, count))]
    posture_gain, velocity_gain, selector = torch.rand(3, count, 1, 1, 1, device=past.device)
    posture = past.mean(dim=1, keepdim=True)
    amplified = (1 + posture_gain) * posture + (1 + 2 * velocity_gain) * (past - posture)
    amplified += 0.5 * torch.randn_like(selector) * offset_past.mean(dim=1, keepdim=True)
    return torch.where(selector < _AMPLIFIED_FRACTION, amplified, past)


def _create_teacher_sampler(teacher: Checkpoint, device: torch.device) -> DiffusionSampler:
    if device.type == "cuda":  # This is the fused kernel, if it passes its check.
        runner = select_runner(teacher, "diffusion", "auto", device)
        return cast(DiffusionSampler, runner.model.sampler)
    denoiser = fold_module(teacher.require_standard_network("distilled").denoiser)
    denoiser.to(torch.bfloat16 if has_fast_bfloat16(device) else torch.float32)
    return DiffusionSampler(denoiser, teacher.noise, teacher.recipe.clamp)


@torch.no_grad()
def _generate_examples(
    teacher: Checkpoint,
    pasts: Tensor,
    example_count: int,
    seed: int,
    run: TrainingRun,
    phase_suffix: str,
) -> tuple[Tensor, Tensor]:
    """Return sampled pasts and the teacher's futures for them, both (draws, examples, 102).

    `example_count` is rounded up to whole tiles. Each draw gets different pasts. At equal cost,
    that covers 50 times as many pasts as generating every draw for each past would.
    """
    device, draw_count = pasts.device, len(teacher.noise)
    encoder = fold_module(teacher.require_standard_network("distilled").encoder).to(device)
    sampler = _create_teacher_sampler(teacher, device)
    tile_size = 12 if device.type == "cpu" else 256
    tile_count = math.ceil(example_count / tile_size)
    inputs = pasts.new_zeros(tile_count, tile_size * draw_count, FUTURE_VALUE_COUNT)
    futures = torch.zeros_like(inputs)
    buffers = _wrap_tensors(inputs, futures)
    for step in run.iter_steps(f"imagining{phase_suffix}", tile_count, seed, buffers):
        tile_pasts = _sample_pasts(pasts, tile_size * draw_count)
        inputs[step] = tile_pasts.flatten(1)
        futures[step] = sampler.sample_rows(encoder(tile_pasts), 1).flatten(1)
    shape = tile_count * tile_size, draw_count, -1
    return inputs.view(shape).transpose(0, 1), futures.view(shape).transpose(0, 1)


def _wrap_tensors(*tensors: Tensor) -> nn.Module:
    """Wrap `tensors` in a module, so that a `TrainingRun` can save and restore them in place."""
    return nn.ParameterList(nn.Parameter(tensor.data, requires_grad=False) for tensor in tensors)


def _create_loss_metric(teacher: Checkpoint) -> Tensor:
    """Return a matrix (102, outputs) that weights a future's errors by their effect on scores."""
    identity = torch.eye(FUTURE_VALUE_COUNT)
    if teacher.prototypes is None:
        return identity
    extractor = MotionExtractor(torch.from_numpy(teacher.normaliser.spread))
    basis = identity.view(1, FUTURE_LENGTH, JOINT_COUNT, 2, FUTURE_VALUE_COUNT)
    [(posture, velocity)] = extractor.project_futures(basis)
    blocks = [
        _POSTURE_WEIGHT * posture.flatten(0, 1),
        _VELOCITY_WEIGHT * velocity.flatten(0, 1),
        _POSITION_WEIGHT * identity,
    ]
    return torch.cat(blocks).T


def _create_optimisers(
    student: DistilledSampler, head_parameters: list[Tensor], corrections: Tensor
) -> list[torch.optim.Optimizer]:
    """Return Adam, plus Muon for the hidden weights if the device has fast bfloat16.

    Muon fits those weights more closely than Adam does, but computes in bfloat16.
    """
    trunk_parameters = list(student.trunk.parameters())
    muon_parameters = trunk_parameters[2::2] if has_fast_bfloat16(corrections.device) else []
    muon_ids = {id(parameter) for parameter in muon_parameters}
    adam_parameters = [parameter for parameter in trunk_parameters if id(parameter) not in muon_ids]
    parameter_groups = [
        {"params": adam_parameters + head_parameters, "lr": 4e-3},
        {"params": [corrections], "lr": 1e-3},
    ]
    adam = torch.optim.Adam(parameter_groups, betas=(0.9, 0.99), fused=True)
    if not muon_parameters:
        return [adam]
    return [adam, torch.optim.Muon(muon_parameters, lr=0.015, weight_decay=0.01)]


def _fit_student(
    pasts: Tensor,
    futures: Tensor,
    metric: Tensor,
    steps: int,
    seed: int,
    run: TrainingRun,
    phase_suffix: str,
) -> DistilledSampler:
    """Fit a sampler that maps `pasts` to `futures`, both (draws, examples, 102)."""
    draw_count, example_count, _ = pasts.shape
    device = pasts.device
    input_mean, input_std = pasts.mean(dim=(0, 1)), pasts.std(dim=(0, 1)) + 1e-6
    inputs, metric = (pasts - input_mean) / input_std, metric.to(device)

    # Each draw's output layer is a weight that all draws share, plus a per-draw correction.
    torch.manual_seed(seed)
    student = DistilledSampler(draw_count).to(device)
    feature_count = student.heads.in_features
    shared_weight = nn.Linear(feature_count, FUTURE_VALUE_COUNT, bias=False, device=device).weight
    corrections = nn.Parameter(futures.new_zeros(draw_count, *shared_weight.shape))
    biases = nn.Parameter(futures.mean(dim=1, keepdim=True))

    optimisers = _create_optimisers(student, [shared_weight, biases], corrections)
    schedulers = [
        LambdaLR(optimiser, lambda step: min((step + 1) / 50, 1 - step / steps))
        for optimiser in optimisers
    ]
    head_state = _wrap_tensors(shared_weight, corrections, biases)
    components: list[Stateful] = [student.trunk, head_state, *optimisers, *schedulers]
    for _ in run.iter_steps(f"distilling{phase_suffix}", steps, seed, *components):
        indices = torch.randint(example_count, (_PASTS_PER_STEP,), device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device)):
            features = student.compute_features(inputs[:, indices])
            outputs = features @ (shared_weight + corrections).mT
        errors = ((outputs + biases - futures[:, indices]) @ metric).norm(dim=2)
        # The logarithm favours accuracy on normal pasts, whose scores lie closest together.
        loss = (errors + 0.1).log().mean()
        loss.backward()
        for optimiser, scheduler in zip(optimisers, schedulers, strict=True):
            optimiser.step()
            optimiser.zero_grad()
            scheduler.step()

    # Fold the input standardisation into the first layer, and the corrections into the heads.
    student.requires_grad_(False)
    input_layer = cast(nn.Linear, student.trunk[0])
    input_layer.weight.div_(input_std)
    input_layer.bias.sub_(input_layer.weight @ input_mean)
    student.heads.weight.copy_((shared_weight + corrections).detach().flatten(0, 1))
    student.heads.bias.copy_(biases.detach().flatten())
    return student.cpu()
