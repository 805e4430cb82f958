"""The commands that write a checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mocodad.cli.parameters import (
    DataSplit,
    Device,
    Fps,
    Height,
    LabelsFile,
    MaxPoses,
    Output,
    Poses,
    SceneCameraName,
    Seed,
    Width,
    add_reader_options,
)
from mocodad.cli.terminal import find_clips, print_status, read_with_progress, show_phase_progress
from mocodad.errors import MocodadError
from mocodad.files import is_special_file
from mocodad.options import (
    DEFAULT_FPS,
    DISTILLATION_STEPS,
    FULL_RUN_STEPS,
    MAX_POSES,
    ReaderOptions,
)

if TYPE_CHECKING:
    from mocodad.checkpoint.contents import Checkpoint


@add_reader_options
def train(
    data: Poses,
    output: Output,
    recipe: Annotated[
        str | None,
        typer.Option(
            help="default, paper, a variant's name or a TOML file.", show_default="default"
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            help=f"Optimiser steps. Under {FULL_RUN_STEPS}, it is a quick trial run.",
            show_default="the recipe's",
        ),
    ] = None,
    init: Annotated[
        str | None, typer.Option(metavar="FILE", help="A checkpoint to fine-tune, or `starter`.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume a run that was interrupted.")
    ] = False,
    labels: LabelsFile = None,
    max_poses: MaxPoses = MAX_POSES,
    distil_steps: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="Steps for the first attempt at distillation; 0 skips it.",
            show_default=f"{DISTILLATION_STEPS}, or fewer in a trial run",
        ),
    ] = None,
    seed: Seed = 0,
    device: Device = "auto",
    camera: SceneCameraName = None,
    *,
    reader_options: ReaderOptions,
) -> None:
    """Learn normal motion from footage, and write a checkpoint that is ready to serve."""
    from mocodad.checkpoint.contents import STARTER_PATH, Checkpoint
    from mocodad.checkpoint.recipe import RECIPES, load_recipe
    from mocodad.evaluation.intervals import LabelIntervals
    from mocodad.evaluation.labels import create_mask_reader
    from mocodad.scoring.devices import select_device
    from mocodad.training import pipeline
    from mocodad.training.dataset import build_dataset
    from mocodad.training.distributed import ProcessGroup
    from mocodad.training.run import TrainingRun

    group = ProcessGroup.from_environment()
    torch_device = select_device(device)
    initial_checkpoint = None
    training_recipe = RECIPES["default"]
    default_fps: float = DEFAULT_FPS
    if init:
        initial_checkpoint = Checkpoint.load(STARTER_PATH if init == "starter" else Path(init))
        training_recipe = initial_checkpoint.recipe.with_fine_tuning_defaults()
        default_fps = initial_checkpoint.fps
    if recipe:
        training_recipe = load_recipe(recipe, training_recipe)
    training_recipe = training_recipe.model_copy(update={"steps": steps or training_recipe.steps})

    reader_options = replace(reader_options, camera=camera)
    sources = find_clips(data, "train", reader_options)
    on_status = print_status if group.is_main else lambda line: None
    get_abnormal_mask = create_mask_reader(sources)
    if labels:
        clip_names = [source.name for source in sources]
        get_abnormal_mask = LabelIntervals.from_file(labels, clip_names, on_status).build_mask

    clips = read_with_progress(sources, reader_options, default_fps, is_visible=group.is_main)
    dataset = build_dataset(
        clips, get_abnormal_mask=get_abnormal_mask, max_poses=max_poses, seed=seed
    )
    for line in dataset.format_summary():
        on_status(line)
    on_status(f"Training on {torch_device}")

    with show_phase_progress(is_visible=group.is_main) as on_step:
        is_resumable = group.is_main and not is_special_file(output)
        resume_directory = output.with_name(f"{output.name}.resume") if is_resumable else None
        run = TrainingRun(
            resume_directory, should_resume=resume, on_step=on_step, on_message=on_status
        )
        checkpoint = pipeline.train_checkpoint(
            dataset.clips,
            training_recipe,
            fps=dataset.fps,
            init=initial_checkpoint,
            distil_steps=distil_steps,
            seed=seed,
            device=torch_device,
            run=run,
            group=group,
        )
    if group.is_main:
        checkpoint.save(output)
        run.delete_state()
        if not (training_recipe.clamp or training_recipe.variant):
            print_status(
                "Not distilled, since the recipe has no clamp. `mocodad distil` adds it and distils"
            )
        _report_fidelity(checkpoint)
        _report_calibration(checkpoint)
        if training_recipe.steps < FULL_RUN_STEPS:
            print_status(
                f"warning: with {training_recipe.steps} steps, under {FULL_RUN_STEPS:,}, this was "
                "a trial run: train again with more --steps before you serve it"
            )
        print_status(f"Wrote {output}")


@add_reader_options
def distil(
    data: Poses,
    checkpoint_path: Annotated[Path, typer.Option("--checkpoint", help="The model to distil.")],
    output: Output,
    steps: Annotated[
        int, typer.Option(min=1, help="Optimiser steps. More give higher fidelity.")
    ] = DISTILLATION_STEPS,
    seed: Seed = 0,
    device: Device = "auto",
    split: DataSplit = "train",
    camera: SceneCameraName = None,
    *,
    reader_options: ReaderOptions,
) -> None:
    """Add the fast sampler to a checkpoint. Use footage like what the checkpoint will score."""
    from mocodad.checkpoint.contents import Checkpoint
    from mocodad.scoring.devices import select_device
    from mocodad.training import distillation
    from mocodad.training.calibration import recalibrate_checkpoint
    from mocodad.training.dataset import build_dataset
    from mocodad.training.run import TrainingRun

    checkpoint = Checkpoint.load(checkpoint_path)
    torch_device = select_device(device)
    checkpoint.require_standard_network("distilled")
    sources = find_clips(data, split, reader_options)
    if not checkpoint.recipe.clamp:
        print_status(
            "Turning on the clamp, which distillation needs: both samplers' scores will change, "
            "so they are calibrated again"
        )
    reader_options = replace(reader_options, camera=camera)
    all_clips = read_with_progress(sources, reader_options, checkpoint.fps)
    clips = build_dataset(all_clips, seed=seed).clips
    with show_phase_progress() as on_step:
        run = TrainingRun(on_step=on_step)
        distilled = distillation.distil_checkpoint(
            checkpoint, clips, steps=steps, seed=seed, device=torch_device, run=run
        )
        should_calibrate = distilled.calibration is None
        if should_calibrate:
            calibration = recalibrate_checkpoint(distilled, clips, torch_device, run)
            distilled = replace(distilled, calibration=calibration)
    _report_fidelity(distilled)
    if should_calibrate:
        _report_calibration(distilled)
    has_lost_fast_sampler = checkpoint.has_fast_sampler and not distilled.has_fast_sampler
    if has_lost_fast_sampler and output.resolve() == checkpoint_path.resolve():
        raise MocodadError(
            f"kept {checkpoint_path} unchanged: its distilled sampler has sufficient fidelity, "
            "and the new one does not"
        )
    distilled.save(output)
    print_status(f"Wrote {output}")


def _report_fidelity(checkpoint: Checkpoint) -> None:
    from mocodad.sampling.fidelity import MIN_CORRELATION, MIN_FIDELITY_WINDOWS

    if (fidelity := checkpoint.fidelity) is None:
        return
    print_status(
        f"Distilled, with a rank correlation of {fidelity.correlation:.4f} "
        f"on {fidelity.windows:,} held-out windows"
    )
    if not fidelity.is_sufficient:
        remedy = f"more --steps, to reach {MIN_CORRELATION}"
        if fidelity.windows < MIN_FIDELITY_WINDOWS:
            remedy = f"more footage, to hold out {MIN_FIDELITY_WINDOWS} windows"
        print_status(
            f"warning: only the slow sampler is usable. Run `mocodad distil` with {remedy}"
        )


def _report_calibration(checkpoint: Checkpoint) -> None:
    if (calibration := checkpoint.calibration) is None:
        print_status("warning: too few frames were held out to calibrate the scores")
        return
    print_status(f"Calibrated on {calibration.frames:,} held-out frames:")
    print_status(f"  {'false alarms':>12}{'live above':>13}{'final above':>13}")
    for row in calibration.thresholds:
        print_status(f"  {row.false_alarm_rate:>12.1%}{row.live:>13.4f}{row.final:>13.4f}")
    if calibration.incident_threshold:
        print_status(f"The threshold for unusual motion is {calibration.incident_threshold:.4f}")


def import_checkpoint(
    weights: Annotated[
        Path, typer.Argument(is_eager=True, metavar="CKPT", help="The authors' .ckpt file.")
    ],
    scaler: Annotated[
        Path, typer.Option(is_eager=True, help="The local_robust.pickle that goes with it.")
    ],
    output: Output,
    fps: Fps = None,
    width: Width = None,
    height: Height = None,
) -> None:
    """Convert a checkpoint made by the paper's own code. No pickled code is run."""
    from mocodad.checkpoint import lightning
    from mocodad.poses.skeleton import make_image_size

    image_size = make_image_size(width, height)
    checkpoint = lightning.import_checkpoint(
        weights, scaler, fps=fps or DEFAULT_FPS, image_size=image_size
    )
    checkpoint.save(output)
    print_status(f"Wrote {output}")
