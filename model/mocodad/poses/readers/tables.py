"""CSV readers: a table of poses, or the paper's trajectories with one file per track."""

import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise
from operator import itemgetter
from pathlib import Path

import numpy as np

from mocodad.errors import MocodadError, prefix_errors
from mocodad.options import MAX_FRAME_NUMBER
from mocodad.poses.mapping import ensure_confidence
from mocodad.poses.numbers import extract_structure, parse_numbers
from mocodad.poses.readers.columns import TableColumns
from mocodad.poses.readers.detections import Detections
from mocodad.poses.readers.names import JOINT_KEYS, find_index, parse_frame_number
from mocodad.poses.readers.parsing import parse_json
from mocodad.poses.readers.people import compact_object
from mocodad.poses.readers.text import get_stem, open_text
from mocodad.poses.readers.times import parse_timestamp
from mocodad.poses.skeleton import JOINT_COUNT, to_float32
from mocodad.poses.tracking import NO_ID, normalise_track_id
from mocodad.spreadsheets import HEADER_SEARCH_ROWS, Row, read_rows

type _NumberParser = Callable[[str], float]

_NUMBER = re.compile(r"\s*[-+]?[\d.,][\d.,\s']*(e[-+]?\d+\s*)?", re.IGNORECASE)
# Numbers with thousands separators, keyed by decimal separator.
_GROUPED_NUMBERS = {
    ".": re.compile(r"-?[1-9]\d{0,2}([,\s']\d{3})+(\.\d*)?"),
    ",": re.compile(r"-?[1-9]\d{0,2}([.\s']\d{3})+(,\d*)?"),
}
_MISSING_VALUES = {"", "-", "na", "n/a", "#n/a", "none", "null"}
_NAN = float("nan")
_MIN_COLUMNS = 2 * JOINT_COUNT
PLAIN_TRAJECTORY_ROW = re.compile(rf"[\d.]+(,[-+\d.eE]+){{{2 * JOINT_COUNT}}}$", re.MULTILINE)
"""A row as the paper's data sets have it: a frame number and 17 points."""
_FRAME_ZERO_ROW = re.compile(r"0+(\.0*)?,")
_PLAIN_ROW_SEPARATORS = b"," * 2 * JOINT_COUNT + b"\n"


def split_header(rows: Sequence[Row]) -> tuple[Row | None, list[Row]]:
    """Return the header, if there is one, and the data rows. Title rows are dropped."""
    header, data_start = None, len(rows)
    for index, (line_number, cells) in enumerate(rows):
        filled_cells = [cell for cell in cells if cell.strip()]
        numeric_cells = [cell for cell in filled_cells if _NUMBER.fullmatch(cell)]
        # For columns without names, pandas writes 0, 1, 2, …
        is_numbered_header = len(numeric_cells) >= _MIN_COLUMNS and all(
            cell == str(column) for column, cell in enumerate(numeric_cells)
        )
        if len(filled_cells) >= _MIN_COLUMNS and (len(numeric_cells) < 3 or is_numbered_header):
            header = line_number, cells
        elif len(cells) >= _MIN_COLUMNS and numeric_cells:
            data_start = index
            break
    return header, list(rows[data_start:])


def find_columns(header: Row | None, rows: list[Row]) -> TableColumns:
    row_cells = [cells for _, cells in rows]
    if header is None:
        return TableColumns.from_order(row_cells)
    return TableColumns.from_header(header[1], row_cells)


def _detect_decimal_separator(cells: list[str]) -> str:
    def has_decimal_use(separator: str, alternative: str) -> bool:
        """Return whether some number contains `separator` other than as a thousands separator."""
        return any(
            _NUMBER.fullmatch(cell) and not _GROUPED_NUMBERS[alternative].fullmatch(cell.strip())
            for cell in cells
            if separator in cell
        )

    has_points, has_commas = has_decimal_use(".", ","), has_decimal_use(",", ".")
    if not (has_points or has_commas):
        # Every separator precedes three digits. One that most cells contain is the decimal one.
        numbers = list(filter(_NUMBER.fullmatch, cells))
        has_points = 2 * sum("." in number for number in numbers) > len(numbers)
        has_commas = 2 * sum("," in number for number in numbers) > len(numbers)
    return "," if has_commas and not has_points else "."


