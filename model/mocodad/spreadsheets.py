"""Parses hand-written CSV files, and escapes cells for spreadsheet applications."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from mocodad.errors import MocodadError

type Row = tuple[int, list[str]]
"""A row's line number and cells."""

HEADER_SEARCH_ROWS = 50
"""The number of leading rows that are searched for a header."""

_QUOTED_PATTERN = re.compile('"[^"]*"')
_WORD_CHARACTER_PATTERN = re.compile(r"\w")
# In order of preference. The comma is last, since it may be a decimal separator.
_DELIMITERS = "\t;|,"


def read_rows(path: Path, lines: Iterable[str]) -> Iterator[Row]:
    """Yield the non-empty rows of `lines`. The delimiter is inferred from the leading lines."""
    lines = iter(lines)
    leading_lines = list(islice(lines, 4 * HEADER_SEARCH_ROWS))
    delimiter = _infer_delimiter(leading_lines)
    reader = csv.reader(chain(leading_lines, lines), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield reader.line_num, cells
    except csv.Error as error:
        raise MocodadError(f"{path}, line {reader.line_num}: {error}") from None


def _infer_delimiter(lines: Iterable[str]) -> str:
    """Return the first of `_DELIMITERS` that is frequent in `lines`, or else a space.

    A delimiter's frequency is the number of lines that contain it at least twice outside quotes.
    """
    unquoted_lines = [
        _QUOTED_PATTERN.sub("x", line) for line in lines if _WORD_CHARACTER_PATTERN.search(line)
    ]
    frequencies = {
        delimiter: sum(line.count(delimiter) > 1 for line in unquoted_lines)
        for delimiter in _DELIMITERS
    }
    threshold = max(frequencies.values()) / 2
    return next((delimiter for delimiter in _DELIMITERS if frequencies[delimiter] > threshold), " ")


def split_words(heading: str) -> list[str]:
    """Split `heading` into lower-case words: `LWrist_x2` gives l, wrist, x and 2."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", heading)]


def escape_formula(cell: str) -> str:
    """Escape `cell` if it starts like a formula, so that a spreadsheet does not evaluate it."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
