"""Discovery of the clips in a file, a directory or a data set, and of their labels."""

import mimetypes
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from pathlib import Path

import numpy as np

from mocodad.errors import MocodadError, prefix_errors
from mocodad.formatting import format_names
from mocodad.memory import pause_garbage_collection
from mocodad.options import DEFAULT_FPS, Format, ReaderOptions, Split
from mocodad.poses.mapping import BODY25_JOINT_COUNT, to_coco, validate_body25
from mocodad.poses.readers import arrays, documents, lines, tables, yolo
from mocodad.poses.readers.detections import Detections
from mocodad.poses.readers.formats import (
    ARRAY_SUFFIXES,
    ReaderKind,
    describe_unsupported_file,
    detect_reader_kind,
    is_openpose_file,
)
from mocodad.poses.readers.text import get_stem, split_number

_SPLIT_DIRECTORIES: dict[Split, tuple[str, ...]] = {
    "train": ("training", "pose/train"),
    "validation": ("validating", "pose/validation"),
    "test": ("testing", "pose/test"),
}
POSE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".gz", *ARRAY_SUFFIXES)
# The metadata and lock files of file managers, archivers and spreadsheets.
_IGNORED_PREFIXES = (".", "__MACOSX", "~$")
_MASK_DIRECTORY = "test_frame_mask"
_FORMATS_HINT = "see docs/inputs.md for the formats, and for --format"
_VIDEO_HINT = "For video, `mocodad detect` lists incidents, and `mocodad poses` extracts poses"
# Those of video recorders' exports, which `mimetypes` may not know.
_RECORDER_SUFFIXES = ".h264", ".264", ".h265", ".265", ".hevc", ".ts", ".flv", ".asf", ".dav"


def has_video_suffix(path: Path) -> bool:
    media_type = mimetypes.guess_type(path)[0] or ""
    return media_type.startswith("video") or path.suffix.lower() in _RECORDER_SUFFIXES


@dataclass(frozen=True, slots=True)
class ClipSource:
    """The files of one clip. `path` is the file, or the directory if there are several.

    `is_zero_based` is set if the data set numbers frames from 0, even if this clip has no pose in
    frame 0.
    """

    name: str
    path: Path
    reader_kind: ReaderKind
    files: tuple[Path, ...]
    is_zero_based: bool = False

    @np.errstate(over="ignore")  # An overflow gives infinity, which `clean_poses` handles.
    def read_detections(
        self, options: ReaderOptions, default_fps: float = DEFAULT_FPS
    ) -> Detections:
        """Read the files, and convert their poses to COCO-17 joints of (x, y, confidence)."""
        detections = self._read_files(options, default_fps)
        if self.is_zero_based:
            detections.first_frame = 0
        skeleton = options.skeleton or detections.header.skeleton
        with prefix_errors(self.path):
            has_25_joints = detections.poses.shape[1] == BODY25_JOINT_COUNT
            if skeleton is None and has_25_joints and self._is_openpose(options.format):
                validate_body25(detections.poses)
                skeleton = "body25"
            detections.poses = to_coco(detections.poses, skeleton)
        if options.axes == "yx":
            detections.poses = detections.poses[..., [1, 0, 2]]
        return detections

    def _is_openpose(self, file_format: Format | None) -> bool:
        # The largest file is checked, since the file of an empty frame has no pose key.
        return file_format == "openpose" or is_openpose_file(max(self.files, key=os.path.getsize))

    @pause_garbage_collection()
    def _read_files(self, options: ReaderOptions, default_fps: float) -> Detections:
        match self.reader_kind:
            case "lines":
                return lines.read_lines(self.path, options.fps, default_fps)
            case "document":
                return documents.read_document(self.path, options.format)
            case "frames":
                return documents.read_frame_files(self.files)
            case "arrays":
                return arrays.read_arrays(self.path)
            case "labels":
                return yolo.read_labels(self.files)
            case "table":
                return tables.read_table(self.path)
            case _:
                return tables.read_trajectories(self.files)

    @property
    def label_directory(self) -> Path | None:
        """The data set's mask directory, if it exists. STG-NF's training split has no masks."""
        parent = self.path.absolute().parent
        root = parent.parent.parent / "gt" if parent.parent.name == "pose" else parent.parent
        directory = root / _MASK_DIRECTORY
        return directory if directory.is_dir() and parent.name != "train" else None

    def find_labels(self) -> Path:
        """Return the path of the clip's mask, which has one label per frame."""
        if (directory := self.label_directory) is None:
            raise MocodadError(f"clip {self.name} has no labels: pass --labels")
        for name in (self.name, self.name.replace("-", "_")):
            mask_path = directory / f"{name}.npy"
            if mask_path.is_file():
                return mask_path
        raise MocodadError(f"clip {self.name} has no labels: expected them at {mask_path}")


