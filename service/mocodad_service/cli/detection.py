"""The command that lists the incidents in videos or pose files."""

import signal
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mocodad.cli.parameters import (
    CheckpointFile,
    CsvOutput,
    DataSplit,
    Device,
    SceneCameraName,
    add_reader_options,
)
from mocodad.cli.scores import select_camera, warn_about_unscored_clips
from mocodad.cli.terminal import find_clips, open_csv_writer, print_status, show_phase_progress
from mocodad.errors import MocodadError
from mocodad.formatting import format_count
from mocodad.options import ReaderOptions
from mocodad.spreadsheets import escape_formula
from mocodad_service.cli.video import (
    EstimatorChoice,
    Weights,
    report_skipped_files,
    supervise_estimator,
    warn_if_truncated,
)
from mocodad_service.signals import register_stop_handler
from mocodad_service.video.optional_imports import explain_import_errors

if TYPE_CHECKING:
    from mocodad.incidents.offline import EndedIncident
    from mocodad.poses.clip import Clip, Frame
    from mocodad.scoring.detector import Detector
    from mocodad_service.video.estimators import Estimator

_HEADER = "clip start end kind confidence start_seconds end_seconds track file".split()  # noqa: SIM905


@dataclass(frozen=True)
class _DetectionRun:
    """Writes the rows, and any annotated clips, of one file after another."""

    detector: Detector
    options: ReaderOptions
    clip_directory: Path | None
    write_row: Callable[[Iterable[object]], object]
    show_progress: Callable[[str, int, int], None]

    def process_clip(self, clip: Clip, path: Path, phase: str) -> int:
        from mocodad.incidents.offline import detect_incidents
        from mocodad.poses.windows import find_windows

        warn_about_unscored_clips([find_windows(clip, self.detector.fps)], self.detector.fps)
        frames = self._report_progress(clip, phase, len(clip.frame_numbers))
        found = detect_incidents(self.detector, frames, size=clip.size, camera=clip.camera)
        count, incidents_by_path = self._write_rows(found, clip.name, path)
        if incidents_by_path:
            from mocodad_service.video.annotation import iter_clip_backgrounds, write_clips

            right, bottom = (1 + clip.keypoints[..., :2].max(axis=(0, 1), initial=1)).tolist()
            size = clip.size or (round(right), round(bottom))
            write_clips(incidents_by_path, iter_clip_backgrounds(clip, size), size)
        return count

    def process_video(self, path: Path, name: str, estimator: Estimator, phase: str) -> int:
        from mocodad.incidents.offline import detect_incidents
        from mocodad_service.video.annotation import iter_video_backgrounds, write_clips
        from mocodad_service.video.files import iter_poses, to_pose_frame
        from mocodad_service.video.sources import open_video

        open_source = partial(open_video, str(path.absolute()), fps=self.options.fps)
        with open_source() as video:
            poses = iter_poses(video, estimator)
            first_frame, _ = first_item = next(poses)
            size, last_time = first_frame.size, 0.0

            def iter_frames() -> Iterator[Frame]:
                nonlocal last_time
                for frame, keypoints in chain([first_item], poses):
                    last_time = frame.time
                    yield to_pose_frame(frame, keypoints)

            frames = self._report_progress(iter_frames(), phase, video.frame_count)
            found = detect_incidents(
                self.detector, frames, size=size, camera=self.options.camera, associate=True
            )
            count, incidents_by_path = self._write_rows(found, name, path)
            warn_if_truncated(path, video.duration_seconds - last_time)
        if incidents_by_path:
            with open_source() as video:
                write_clips(incidents_by_path, iter_video_backgrounds(video, size), size)
        return count

    def _report_progress(self, frames: Iterable[Frame], phase: str, total: int) -> Iterator[Frame]:
        for count, frame in enumerate(frames, 1):
            self.show_progress(phase, count, total)
            yield frame

    def _write_rows(
        self, incidents: Iterable[EndedIncident], name: str, path: Path
    ) -> tuple[int, dict[Path, EndedIncident]]:
        """Return the number of rows, and the incidents to annotate, by their clips' paths."""
        kept = [ended if self.clip_directory else ended._replace(replay=[]) for ended in incidents]
        kept.sort(key=lambda ended: ended.incident.start.time)
        incidents_by_path = {}
        for number, ended in enumerate(kept, 1):
            incident = ended.incident
            start, end, kind = incident.start, incident.end, incident.kind
            times = f"{start.time:.3f}", f"{end.time:.3f}"
            clip, track, file = map(escape_formula, (name, incident.track, str(path)))
            self.write_row(
                [clip, start.number, end.number, kind, incident.confidence, *times, track, file]
            )
            if self.clip_directory:
                file_name = f"{name.replace('/', '-')}-{number}-{kind}.mp4"
                incidents_by_path[self.clip_directory / file_name] = ended
        return len(kept), incidents_by_path


