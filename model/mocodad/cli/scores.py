"""The commands that score files."""

import json
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mocodad.cli.parameters import (
    CheckpointFile,
    CsvOutput,
    DataSplit,
    Device,
    LabelsFile,
    PlotsDirectory,
    Poses,
    PrecisionChoice,
    ReportFile,
    Sampler,
    SceneCameraName,
    add_reader_options,
)
from mocodad.cli.terminal import (
    create_progress_bar,
    find_clips,
    open_score_writer,
    print_status,
    read_with_progress,
    show_phase_progress,
)
from mocodad.formatting import format_names
from mocodad.options import MIN_FPS, ProtocolName, ReaderOptions

if TYPE_CHECKING:
    from mocodad.evaluation.assessment import Assessment
    from mocodad.evaluation.report import Report
    from mocodad.poses.clip import Clip
    from mocodad.poses.windows import Windows
    from mocodad.scoring.detector import Detector


def _explain_missing_windows(clip: Clip, fps: float) -> str:
    """Return the reason that `clip` has no windows at the model's `fps`, and any remedy."""
    from mocodad.poses.timing import MAX_GAP_SECONDS, classify_pauses, is_pause
    from mocodad.poses.windows import compute_window_duration

    if not is_pause(clip.frame_interval):
        return f"no track lasts for {compute_window_duration(fps):.2g} s"
    reason = (
        f"the frames are {clip.frame_interval:.3g} s apart, "
        f"over the maximum of {MAX_GAP_SECONDS:g} s"
    )
    frame_numbers = clip.frame_numbers
    mean_frame_step = abs(frame_numbers[-1] - frame_numbers[0]) / (len(frame_numbers) - 1)
    if classify_pauses(clip.frame_interval, mean_frame_step) == "time_in_milliseconds":
        return f"{reason}. `time` seems to be in milliseconds: give it in seconds"
    return f"{reason}. Extract poses at {MIN_FPS} fps or more"


def select_camera(
    reader_options: ReaderOptions, camera: str | None, detector: Detector
) -> ReaderOptions:
    """Return `reader_options` with `camera` set, and warn if `camera` has no scene model."""
    from mocodad.poses.windows import hash_camera

    names = [scene.name for scene in detector.checkpoint.scenes.cameras]
    if camera and hash_camera(camera) not in map(hash_camera, names):
        print_status(
            f"warning: --camera {camera}: the checkpoint has no scene model of that name"
            + (f", only {format_names(names)}" if names else "")
        )
    return replace(reader_options, camera=camera)


def warn_about_unscored_clips(windows_by_clip: list[Windows], fps: float) -> None:
    names_by_reason = defaultdict(list)
    for windows in windows_by_clip:
        if not windows:
            names_by_reason[_explain_missing_windows(windows.clip, fps)].append(windows.clip.name)
    for reason, names in names_by_reason.items():
        print_status(f"warning: nothing to score in {format_names(names)}: {reason}")


def _warn_about_camera_motion(clips: list[Clip]) -> None:
    from mocodad.incidents.camera_motion import estimate_camera_motion_seconds

    motion_seconds = {clip.name: estimate_camera_motion_seconds(clip) for clip in clips}
    descriptions = [
        f"{name} ({seconds:g} s)" for name, seconds in motion_seconds.items() if seconds
    ]
    if descriptions:
        print_status(
            f"warning: the camera seems to move in {format_names(descriptions)}. While it moves, "
            "scores are inflated, and only a fall raises an incident"
        )


def _score_clips(detector: Detector, clips: list[Clip]) -> list[tuple[Windows, list[float]]]:
    """Return each clip's windows and their scores. Print warnings and progress."""
    from mocodad.poses.windows import find_windows

    windows_by_clip = [find_windows(clip, detector.fps) for clip in clips]
    warn_about_unscored_clips(windows_by_clip, detector.fps)
    _warn_about_camera_motion([windows.clip for windows in windows_by_clip if windows])
    checkpoint = detector.checkpoint
    if detector.is_slow and not (checkpoint.has_fast_sampler or checkpoint.recipe.variant):
        print_status(
            "This checkpoint has only the slow sampler. `mocodad distil` adds a much faster one"
        )
    with create_progress_bar() as bar:
        task = bar.add_task("Scoring windows", total=sum(map(len, windows_by_clip)))
        advance = partial(bar.advance, task)
        return [(windows, detector.score_windows(windows, advance)) for windows in windows_by_clip]


@add_reader_options
def score(
    poses: Poses,
    checkpoint: CheckpointFile = None,
    output: CsvOutput = None,
    sampler: Sampler = "auto",
    precision: PrecisionChoice = "auto",
    device: Device = "auto",
    split: DataSplit = "test",
    camera: SceneCameraName = None,
    *,
    reader_options: ReaderOptions,
) -> None:
    """Write each frame's final score as CSV."""
    from mocodad.measures.frame_score import compute_frame_scores
    from mocodad.memory import pause_garbage_collection
    from mocodad.scoring.detector import Detector

    detector = Detector.load(checkpoint, device=device, sampler=sampler, precision=precision)
    reader_options = select_camera(reader_options, camera, detector)
    sources = find_clips(poses, split, reader_options)
    clips = list(read_with_progress(sources, reader_options, detector.fps))
    scored_clips = _score_clips(detector, clips)
    with open_score_writer(output) as write_row, pause_garbage_collection():
        for windows, scores in scored_clips:
            for frame in compute_frame_scores(windows, scores):
                write_row(windows.clip.name, frame)