def find_sources(
    path: Path,
    split: Split,
    file_format: Format | None = None,
    warn: Callable[[str], None] = lambda line: None,
) -> list[ClipSource]:
    """Find the clips in a file, or recursively in a directory. In a data set, search `split`."""
    if path.is_file():
        media_type = "video" if has_video_suffix(path) else mimetypes.guess_type(path)[0] or ""
        if media_type.startswith(("video", "image")):
            raise MocodadError(f"{path}: expected poses, got {media_type}. {_VIDEO_HINT}")
        kind = detect_reader_kind(path, file_format)
        if kind is None:
            raise MocodadError(f"{path}: {describe_unsupported_file(path)}. See docs/inputs.md")
        if kind == "empty":
            raise MocodadError(f"{path} is empty: it has no poses")
        return _infer_frame_numbering([ClipSource(_get_clip_name(path), path, kind, (path,))])
    if not path.is_dir():
        raise MocodadError(f"no such file or directory: {path}")

    root, skipped_paths = _find_split_directory(path, split), list[Path]()
    sources = list(_walk_directory(root, file_format, skipped_paths, set()))
    skipped_names = format_names([str(skipped.relative_to(root)) for skipped in skipped_paths])
    if not sources:
        detail = f", only {skipped_names}" if skipped_paths else ""
        if any(map(has_video_suffix, root.rglob("*"))):
            raise MocodadError(f"found no poses in {root}{detail}. {_VIDEO_HINT}")
        raise MocodadError(f"found no poses in {root}{detail}: {_FORMATS_HINT}")
    if skipped_paths:
        warn(
            "warning: skipped empty or unrecognised files (pass one as the path to see the cause): "
            f"{skipped_names}"
        )
    return _infer_frame_numbering(_deduplicate_names(sources, root))


def _infer_frame_numbering(sources: list[ClipSource]) -> list[ClipSource]:
    """Set `is_zero_based` for a data set's tables if any table in the split has a frame 0."""

    @cache
    def contains_frame_zero(directory: Path) -> bool:
        paths = (path for path in directory.rglob("[!.]*") if path.suffix.lower() in POSE_SUFFIXES)
        return any(map(tables.has_frame_zero, paths))

    def is_zero_based(source: ClipSource) -> bool:
        directory = source.path.absolute().parent
        is_in_dataset = directory.name == "trajectories" or source.label_directory is not None
        is_table = source.reader_kind in ("table", "trajectories")
        return is_table and is_in_dataset and contains_frame_zero(directory)

    return [replace(source, is_zero_based=is_zero_based(source)) for source in sources]


def _get_clip_name(path: Path) -> str:
    return documents.STGNF_SUFFIX.sub("", get_stem(path))


def _find_split_directory(path: Path, split: Split) -> Path:
    """Return the directory of `split`, or `path` itself if it is not a data set."""
    existing_splits = {
        name: path / subdirectory
        for name, subdirectories in _SPLIT_DIRECTORIES.items()
        for subdirectory in subdirectories
        if (path / subdirectory).is_dir()
    }
    if existing_splits and split not in existing_splits:
        expected = " or ".join(_SPLIT_DIRECTORIES[split])
        actual = ", ".join(f"{name} ({directory})" for name, directory in existing_splits.items())
        raise MocodadError(f"{path} has no {split} split ({expected}); it has {actual}")
    directory = existing_splits.get(split, path)
    return directory / "trajectories" if (directory / "trajectories").is_dir() else directory


