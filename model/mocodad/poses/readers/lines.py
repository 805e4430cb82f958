"""The reader of JSON Lines: a header, then one stream message or tracker frame per line."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby, islice, tee
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from mocodad.errors import MocodadError, prefix_errors
from mocodad.formatting import format_count
from mocodad.options import MAX_TIME_SECONDS
from mocodad.poses.messages import Header
from mocodad.poses.readers.detections import RESTART_GAP_SECONDS, Detections
from mocodad.poses.readers.names import parse_frame_number
from mocodad.poses.readers.nesting import assign_frames_and_tracks, iter_poses
from mocodad.poses.readers.parsing import parse_json
from mocodad.poses.readers.people import ParsedPose, classify_keys, stack_poses
from mocodad.poses.readers.text import open_text
from mocodad.poses.timing import DuplicateFrameError, FrameClock


def _iter_documents(path: Path, warnings: list[str]) -> Iterator[tuple[int, Any]]:
    """Yield the line number and the parsed JSON of each non-empty line."""
    line_number = 0
    with open_text(path) as file:
        try:
            for line_number, line in enumerate(file, 1):
                if line.strip():
                    yield line_number, parse_json(line.rstrip(), path, line_number)
        except EOFError:  # A recording that is still open, or that a crash truncated.
            warnings.append(f"the file is still open or truncated: read to line {line_number:,}")


def is_header(document: object) -> bool:
    if not (isinstance(document, dict) and document.keys() & Header.model_fields):
        return False
    if "frame" in document:
        return False
    container_key = classify_keys(tuple(document)).container
    return not isinstance(document.get(container_key), list | dict)


def _is_message(document: object) -> bool:
    """Return whether `document` can be a stream message, whose only timestamp key is `time`."""
    return isinstance(document, dict) and classify_keys(tuple(document)).time in (None, "time")


def _parse_header(fields: dict[str, Any], previous_header: Header | None) -> Header:
    header = Header.from_fields(fields)
    if previous_header not in (None, header):
        raise MocodadError("this header differs from the first: use one file per header")
    return header


def _parse_time(message: object) -> float | None:
    time = message.get("time") if isinstance(message, dict) else None
    if time is not None and not (isinstance(time, int | float) and abs(time) <= MAX_TIME_SECONDS):
        raise MocodadError(f"expected a time in seconds, not milliseconds, got {time!r:.40}")
    return time


def read_lines(path: Path, fps: float | None, default_fps: float) -> Detections:
    """Read a JSON Lines file. `fps` overrides the header's rate, which overrides `default_fps`."""
    warnings = list[str]()
    documents, lookahead = tee(_iter_documents(path, warnings))
    first_documents = list(islice((document for _, document in lookahead if document), 2))
    del lookahead  # Otherwise `tee` buffers every line.
    if all(map(_is_message, first_documents)):
        detections = _read_messages(documents, path, fps, default_fps)
    else:
        has_header = is_header(first_documents[0])
        frames = [document for _, document in islice(documents, has_header, None)]
        with prefix_errors(path):
            detections = assign_frames_and_tracks(list(iter_poses(frames)))
            detections.header = Header.from_fields(first_documents[0] if has_header else {})
    return replace(detections, warnings=warnings + detections.warnings)


def _read_messages(
    messages: Iterable[tuple[int, Any]], path: Path, fps: float | None, default_fps: float
) -> Detections:
    """Read (line number, message) pairs in order, with the timing rules of a stream."""
    header, frame_rate, has_frame_numbers = None, fps or default_fps, False
    frame_numbers, times = list[int](), list[float]()
    frame_indices, all_people = list[int](), list[ParsedPose]()
    duplicate_lines, stuck_lines = list[int](), list[int]()
    clock, time_offset = FrameClock(), 0.0
    for line_number, message in messages:
        location = f"{path}, line {line_number}"
        with prefix_errors(location):
            if isinstance(message, dict) and (message.get("flush") or is_header(message)):
                if not message.get("flush"):
                    header = _parse_header(message, header)
                    frame_rate = fps or header.fps or frame_rate
                clock = FrameClock()
                continue
            declared_time = _parse_time(message)
            people_by_frame = groupby(list(iter_poses(message)), attrgetter("frame"))
        for declared_frame, group in people_by_frame:
            with prefix_errors(location):
                number = None if declared_frame is None else parse_frame_number(declared_frame)
            people = [person for person in group if person.pose is not None]
            has_frame_numbers |= number is not None
            if has_frame_numbers and number is None and not people:
                continue
            if number is None:
                number = frame_numbers[-1] + 1 if frame_numbers else 0
            time = number / frame_rate if declared_time is None else declared_time
            is_first = clock.last is None
            try:
                tick = clock.advance_frame(number, time, frame_rate)
            except DuplicateFrameError:
                if isinstance(message, dict):  # A list's poses may continue the previous frame.
                    duplicate_lines.append(line_number)
                    continue
            else:
                if (is_first or tick.is_restarted) and times:
                    time_offset = max(time_offset, times[-1] + RESTART_GAP_SECONDS - tick.time)
                if tick.fault == "time_stuck":
                    stuck_lines.append(line_number)
                frame_numbers.append(number)
                times.append(tick.time + time_offset)
            frame_indices += [len(frame_numbers) - 1] * len(people)
            all_people += people

    warnings = []
    if duplicate_lines:
        warnings.append(
            f"skipped {len(duplicate_lines):,} repeated frames, from line {duplicate_lines[0]}"
        )
    if stuck_lines:
        warnings.append(
            f"the time is stuck in {format_count(len(stuck_lines), 'frame')}, from line "
            f"{stuck_lines[0]}: their times are derived from frame numbers at {frame_rate:g} fps"
        )
    with prefix_errors(path):
        poses = stack_poses(all_people, (frame_numbers[index] for index in frame_indices))
    return Detections(
        np.array(frame_indices, np.int64),
        [person.track for person in all_people],
        poses,
        frame_numbers=np.array(frame_numbers or [0], np.int64),
        times=np.array(times or [0.0]),
        header=header or Header(),
        warnings=warnings,
    )