@add_reader_options
def evaluate(
    data: Poses,
    checkpoint: CheckpointFile = None,
    labels: LabelsFile = None,
    should_print_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    report: ReportFile = None,
    plots: PlotsDirectory = None,
    protocol: Annotated[
        ProtocolName | None, typer.Option(help="Also report AUC as the paper measures it.")
    ] = None,
    sampler: Sampler = "auto",
    precision: PrecisionChoice = "auto",
    device: Device = "auto",
    split: DataSplit = "test",
    camera: SceneCameraName = None,
    *,
    reader_options: ReaderOptions,
) -> None:
    """Measure how well scores and incidents match labels, or how many incidents footage raises."""
    from mocodad.evaluation.assessment import Assessment
    from mocodad.evaluation.intervals import LabelIntervals
    from mocodad.evaluation.labels import read_labelled_events, read_masks, require_both_classes
    from mocodad.evaluation.protocol import PROTOCOLS, compute_auc, score_by_protocol
    from mocodad.scoring.detector import Detector

    detector = Detector.load(checkpoint, device=device, sampler=sampler, precision=precision)
    reader_options = select_camera(reader_options, camera, detector)
    sources = find_clips(data, split, reader_options)
    if protocol:
        image_size = reader_options.size or PROTOCOLS[protocol].size
        reader_options = replace(reader_options, size=image_size)
    clip_names = [source.name for source in sources]
    intervals = LabelIntervals.from_file(labels, clip_names, print_status) if labels else None
    clips = list(read_with_progress(sources, reader_options, detector.fps))
    has_labels = bool(labels) or any(source.label_directory for source in sources)
    if not (has_labels or protocol or report or plots):
        _print_incident_rates(detector, clips, should_print_json)
        return

    if intervals:
        masks = [intervals.build_mask(clip) for clip in clips]
    else:
        masks = read_masks(sources, clips, print_status)
    require_both_classes(masks)
    if intervals:
        events = [intervals.list_events(clip) for clip in clips]
    else:
        events = read_labelled_events(sources, clips, masks)

    protocol_auc = None
    if protocol:
        with show_phase_progress() as on_step:
            labelled_scores = score_by_protocol(
                PROTOCOLS[protocol], detector, sources, clips, reader_options, on_step
            )
        protocol_auc = compute_auc(labelled_scores)
    assessment = Assessment(detector, _score_clips(detector, clips), masks, events)
    if assessment.training_overlap_warning:
        print_status(f"warning: {assessment.training_overlap_warning}")
    if should_print_json:
        document = assessment.to_dict()
        if protocol:
            document["protocol"] = {"name": protocol, "auc": protocol_auc}
        typer.echo(json.dumps(document, indent=2))
    else:
        _print_metrics(assessment)
        if protocol:
            typer.echo(f"AUC under the {protocol} protocol: {protocol_auc:.4f}")
    if report or plots:
        from mocodad.evaluation.report import Report

        model_name = checkpoint.name if checkpoint else "The starter"
        labels_name = labels.name if labels else f"The masks of its {split} split"
        _save_report(
            Report(assessment, model_name, data.resolve().name, labels_name), report, plots
        )


def _print_metrics(assessment: Assessment) -> None:
    typer.echo(assessment.data_summary)
    for row in assessment.format_table():
        typer.echo("{:<18}{:>6}{:>17}{:>20}{:>19}".format(*row))
    if assessment.operating_point:
        typer.echo(assessment.operating_point)
    typer.echo(assessment.detection_metrics)
    if assessment.detection_metrics.split_by_kind():
        for kind_row in assessment.detection_metrics.format_table():
            typer.echo("{:<18}{:>9}{:>8}{:>7}{:>14}{:>7}{:>15}".format(*kind_row))


def _print_incident_rates(detector: Detector, clips: list[Clip], should_print_json: bool) -> None:
    from mocodad.evaluation.incidents import compute_incident_rates

    print_status(
        "These clips have no labels, so only the rate of incidents is measured. See --labels"
    )
    rates = compute_incident_rates(detector, _score_clips(detector, clips))
    if not should_print_json:
        for camera, rate in rates.items():
            typer.echo(f"{camera}: {rate}")
        return
    total_seconds = sum(rate.seconds for rate in rates.values())
    incident_count = sum(len(rate.incident_times) for rate in rates.values())
    incidents = {
        "hours": total_seconds / 3600,
        "raised": incident_count,
        "per_hour": 3600 * incident_count / total_seconds,
        "cameras": {camera: rate.to_dict() for camera, rate in rates.items()},
    }
    typer.echo(json.dumps({"model": detector.id, "incidents": incidents}, indent=2))


def _save_report(report: Report, page_path: Path | None, plots_directory: Path | None) -> None:
    if page_path:
        report.save_page(page_path)
        print_status(f"Wrote {page_path}")
    if plots_directory:
        report.save_plots(plots_directory)
        print_status(f"Wrote {plots_directory}")