def _walk_directory(
    directory: Path, file_format: Format | None, skipped_paths: list[Path], visited: set[Path]
) -> Iterator[ClipSource]:
    """Yield the clips under `directory`, and append the other files to `skipped_paths`.

    `visited` has the resolved directories so far, which breaks cycles of symbolic links.
    """
    resolved_directory = directory.resolve()
    if resolved_directory in visited:
        return
    visited.add(resolved_directory)
    series: dict[tuple[str, str], list[Path]] = defaultdict(list)
    with os.scandir(directory) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(_IGNORED_PREFIXES)]
    for entry in sorted(entries, key=attrgetter("name")):
        path = directory / entry.name
        if entry.is_dir() and entry.name != _MASK_DIRECTORY:
            yield from _walk_directory(path, file_format, skipped_paths, visited)
        elif entry.name.lower().endswith(POSE_SUFFIXES) and entry.is_file():
            prefix, number = split_number(get_stem(path))
            series_key = (entry.name, "") if number is None else (prefix, path.suffix)
            series[series_key].append(path)

    trajectory_paths = list[Path]()
    for (prefix, suffix), paths in series.items():
        if suffix and (kind := _detect_frame_series(paths, file_format)):
            yield ClipSource(prefix or resolved_directory.name, directory, kind, tuple(paths))
            continue
        for path in paths:
            kind = detect_reader_kind(path, file_format) or "empty"
            if kind == "empty" or (kind == "arrays" and not arrays.has_poses(path)):
                skipped_paths.append(path)
            elif kind == "trajectories":
                trajectory_paths.append(path)
            else:
                yield ClipSource(_get_clip_name(path), path, kind, (path,))
    if not trajectory_paths:
        return
    is_declared = file_format == "trajectories" or _is_paper_clip_directory(directory)
    if len(trajectory_paths) > 1 and not is_declared:
        raise MocodadError(
            f"{directory} has {len(trajectory_paths):,} tables that could be tracks or clips: pass "
            "--format trajectories if each is a track of one clip, or --format table if each is "
            "a clip"
        )
    files = tuple(sorted(trajectory_paths))
    yield ClipSource(resolved_directory.name, directory, "trajectories", files)


def _is_paper_clip_directory(directory: Path) -> bool:
    """Return whether `directory` is `SPLIT/trajectories/CLIP`, in the paper's data set layout.

    `SPLIT` must have one of the paper's split names, or contain the mask directory.
    """
    parent = directory.absolute().parent
    split_directory = parent.parent
    has_split_name = any(split_directory.name in names for names in _SPLIT_DIRECTORIES.values())
    has_masks = (split_directory / _MASK_DIRECTORY).is_dir()
    return parent.name == "trajectories" and (has_split_name or has_masks)


def _detect_frame_series(paths: list[Path], file_format: Format | None) -> ReaderKind | None:
    """Return the reader for `paths`, which differ only in a number, if each is a single frame."""
    largest_path = max(paths, key=os.path.getsize)
    kind = detect_reader_kind(largest_path, file_format)
    if kind == "document" and documents.is_single_frame(largest_path, file_format):
        kind = "frames"
    if kind not in ("frames", "labels"):
        return None
    path_by_frame: dict[int | None, Path] = {}
    for path in paths:
        _, frame_number = split_number(get_stem(path))
        first_path = path_by_frame.setdefault(frame_number, path)
        if first_path is not path:
            raise MocodadError(f"{first_path} and {path.name} are both frame {frame_number}")
    return kind


def _deduplicate_names(sources: list[ClipSource], root: Path) -> list[ClipSource]:
    """Prefix each duplicate clip name with its directory, relative to `root`."""
    name_counts = Counter(source.name for source in sources)

    def prefix_name(source: ClipSource) -> ClipSource:
        relative_directory = source.files[0].parent.relative_to(root)
        return replace(source, name=(relative_directory / source.name).as_posix())

    sources = [
        prefix_name(source) if name_counts[source.name] > 1 else source for source in sources
    ]
    name, count = Counter(source.name for source in sources).most_common(1)[0]
    if count > 1:
        raise MocodadError(f"{root} has {count} clips named {name}")
    return sources
