"""The training pipeline: fits, distils and calibrates a checkpoint."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from mocodad.checkpoint.contents import Checkpoint, create_network
from mocodad.checkpoint.recipe import Origin, Recipe
from mocodad.errors import MocodadError
from mocodad.formatting import format_count, format_names
from mocodad.measures.scene import EMPTY_SCENE_MODEL, SceneModel
from mocodad.memory import configure_allocator
from mocodad.network.normalisation import Normaliser
from mocodad.options import DISTILLATION_STEPS, FULL_RUN_STEPS
from mocodad.poses.clip import Clip
from mocodad.poses.faults import inject_faults
from mocodad.poses.fingerprints import compute_fingerprints
from mocodad.sampling.diffusion import draw_noise
from mocodad.scoring.devices import convert_gpu_memory_errors
from mocodad.training.calibration import MAX_DIFFUSION_POSES, calibrate_checkpoint
from mocodad.training.distillation import distil_checkpoint
from mocodad.training.distributed import SINGLE_PROCESS, ProcessGroup
from mocodad.training.loop import fit_network
from mocodad.training.prototypes import fit_prototypes
from mocodad.training.quality import fit_quality
from mocodad.training.run import TrainingRun
from mocodad.training.scenes import MIN_SCENE_WINDOWS, fit_scenes
from mocodad.training.windows import WindowPool, split_clips

# The window limit for fitting the normaliser and the prototypes.
_MAX_FIT_WINDOWS = 60_000
_MAX_QUALITY_WINDOWS = 10_000
# With fewer windows than this (a few minutes of one person), much normal motion scores high.
_RECOMMENDED_WINDOWS = 10_000
# The lower bound of `max_diffusion_poses` in a trial run.
_MIN_DIFFUSION_POSES = 300


@convert_gpu_memory_errors()
def train_checkpoint(
    clips: Sequence[Clip],
    recipe: Recipe,
    *,
    fps: float,
    init: Checkpoint | None = None,
    distil_steps: int | None = None,
    seed: int = 0,
    device: torch.device | str = "cpu",
    run: TrainingRun | None = None,
    group: ProcessGroup = SINGLE_PROCESS,
) -> Checkpoint:
    """Train a checkpoint on the windows of normal `clips` at `fps`, or fine-tune `init` on them.

    `recipe.steps` under `FULL_RUN_STEPS` gives a trial run, which shortens calibration in
    proportion, and distillation too unless `distil_steps` is given.

    With several processes, only the main process returns a distilled and calibrated checkpoint.
    """
    run, device = run or TrainingRun(), group.select_device(torch.device(device))
    if init and init.recipe.normalisation != recipe.normalisation:
        raise MocodadError(
            f"the recipe has normalisation = {recipe.normalisation!r}, but the --init checkpoint "
            f"has {init.recipe.normalisation!r}"
        )
    budget_fraction = min(recipe.steps / FULL_RUN_STEPS, 1)
    should_retry_distillation = budget_fraction == 1 or distil_steps is not None
    if distil_steps is None:
        distil_steps = math.ceil(budget_fraction * DISTILLATION_STEPS)
    # These keys are stored in the state files, and compared on resume.
    settings = {
        "footage": _hash_clips(clips),
        "fps": fps,
        **recipe.model_dump(),
        "--init": init and init.checksum,
        "--distil-steps": distil_steps,
        "seed": seed,
        "number of processes": group.size,
    }
    train_clips, held_out_clips, is_split_by_clip = split_clips(clips, fps, seed)
    train_pool, held_out_pool = WindowPool(train_clips, fps), WindowPool(held_out_clips, fps)
    held_out_source = "the end of each clip"
    if is_split_by_clip:
        held_out_source = format_count(len(held_out_clips), "whole clip")
    run.log_message(
        f"Training on {len(train_pool):,} windows, "
        f"and holding out {len(held_out_pool):,} in {held_out_source}"
    )
    if len(train_pool) < _RECOMMENDED_WINDOWS:
        run.log_message(
            f"warning: {len(train_pool):,} training windows is below the recommended "
            f"{_RECOMMENDED_WINDOWS:,}, so much normal motion will score high"
        )
    run.register_settings(settings)
    origin = Origin(
        source="fine-tuned" if init else "trained",
        clips=len(clips),
        windows=len(train_pool),
        seed=seed,
    )
    faulty_clips = []
    if recipe.faults:
        rng = np.random.default_rng(seed)
        faulty_clips = [
            inject_faults(clip, rng) for clip in run.track_progress("adding faults", train_clips)
        ]
        train_pool = WindowPool(train_clips + faulty_clips, fps)

    configure_allocator()
    torch.manual_seed(seed)
    network = create_network(recipe)
    if init:
        normaliser = init.normaliser
        try:
            network.load_state_dict(init.network.state_dict())
        except RuntimeError:
            raise MocodadError(
                "the --init checkpoint's network architecture does not match the recipe's"
            ) from None
    else:
        normaliser = Normaliser.from_batch(
            recipe.normalisation, train_pool.sample_windows(_MAX_FIT_WINDOWS), clips[0].size
        )
    with group.open_connection(device):
        if group.broadcast_value(settings) != settings:
            raise MocodadError(f"rank {group.rank} has different clips or options from rank 0")
        network = fit_network(
            network,
            normaliser,
            train_pool,
            held_out_pool,
            recipe,
            seed=seed,
            device=device,
            run=run,
            group=group,
        )

    fingerprints = compute_fingerprints(clips)
    if init:
        fingerprints = np.union1d(fingerprints, init.fingerprints)
    checkpoint = Checkpoint(
        network, normaliser, draw_noise(seed), recipe, fps, origin, fingerprints=fingerprints
    )
    if not group.is_main:
        return checkpoint
    if recipe.score == "motion":
        checkpoint = fit_motion_score(checkpoint, train_clips, train_pool, seed, run, init)
    if recipe.clamp and distil_steps and not recipe.variant:
        checkpoint = distil_checkpoint(
            checkpoint,
            train_clips + faulty_clips,
            steps=distil_steps,
            seed=seed,
            device=device,
            run=run,
            should_retry=should_retry_distillation,
        )
    max_diffusion_poses = max(round(budget_fraction * MAX_DIFFUSION_POSES), _MIN_DIFFUSION_POSES)
    calibration = calibrate_checkpoint(checkpoint, held_out_clips, device, run, max_diffusion_poses)
    return replace(checkpoint, calibration=calibration)


def fit_motion_score(
    checkpoint: Checkpoint,
    clips: Sequence[Clip],
    pool: WindowPool,
    seed: int,
    run: TrainingRun,
    init: Checkpoint | None = None,
) -> Checkpoint:
    """Return `checkpoint` with prototypes, and the scene and quality models that its recipe sets.

    The scene model is fitted on `clips`, and the others on `pool`, which may also contain
    simulated faults.
    """
    recipe, normaliser = checkpoint.recipe, checkpoint.normaliser
    prior_prototypes, prior_scenes = None, EMPTY_SCENE_MODEL
    # Velocity is per frame, so the models of `init` are valid only at its frame rate.
    if init and init.fps == checkpoint.fps:
        prior_prototypes, prior_scenes = init.prototypes, init.scenes
    prototypes = fit_prototypes(
        normaliser,
        pool.sample_windows(_MAX_FIT_WINDOWS),
        recipe.prototypes,
        seed,
        run,
        prior_prototypes,
    )
    scenes, quality = EMPTY_SCENE_MODEL, None
    if recipe.scenes and recipe.normalisation == "window":
        scenes = fit_scenes(clips, checkpoint.fps, seed, run, prior_scenes)
        _report_scenes(scenes, run)
    if recipe.quality and recipe.normalisation == "window":
        advance_progress = run.start_phase("fitting the quality model", 1)
        quality_batch = pool.sample_windows(_MAX_QUALITY_WINDOWS)
        quality = fit_quality(normaliser, prototypes, scenes, quality_batch)
        advance_progress(1)
    return replace(checkpoint, prototypes=prototypes, scenes=scenes, quality=quality)


def _report_scenes(scenes: SceneModel, run: TrainingRun) -> None:
    if not scenes.cameras:
        run.log_message(f"No scene model: no camera has {MIN_SCENE_WINDOWS:,} windows")
        return
    names = [camera.name for camera in scenes.cameras]
    run.log_message(f"Scene models for {format_count(len(names), 'camera')}: {format_names(names)}")
    unsized_names = [camera.name for camera in scenes.cameras if not camera.is_size_declared]
    if unsized_names:
        run.log_message(
            "Cameras with no image size (--width and --height) must keep their resolution: "
            f"{format_names(unsized_names)}"
        )


def _hash_clips(clips: Sequence[Clip]) -> str:
    digest = hashlib.sha256()
    for clip in clips:
        image_size = np.array(clip.size or 0)
        for array in (clip.keypoints, clip.frame_indices, clip.track_indices, image_size):
            digest.update(array.tobytes())
    return digest.hexdigest()
