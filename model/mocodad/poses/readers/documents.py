"""Readers of the formats that have one JSON document per clip or per frame."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mocodad.errors import prefix_errors
from mocodad.options import Format
from mocodad.poses.messages import Header
from mocodad.poses.readers.detections import Detections
from mocodad.poses.readers.nesting import assign_frames_and_tracks, build_detections, iter_poses
from mocodad.poses.readers.parsing import parse_json, parse_json_list
from mocodad.poses.readers.people import ParsedPose
from mocodad.poses.readers.stgnf import read_regular_tracks
from mocodad.poses.readers.tables import read_pose_column
from mocodad.poses.readers.text import get_stem, open_text, split_number

STGNF_SUFFIX = re.compile("_alphapose_tracked_person$", re.IGNORECASE)
"""The end of the file stems in STG-NF's data sets."""
_MAX_FRAME_FILE_BYTES = 1_000_000


def _load_document(path: Path) -> object:
    with open_text(path) as file:
        text = file.read()
    if not text.strip('" \n'):
        return None
    is_json = re.match(r"\s*[\[{]", text)
    if not is_json and (poses := read_pose_column(path)) is not None:
        return poses
    return parse_json_list(text, path) if re.match(r"\s*\[", text) else parse_json(text, path)


def _parse_header(document: object) -> Header:
    """Parse the top-level metadata. MMPose declares its skeleton in `meta_info.dataset_name`."""
    fields = document if isinstance(document, dict) else {}
    meta_info = fields.get("meta_info")
    overrides = {"skeleton": meta_info.get("dataset_name")} if isinstance(meta_info, dict) else {}
    return Header.from_fields(fields | overrides)


def _starts_with_track(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(re.match(rb'\s*\{\s*"\d+"\s*:\s*\{', file.read(100)))


def read_document(path: Path, file_format: Format | None) -> Detections:
    is_stgnf = file_format == "stg-nf" or bool(STGNF_SUFFIX.search(get_stem(path)))
    with prefix_errors(path):
        if _starts_with_track(path) and (
            tracks := read_regular_tracks(path.read_bytes(), is_declared=is_stgnf)
        ):
            return tracks
    document = _load_document(path)
    with prefix_errors(path):
        detections = assign_frames_and_tracks(list(iter_poses(document)), is_stgnf=is_stgnf)
        return replace(detections, header=_parse_header(document))


@np.errstate(over="ignore")
def is_single_frame(path: Path, file_format: Format | None) -> bool:
    is_small = path.stat().st_size <= _MAX_FRAME_FILE_BYTES
    return is_small and len({*read_document(path, file_format).frames}) <= 1


def read_frame_files(paths: Sequence[Path]) -> Detections:
    """Read one file per frame, with the frame number in its name, as OpenPose writes them."""
    people = list[ParsedPose]()
    for path in paths:
        document = _load_document(path)
        _, frame_number = split_number(get_stem(path))
        with prefix_errors(path):
            people += (person._replace(frame=frame_number) for person in iter_poses(document))
    with prefix_errors(paths[0].parent):
        return replace(build_detections(people), header=_parse_header(_load_document(paths[0])))
