"""Reads a data set's labels: masks of abnormal frames, and labelled events."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from mocodad.errors import MocodadError
from mocodad.evaluation.incidents import LabelledEvent, extract_events
from mocodad.evaluation.intervals import LabelIntervals
from mocodad.formatting import format_names
from mocodad.poses.clip import Clip
from mocodad.poses.readers.sources import ClipSource
from mocodad.poses.skeleton import Mask

# A mask extends past the last pose when people leave the view. A larger fraction gets a warning.
_MAX_TRAILING_FRACTION = 0.2


def read_mask(path: Path) -> Mask:
    try:
        with path.open("rb") as file:
            mask = np.lib.format.read_array(file).squeeze()
    except ValueError, MemoryError:
        raise MocodadError(f"{path} is not a NumPy array of numbers") from None
    if mask.ndim != 1 or not np.isin(mask, (0, 1)).all():
        raise MocodadError(f"{path}: expected one 0 or 1 for each frame of its clip")
    return mask.astype(bool)


def read_masks(
    sources: Sequence[ClipSource],
    clips: Sequence[Clip],
    on_status: Callable[[str], None] = lambda line: None,
) -> list[Mask]:
    """Read each clip's mask: one label for each frame, then any labels after its last pose."""
    paths = [source.find_labels() for source in sources]
    masks, overlong_descriptions = [], []
    for path, clip in zip(paths, clips, strict=True):
        mask = read_mask(path)
        first_frame, last_frame = clip.frame_numbers.min(), clip.frame_numbers.max()
        frame_count = last_frame - first_frame + 1
        if len(mask) < frame_count:
            raise MocodadError(
                f"clip {clip.name} has {frame_count} frames ({first_frame} to {last_frame}), "
                f"but {path} has only {len(mask)} labels"
            )
        if frame_count < (1 - _MAX_TRAILING_FRACTION) * len(mask):
            overlong_descriptions.append(
                f"{clip.name} ({frame_count:,} frames, {len(mask):,} labels)"
            )
        trailing_labels = mask[frame_count - 1 + clip.frame_step :: clip.frame_step]
        masks.append(np.concatenate([mask[clip.frame_numbers - first_frame], trailing_labels]))
    if overlong_descriptions:
        on_status(
            f"warning: over {_MAX_TRAILING_FRACTION:.0%} of the labels are after the last pose, "
            f"where frames score 0, in {format_names(overlong_descriptions)}"
        )
    unused_paths = sorted({*paths[0].parent.glob("[!.]*.npy")} - {*paths})
    if unused_paths and len(sources) > 1:
        unused_names = [path.stem for path in unused_paths]
        on_status(f"warning: there are labels but no poses for {format_names(unused_names)}")
    return masks


def require_both_classes(labels: Sequence[Mask]) -> None:
    """Raise `MocodadError` unless `labels` has both normal and abnormal frames."""
    is_abnormal = np.concatenate(labels)
    if is_abnormal.all() or not is_abnormal.any():
        only_class = "abnormal" if is_abnormal.any() else "normal"
        raise MocodadError(
            f"every frame is labelled {only_class}: AUC needs both normal and abnormal frames"
        )


def create_mask_reader(sources: Sequence[ClipSource]) -> Callable[[Clip], Mask]:
    """Return a function that reads a clip's mask, which is all False if the clip has no labels."""
    labelled_sources = {source.name: source for source in sources if source.label_directory}

    def read_clip_mask(clip: Clip) -> Mask:
        if clip.name not in labelled_sources:
            return np.zeros(len(clip.frame_numbers), dtype=bool)
        return read_masks([labelled_sources[clip.name]], [clip])[0]

    return read_clip_mask


def read_labelled_events(
    sources: Sequence[ClipSource], clips: Sequence[Clip], masks: Sequence[Mask]
) -> list[list[LabelledEvent]]:
    """Return each clip's events, from `incidents.csv` if it exists and otherwise from `masks`."""
    label_directory = sources[0].label_directory
    path = label_directory.with_name("incidents.csv") if label_directory else None
    if path is None or not path.is_file():
        return [extract_events(mask) for mask in masks]
    # The file covers the whole split, so it can name clips that are not in `sources`.
    clip_names = [source.name for source in sources]
    intervals = LabelIntervals.from_file(path, clip_names, should_skip_unknown_clips=True)
    return [intervals.list_events(clip) for clip in clips]
