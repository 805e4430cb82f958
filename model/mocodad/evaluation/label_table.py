"""Reads a spreadsheet of labels, and infers its columns and its unit (frames or seconds)."""

import re
from pathlib import Path
from typing import Literal

from mocodad.errors import MocodadError
from mocodad.poses.readers.text import open_text
from mocodad.spreadsheets import HEADER_SEARCH_ROWS, Row, read_rows, split_words

type Unit = Literal["frames", "seconds"]

# The header words that identify each required column, in order of preference.
_COLUMN_SYNONYMS = {
    "clip": ("clip", "video", "file", "filename", "name"),
    "start": ("start", "begin", "first", "from"),
    "end": ("end", "stop", "last", "to"),
}
_UNIT_WORDS: dict[Unit, set[str]] = {
    "frames": {"frame", "frames"},
    "seconds": {"s", "sec", "secs", "second", "seconds", "time"},
}
_UNSUPPORTED_UNITS = {
    *("ms", "milliseconds"),
    *("min", "mins", "minute", "minutes"),
    *("h", "hour", "hours"),
}
_LABEL_COLUMN_WORDS = {"label", "abnormal", "anomaly", "anomalous"}
_NORMAL_LABEL_PATTERN = re.compile(r"(0|no|false)$|normal", re.IGNORECASE)
# Groups: optional hours, minutes, seconds.
_CLOCK_PATTERN = re.compile(r"(?:(\d{1,3}):(?=[0-5]?\d:))?(\d{1,4}):([0-5]\d(?:\.\d+)?)")
_NUMBER_PATTERN = re.compile(
    r"(?P<value>(?:\d{1,12}(?:\.\d*)?|\.\d+)(?:e[-+]?\d\d?)?) *(?P<suffix>s|secs?|seconds?)?"
)
_THOUSANDS_PATTERN = re.compile(r"[1-9]\d{0,2}([,.\s]\d{3})+")
_MAX_FILE_BYTES = 50_000_000


def read_label_table(path: Path) -> tuple[list[Row], Unit]:
    """Return rows with the cells (clip, start, end, track, kind), and the unit of start and end."""
    file_bytes = path.stat().st_size
    if file_bytes > _MAX_FILE_BYTES:
        raise MocodadError(
            f"{path} has {file_bytes:,} bytes: a label table may have at most {_MAX_FILE_BYTES:,}"
        )
    with open_text(path) as file:
        rows = [
            (line_number, list(map(str.strip, cells)))
            for line_number, cells in read_rows(path, file)
        ]
    for row_index, (line_number, header) in enumerate(rows[:HEADER_SEARCH_ROWS]):
        candidates = _find_candidate_columns(header)
        if not all(candidates.values()) or candidates["start"] == candidates["end"]:
            continue
        location = f"{path}, line {line_number}"
        columns = _select_columns(header, candidates, location)
        unit = _parse_header_unit(header[columns["start"]], header[columns["end"]], location)
        table = _extract_rows(header, columns, rows[row_index + 1 :], location)
        return table, unit or _infer_unit(path, table)
    raise MocodadError(f"{path}: expected a header with the columns clip, start and end")


def _get_words(heading: str) -> set[str]:
    return set(split_words(heading))


def _find_candidate_columns(header: list[str]) -> dict[str, list[int]]:
    """Return, for each required column, the indices that match its most preferred synonym."""
    header_words = [_get_words(heading) for heading in header]
    candidates = {}
    for column, synonyms in _COLUMN_SYNONYMS.items():
        for synonym in synonyms:
            candidates[column] = [
                index for index, words in enumerate(header_words) if synonym in words
            ]
            if candidates[column]:
                break
    bound_indices = candidates["start"] + candidates["end"]
    candidates["clip"] = [index for index in candidates["clip"] if index not in bound_indices]
    return candidates


def _select_columns(
    header: list[str], candidates: dict[str, list[int]], location: str
) -> dict[str, int]:
    """Return each required column's index. An exact heading takes precedence over the others."""
    columns = {}
    for column, indices in candidates.items():
        exact_indices = [
            index for index in indices if _get_words(header[index]) - {"frame"} == {column}
        ]
        best_indices = exact_indices or indices
        if len(best_indices) > 1:
            headings = " and ".join(repr(header[index]) for index in best_indices)
            raise MocodadError(f"{location}: {headings} could each be the {column}: rename one")
        columns[column] = best_indices[0]
    return columns