def _find_videos(path: Path, estimator: EstimatorChoice, skipped: Path | None) -> dict[Path, str]:
    """Return each video's clip name, except for those in the directory `skipped`."""
    from mocodad.poses.readers.sources import POSE_SUFFIXES, has_video_suffix

    files = path.rglob("*") if path.is_dir() else [path]
    if not (find_spec("av") or any(map(has_video_suffix, files))):
        return {}
    with explain_import_errors(estimator):
        from mocodad_service.video.files import find_videos, is_video

    def is_input(file: Path) -> bool:
        is_output = skipped and file.resolve().parent == skipped.resolve()
        return not (is_output or file.name.lower().endswith(POSE_SUFFIXES)) and is_video(file)

    if path.is_file() and not is_input(path):
        return {}
    clip_names, other_files = find_videos(path, is_input)
    if clip_names:
        report_skipped_files([file for file in other_files if file.parent != skipped])
    return clip_names


@add_reader_options
def detect(
    data: Annotated[
        Path,
        typer.Argument(
            exists=True, is_eager=True, help="A video or a pose file, or a directory of either."
        ),
    ],
    output: CsvOutput = None,
    annotate: Annotated[
        Path | None,
        typer.Option(file_okay=False, help="Write an MP4 of each incident to this directory."),
    ] = None,
    checkpoint: CheckpointFile = None,
    estimator: EstimatorChoice = "rtmo",
    weights: Weights = None,
    device: Device = "auto",
    split: DataSplit = "test",
    camera: SceneCameraName = None,
    *,
    reader_options: ReaderOptions,
) -> None:
    """Write a CSV row for each fall, fight, run or unusual motion in recorded footage."""
    from mocodad.poses.readers import read_sources
    from mocodad.scoring.detector import Detector

    # Raise KeyboardInterrupt, so that unwinding removes an incomplete clip.
    register_stop_handler(signal.default_int_handler)
    if annotate:
        if annotate.resolve() == data.resolve():
            raise MocodadError(f"--annotate {annotate} is the input: give another directory")
        if not find_spec("av"):
            raise MocodadError("--annotate needs PyAV: run pip install av")
        annotate.mkdir(parents=True, exist_ok=True)
    videos = _find_videos(data, estimator, annotate if data.is_dir() else None)
    sources = [] if videos else find_clips(data, split, reader_options)
    detector = Detector.load(checkpoint, device=device)
    options = select_camera(reader_options, camera, detector)
    incident_count = failure_count = 0
    with open_csv_writer(output, _HEADER) as write_row, show_phase_progress() as show_progress:
        run = _DetectionRun(detector, options, annotate, write_row, show_progress)
        for index, clip in enumerate(read_sources(sources, options, detector.fps, print_status)):
            phase = f"clip {index + 1} of {len(sources)}"
            incident_count += run.process_clip(clip, sources[index].path, phase)
        if videos:
            with supervise_estimator(estimator, weights, device) as pose_estimator:
                for number, (path, name) in enumerate(videos.items(), 1):
                    try:
                        phase = f"video {number} of {len(videos)}"
                        incident_count += run.process_video(path, name, pose_estimator, phase)
                    except MocodadError as error:
                        print_status(f"error: {path}: {error}")
                        failure_count += 1
    clip_count = format_count(len(videos or sources) - failure_count, "clip")
    print_status(f"Found {format_count(incident_count, 'incident')} in {clip_count}")
    if failure_count:
        raise typer.Exit(1)
