"""Detection of a file's format from its first characters."""

import json
import re
import zlib
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from mocodad.errors import MocodadError
from mocodad.options import Format
from mocodad.poses.readers import yolo
from mocodad.poses.readers.lines import is_header
from mocodad.poses.readers.people import JSON_EXAMPLE
from mocodad.poses.readers.tables import (
    PLAIN_TRAJECTORY_ROW,
    find_columns,
    find_pose_column,
    split_header,
)
from mocodad.poses.readers.text import open_text
from mocodad.poses.skeleton import JOINT_COUNT
from mocodad.spreadsheets import HEADER_SEARCH_ROWS, read_rows

type ReaderKind = Literal[
    "lines", "document", "frames", "arrays", "labels", "table", "trajectories", "empty"
]
"""Formats of one kind share a reader."""

_READER_KINDS: dict[Format, ReaderKind] = {
    "jsonl": "lines",
    "table": "table",
    "trajectories": "trajectories",
    "stg-nf": "document",
    "alphapose": "document",
    "coco": "document",
    "openpose": "document",
}
ARRAY_SUFFIXES = (".npy", ".npz")
_HEAD_CHARACTERS = 32_768
_POSE_KEY = re.compile(
    r'"(\w*keypoints|kpt?s|joints|people|poses|instances|instance_info|meta_info|visibility|nose'
    r'|(pose_)?landmarks?)"\s*:|"x"\s*:[^{}]*"y"\s*:',
    re.IGNORECASE,
)
_OPENPOSE_KEY = re.compile(r'"pose_keypoints(_2d)?"\s*:')
_JSON_START = re.compile(r'[\[{][\[{\s]*("|\]|null|$)|\[\s*\[|null\n')
# A list of at least 17 rows, each of 2 to 4 values.
_JOINT_ROWS = re.compile(rf"\[(\s*\[[-\d.eE\s]+(,[-+\w.\s]+){{1,3}}\]\s*,){{{JOINT_COUNT - 1}}}")


def detect_reader_kind(path: Path, file_format: Format | None = None) -> ReaderKind | None:
    """Return the reader for `path`, or None if it is no pose file. `file_format` is not checked."""
    if file_format in _READER_KINDS:
        return _READER_KINDS[file_format]
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return "arrays"
    # Decoding errors are ignored: the reader reports them in pose files, and others are skipped.
    with open_text(path, errors="ignore") as file:
        try:
            head = file.read(_HEAD_CHARACTERS).replace("\0", "").lstrip()
        except EOFError:
            # A truncated gzip stream is accepted only for a recording.
            first_bytes = zlib.decompressobj(31).decompress(path.read_bytes(), 9)
            if b'{"camera"'.startswith(first_bytes):
                return "lines"
            raise
    is_trajectory = not file_format and PLAIN_TRAJECTORY_ROW.match(head)
    if is_trajectory and path.absolute().parent.parent.name == "trajectories":
        return "trajectories"  # A data set has many thousands of these.
    if not head or re.fullmatch(r"(\[\s*\]|\{\s*\})\s*", head):
        return "empty"
    if _JSON_START.match(head):
        return _detect_json_kind(head) if file_format or _has_poses(head) else None
    if _POSE_KEY.search(head) and path.suffix.lower() not in (".csv", ".tsv"):
        return "document"  # The reader reports the syntax error at the start.
    with suppress(MocodadError):
        if re.search(r"[\[{]", head) and find_pose_column(read_rows(path, head.splitlines())):
            return "document"
    if file_format:
        return "labels" if file_format == "ultralytics" else "table"
    return _detect_text_kind(path, head)


def is_openpose_file(path: Path) -> bool:
    """Return whether the start of `path` has OpenPose's key for a pose."""
    with open_text(path, errors="ignore") as file:
        return bool(_OPENPOSE_KEY.search(file.read(_HEAD_CHARACTERS)))


def describe_unsupported_file(path: Path) -> str:
    """Describe the content of an unrecognised file, and the closest supported format."""
    with open_text(path, errors="replace") as file:
        head = file.read(_HEAD_CHARACTERS).lstrip()
    if head[:1] in "[{":
        row = re.search(r"\[[-+\d.eE,\s]+\]", head)
        actual = f"rows of {row[0].count(',') + 1} numbers" if row else f"JSON such as {head!r:.60}"
        return f"found {actual}: the closest supported format is a list of {JSON_EXAMPLE}"
    if "\0" in head:
        return "found binary data: expected JSON, CSV, or NumPy's .npy or .npz"
    return (
        f"found lines such as {head.splitlines()[0]!r:.60}: the closest supported format is "
        "a table with the columns frame, track_id, nose_x, nose_y, nose_conf, left_eye_x, …"
    )


def _has_poses(head: str) -> bool:
    if head.startswith('{"camera"') or _POSE_KEY.search(head) or _JOINT_ROWS.search(head):
        return True
    is_header_only = bool(re.match(r'[^\n]*"fps"[^\n]*\}\s*$', head))
    has_only_empty_frames = not re.search(r"[^\Wnul]", head)
    return is_header_only or has_only_empty_frames


def _detect_json_kind(head: str) -> ReaderKind:
    first_line, _, remainder = head.partition("\n")
    with suppress(ValueError, RecursionError):
        if is_header(json.loads(first_line)) or remainder.strip():
            return "lines"
    return "document"


def _is_yolo_label(line: str) -> bool:
    cells = line.split()
    if len(cells) in yolo.VALUES_PER_JOINT and re.fullmatch(r"[-+\d.e\s]+", line):
        with suppress(ValueError):
            return all(float(box_value) <= 1.5 for box_value in cells[1:5])
    return False


def _detect_text_kind(path: Path, head: str) -> ReaderKind | None:
    lines = head.splitlines(keepends=True)
    if _is_yolo_label(lines[0]):
        return "labels"
    try:
        header, rows = split_header(list(islice(read_rows(path, lines), HEADER_SEARCH_ROWS)))
    except MocodadError:
        return None
    if not rows:
        return "empty" if header else None
    if path.absolute().parent.parent.name == "trajectories":
        return "trajectories"
    with suppress(MocodadError):  # The reader reports the error with its line number.
        columns = find_columns(header, rows[:-1] or rows)
        if (
            columns.frame is not None
            and columns.track is None
            and len(columns.joints) == 2 * JOINT_COUNT
        ):
            return "trajectories"
    return "table"