def _make_number_parser(sample_cells: list[str]) -> tuple[_NumberParser, bool]:
    """Return a parser for the number format of `sample_cells`, and whether its decimal is `.`."""
    decimal_separator = _detect_decimal_separator(sample_cells)
    thousands_separator = "," if decimal_separator == "." else "."

    def parse_number(cell: str) -> float:
        text = cell.strip()
        if text.lower() in _MISSING_VALUES:
            return _NAN
        if thousands_separator in text or " " in text or not text.isascii() or "'" in text:
            if not _GROUPED_NUMBERS[decimal_separator].fullmatch(text):
                raise ValueError(cell)
            text = re.sub(rf"[\s'{thousands_separator}]", "", text)
        try:
            return float(text.replace(",", "."))
        except ValueError:
            raise ValueError(cell) from None

    return parse_number, decimal_separator == "."


def read_table(path: Path) -> Detections:
    with open_text(path) as file:
        rows = read_rows(path, file)
        head = list(islice(rows, 4 * HEADER_SEARCH_ROWS))
        header, first_rows = split_header(head)
        if not first_rows:
            if head:
                raise MocodadError(f"{path}: expected rows of a frame number and a pose")
            return Detections(np.empty(0, np.int64), [], first_frame=1)
        first_line_number, _ = header or first_rows[0]
        with prefix_errors(f"{path}, line {first_line_number}"):
            columns = find_columns(header, first_rows)
        metadata_columns = columns.frame, columns.track, columns.clip, columns.time
        min_width = 1 + max(*columns.joints, *(column or 0 for column in metadata_columns))
        max_width = max(len(header[1]) if header else 0, min_width)
        get_joint_cells = itemgetter(*columns.joints)
        complete_rows = [cells for _, cells in first_rows if len(cells) >= min_width]
        parse_number, has_decimal_point = _make_number_parser(
            [cell for cells in complete_rows for cell in get_joint_cells(cells)]
        )

        joint_values, times = array("f"), array("d")
        frames, id_cells, clip_names = list[int](), list[str](), set[str]()
        for line_number, cells in chain(first_rows, rows):
            if header and cells == header[1]:
                continue
            try:
                if len(cells) < min_width or any(map(str.strip, cells[max_width:])):
                    raise MocodadError(f"expected {max_width} columns, found {len(cells)}")
                joint_values.extend(
                    _parse_numbers(get_joint_cells(cells), parse_number, has_decimal_point)
                )
                if columns.time is not None:
                    times.append(_parse_time(cells[columns.time], parse_number))
                if columns.frame is None:
                    frames.append(len(frames) + 1)
                else:
                    frames.append(_parse_frame(cells[columns.frame], parse_number))
            except ValueError as error:
                has_message = isinstance(error, MocodadError)
                reason = error if has_message else f"{str(error)!r:.40} is not a number"
                raise MocodadError(f"{path}, line {line_number}: {reason}") from None
            id_cells.append(NO_ID if columns.track is None else cells[columns.track])
            clip_names.add("" if columns.clip is None else cells[columns.clip].strip())

    if len(clip_names - {""}) > 1:
        raise MocodadError(
            f"{path} mixes {len(clip_names)} clips or cameras: use one file per clip"
        )
    # With a decimal comma, the ID 7 may be written as `7,0`.
    id_by_cell = {
        cell: normalise_track_id(re.sub(r"(?<=\d),0+$", "", cell.strip())) for cell in set(id_cells)
    }
    flat_poses = np.frombuffer(joint_values, np.float32)
    poses = flat_poses.reshape(len(frames), -1, columns.values_per_joint)
    timestamps = np.array(times) if times else None
    frame_numbers = np.array(frames, np.int64)
    if columns.frame is None and timestamps is not None:
        if np.isnan(timestamps).any():
            raise MocodadError(
                f"{path}: expected a frame column, or a time such as 1.5 in every row"
            )
        frame_numbers = 1 + np.unique(timestamps, return_inverse=True)[1]
    return Detections(
        frame_numbers,
        [id_by_cell[cell] for cell in id_cells],
        ensure_confidence(poses),
        first_frame=1,
        timestamps=timestamps,
    )


def has_frame_zero(path: Path) -> bool:
    """Return whether one of the table's first rows is frame 0, or False if it is unreadable."""
    with suppress(ValueError, IndexError, OSError), open_text(path) as file:
        lines = list(islice(file, HEADER_SEARCH_ROWS))
        if PLAIN_TRAJECTORY_ROW.match(lines[0]):
            return any(map(_FRAME_ZERO_ROW.match, lines))
        rows = list(islice(read_rows(path, chain(lines, file)), HEADER_SEARCH_ROWS))
        header, rows = split_header(rows)
        frame_column = find_columns(header, rows).frame if rows else None
        if frame_column is not None:
            parse_number, _ = _make_number_parser([cell for _, cells in rows for cell in cells])
            return any(_parse_frame(cells[frame_column], parse_number) == 0 for _, cells in rows)
    return False


