"""Readers of clips from a file, a directory or a data set, in the formats of docs/inputs.md."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from mocodad.errors import MocodadError, prefix_errors
from mocodad.formatting import format_count, format_names
from mocodad.options import DEFAULT_FPS, ReaderOptions, Split
from mocodad.poses.clip import Clip
from mocodad.poses.orientation import classify_trunks, has_transposed_track
from mocodad.poses.readers.sources import ClipSource, find_sources

_MAX_SIDEWAYS_FRACTION = 0.9
_SKIP_REASONS = {
    "untracked": "with no track ID in a tracked clip",
    "repeated": "with a duplicate track ID in one frame",
}
_log_warning = logging.getLogger("mocodad").warning


def read_clips(
    path: Path | str,
    *,
    split: Split = "test",
    default_fps: float = DEFAULT_FPS,
    **reader_options: Any,
) -> list[Clip]:
    """Read the clips at `path`. If `path` is a whole data set, read only `split`.

    `reader_options` are the fields of `ReaderOptions`. Warnings go to the logger `mocodad`.
    """
    options = ReaderOptions(**reader_options)
    sources = find_sources(Path(path), split, options.format, _log_warning)
    return list(read_sources(sources, options, default_fps, _log_warning))


def read_sources(
    sources: Iterable[ClipSource],
    options: ReaderOptions,
    default_fps: float,
    warn: Callable[[str], None],
) -> Iterator[Clip]:
    """Read each source's clip lazily, and call `warn` with each warning line."""
    sideways_count, visible_count, is_transposed = 0, 0, False
    skipped_by_reason: dict[str, Counter[str]] = defaultdict(Counter)
    for source in sources:
        clip, skipped_counts = _read_clip(source, options, default_fps, warn)
        for reason, count in skipped_counts.items():
            skipped_by_reason[reason][clip.name] = count
        sample = clip.keypoints[:: 1 + len(clip.keypoints) // 1000]
        is_visible, is_sideways = classify_trunks(sample)
        sideways_count += int(is_sideways.sum())
        visible_count += int(is_visible.sum())
        is_transposed = is_transposed or (bool(is_sideways.any()) and has_transposed_track(clip))
        yield clip
    if options.axes is None and sideways_count > _MAX_SIDEWAYS_FRACTION * visible_count:
        message = (
            f"{sideways_count / visible_count:.0%} of the poses lie sideways. If the files store "
            "(y, x), as PoseLift does, pass --axes yx; if the people really are lying down, "
            "pass --axes xy"
        )
        if is_transposed:
            raise MocodadError(message)
        warn(f"warning: {message}")
    for reason, counts_by_clip in skipped_by_reason.items():
        pose_count = format_count(counts_by_clip.total(), "pose")
        clip_names = format_names(list(counts_by_clip))
        warn(f"warning: skipped {pose_count} {_SKIP_REASONS[reason]}, in {clip_names}")


def _read_clip(
    source: ClipSource, options: ReaderOptions, default_fps: float, warn: Callable[[str], None]
) -> tuple[Clip, Counter[str]]:
    detections = source.read_detections(options, default_fps)
    with prefix_errors(source.path):
        clip, skipped_counts = detections.to_clip(source.name, options, default_fps)
    for message in detections.warnings:
        warn(f"warning: {source.path}: {message}")
    return clip, skipped_counts