def _parse_header_unit(start_heading: str, end_heading: str, location: str) -> Unit | None:
    """Return the unit that the two headings name, or None if they name none."""
    words = _get_words(start_heading) | _get_words(end_heading)
    units = [unit for unit, unit_words in _UNIT_WORDS.items() if words & unit_words]
    # A heading such as "h:mm:ss" names a clock format, not a unit.
    has_unsupported_unit = bool(words & _UNSUPPORTED_UNITS) and "ss" not in words
    if len(units) > 1 or has_unsupported_unit:
        raise MocodadError(
            f"{location}: expected start and end in one unit, which is frames or seconds, "
            f"got {start_heading!r} and {end_heading!r}"
        )
    return units[0] if units else None


def _find_optional_column(header: list[str], word: str, ignored_words: set[str]) -> int | None:
    for index, heading in enumerate(header):
        if _get_words(heading) - ignored_words == {word}:
            return index
    return None


def _is_label_heading(heading: str) -> bool:
    words = _get_words(heading)
    return bool(words) and words - {"is"} <= _LABEL_COLUMN_WORDS


def _extract_rows(
    header: list[str], columns: dict[str, int], rows: list[Row], location: str
) -> list[Row]:
    """Reduce `rows` to (clip, start, end, track, kind). A normal row keeps only its clip."""
    label_indices = [index for index, heading in enumerate(header) if _is_label_heading(heading)]
    track_index = _find_optional_column(header, "track", {"id"})
    kind_index = _find_optional_column(header, "kind", {"event", "incident", "of"})
    table = []
    for line_number, cells in rows:
        if any(cells[len(header) :]):
            raise MocodadError(
                f"{location}: line {line_number} has more cells than this header's {len(header)}"
            )
        cells += [""] * (len(header) - len(cells))
        clip_name, start, end = (cells[columns[column]] for column in ("clip", "start", "end"))
        track = "" if track_index is None else cells[track_index]
        kind = "" if kind_index is None else cells[kind_index]
        has_normal_label = any(_NORMAL_LABEL_PATTERN.match(cells[index]) for index in label_indices)
        if has_normal_label or kind.casefold() == "normal":
            start = end = track = kind = ""
        table.append((line_number, [clip_name, start, end, track, kind]))
    return table


def _normalise_number(cell: str, unit: Unit) -> str:
    """Normalise a number's separators: "1,500" is 1500 in frames, but 1.5 in seconds."""
    if unit == "frames" and _THOUSANDS_PATTERN.fullmatch(cell):
        return re.sub(r"\D", "", cell)
    return cell.replace(",", ".").lower()


def _infer_unit(path: Path, rows: list[Row]) -> Unit:
    """Return "seconds" if any bound is fractional or is a time, and otherwise "frames".

    Raise `MocodadError` for an ambiguous bound, such as an integer in a table with clock times.
    """
    # Both hold (line number, cell).
    integer_cells, thousands_cells = [], []
    has_times = False
    for line_number, (_, start, end, _, _) in rows:
        for cell in (start, end):
            text = _normalise_number(cell, "seconds")
            number = _NUMBER_PATTERN.fullmatch(text)
            if _THOUSANDS_PATTERN.fullmatch(cell):
                thousands_cells.append((line_number, cell))
            elif _CLOCK_PATTERN.fullmatch(text) or (number and number["suffix"]):
                has_times = True
            elif number and float(number["value"]) % 1:
                return "seconds"
            elif number and float(number["value"]):
                integer_cells.append((line_number, cell))
    if has_times:
        ambiguous_cells = integer_cells
    elif integer_cells:
        ambiguous_cells = [(line, cell) for line, cell in thousands_cells if "." in cell]
    else:
        ambiguous_cells = thousands_cells
    if ambiguous_cells:
        line_number, cell = ambiguous_cells[0]
        raise MocodadError(
            f"{path}, line {line_number}: {cell} could be a frame or seconds. Name the columns "
            "start_frame and end_frame, or start_seconds and end_seconds"
        )
    return "seconds" if has_times else "frames"


def parse_bound(cell: str, unit: Unit, location: str) -> float:
    """Parse a start or end `cell` as a value in `unit`. `location` prefixes the error message."""
    text = _normalise_number(cell, unit)
    number = _NUMBER_PATTERN.fullmatch(text)
    if unit == "frames":
        if number and not number["suffix"] and float(number["value"]).is_integer():
            return float(number["value"])
        expected = "a frame number, or times throughout"
    else:
        if clock := _CLOCK_PATTERN.fullmatch(text):
            hours, minutes, seconds = (float(group or 0) for group in clock.groups())
            return 3600 * hours + 60 * minutes + seconds
        if number:
            return float(number["value"])
        expected = "a time such as 12.5, 1:23 or 0:01:23"
    raise MocodadError(f"{location}: expected {expected}, got {cell!r}")