def _parse_time(cell: str, parse_number: _NumberParser) -> float:
    try:
        return parse_number(cell)
    except ValueError:
        return parse_timestamp(cell)


def _parse_frame(cell: str, parse_number: _NumberParser) -> int:
    if cell.lower().endswith((".jpg", ".png")):
        return parse_frame_number(cell)
    frame = parse_number(cell)
    if not (frame.is_integer() and abs(frame) <= MAX_FRAME_NUMBER):
        raise MocodadError(f"expected an integer frame number, got {cell!r:.40}")
    return int(frame)


def _parse_numbers(
    cells: Sequence[str], parse_number: _NumberParser, has_decimal_point: bool
) -> list[float]:
    """Apply `parse_number` to each cell, with a fast path for cells that `float` accepts."""
    try:
        if has_decimal_point:
            return list(map(float, cells if all(cells) else (cell or "nan" for cell in cells)))
        joined_cells = ";".join(cells)
        if "." not in joined_cells:
            converted_cells = joined_cells.replace(",", ".").split(";", len(cells) - 1)
            return [float(cell or "nan") for cell in converted_cells]
    except ValueError:
        pass
    return list(map(parse_number, cells))


def _read_plain_trajectory(path: Path) -> Detections | None:
    """Read a file of the paper's 35 numbers a row as one array, or return None for any other."""
    rows = path.read_bytes().rstrip()
    separators = extract_structure(rows, whitespace=b"\r") + b"\n"
    is_plain = separators == _PLAIN_ROW_SEPARATORS * separators.count(b"\n")
    if not is_plain or (numbers := parse_numbers(rows.replace(b"\n", b","))) is None:
        return None
    table = numbers.reshape(-1, len(_PLAIN_ROW_SEPARATORS))
    frames = table[:, 0].clip(0, MAX_FRAME_NUMBER).astype(np.int64)
    has_numbered_header = (table[0] == np.arange(table.shape[1])).all()
    if has_numbered_header or (frames != table[:, 0]).any():
        return None
    poses = ensure_confidence(to_float32(table[:, 1:]).reshape(-1, JOINT_COUNT, 2))
    return Detections(frames, [NO_ID] * len(frames), poses)


def read_trajectories(paths: Sequence[Path]) -> Detections:
    """Read each file as a track whose ID is its stem. A coordinate of 0 marks a missing joint."""
    tracks = [_read_plain_trajectory(path) or read_table(path) for path in paths]
    track_ids = list[str]()
    for path, track in zip(paths, tracks, strict=True):
        joint_count, expected_count = track.poses.shape[1], tracks[0].poses.shape[1]
        if joint_count != expected_count:
            raise MocodadError(
                f"{path}: expected {expected_count} joints as in {paths[0].name}, got {joint_count}"
            )
        track_ids += track.ids if len({*track.ids}) > 1 else [get_stem(path)] * len(track.ids)
    poses = np.concatenate([track.poses for track in tracks])
    poses[..., 2] *= (poses[..., 0] != 0) & (poses[..., 1] != 0)
    timestamps = [track.timestamps for track in tracks if track.timestamps is not None]
    return Detections(
        np.concatenate([track.frames for track in tracks]),
        track_ids,
        poses,
        first_frame=1,
        timestamps=np.concatenate(timestamps) if len(timestamps) == len(tracks) else None,
    )


def find_pose_column(rows: Iterable[Row]) -> tuple[Row, int] | None:
    """Return the header and the index of a column of JSON poses, as in Ultralytics' `to_csv`."""
    for header, (_, cells) in pairwise(islice(rows, HEADER_SEARCH_ROWS)):
        has_json = any(cell.startswith(("[", "{")) for cell in cells)
        if has_json and (column := find_index(header[1], JOINT_KEYS)) is not None:
            return header, column
    return None


def read_pose_column(path: Path) -> list[object] | None:
    """Return each row as a decoded JSON object, or None if the table has no column of poses."""
    with open_text(path) as file:
        rows = list(read_rows(path, file))
    if (match := find_pose_column(rows)) is None:
        return None
    (header_line_number, header), column = match
    people = []
    for line_number, cells in rows:
        if line_number <= header_line_number:
            continue
        fields: dict[str, object] = {
            heading: cell for heading, cell in zip(header, cells, strict=False) if cell
        }
        if header[column] in fields:
            json_text = cells[column].replace("'", '"')  # pandas writes single quotes.
            fields[header[column]] = parse_json(json_text, path, line_number)
        people.append(compact_object(fields))
    return people
