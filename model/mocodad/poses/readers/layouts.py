"""Inference of the joint columns of a table that does not name them, from its width and values."""

from math import isnan
from statistics import median_high
from typing import NamedTuple

from mocodad.errors import MocodadError
from mocodad.poses.mapping import JOINT_COUNTS
from mocodad.poses.skeleton import JOINT_COUNT

type Cells = list[list[str]]

# The upper bound of confidences and COCO visibility flags. Pixel coordinates exceed it.
_MAX_CONFIDENCE = 2
_SAMPLE_ROWS = 10


class TableLayout(NamedTuple):
    """The joints occupy columns `start` to `end` (exclusive), after the frame and any track ID."""

    start: int
    values_per_joint: int
    end: int


def get_filled_width(cells: list[str]) -> int:
    """Return the number of cells, excluding trailing empty ones."""
    return next((width for width in range(len(cells), 0, -1) if cells[width - 1].strip()), 0)


def find_layout(rows: Cells, header_width: int | None) -> TableLayout:
    """Return the only layout that fits `rows`, or raise.

    Trailing empty cells are missing joints or a spreadsheet's padding. Without a `header_width`,
    the layout may therefore end at any of them.
    """
    width = header_width or median_high(map(len, rows))
    filled_width = header_width or max(
        get_filled_width(cells) for cells in rows if len(cells) == width
    )
    layouts = []
    for start, values_per_joint in _find_candidates(rows, filled_width):
        # Pairs with no track ID are accepted only for the paper's 17 joints. Any other count is
        # indistinguishable from a track ID and an extra column.
        joint_counts = [JOINT_COUNT] if (start, values_per_joint) == (1, 2) else JOINT_COUNTS
        for joint_count in joint_counts:
            end = start + values_per_joint * joint_count
            # Whole joints may be empty, and so may the last filled joint's confidence.
            is_aligned = (end - filled_width) % values_per_joint in (0, values_per_joint - 2)
            if filled_width <= end <= width and is_aligned:
                layouts.append(TableLayout(start, values_per_joint, end))
    matches = [layout for layout in layouts if layout.end in (filled_width, width)] or layouts
    if not matches:
        raise MocodadError(
            f"found {filled_width} columns: expected a frame, an optional track ID, and x, y and "
            "an optional confidence for each joint of a supported skeleton"
        )
    if len(matches) > 1:
        raise MocodadError(
            f"{filled_width} filled columns of {width} fit two skeletons: add a header"
        )
    return matches[0]


def _find_candidates(rows: Cells, filled_width: int) -> list[tuple[int, int]]:
    """Return the (start, values_per_joint) pairs that are consistent with the values in `rows`."""
    sample = rows[:: 1 + len(rows) // _SAMPLE_ROWS]
    columns = [_parse_column(sample, index) for index in range(min(filled_width, 3 * JOINT_COUNT))]
    magnitudes = {
        index: max(map(abs, values)) for index, values in enumerate(columns) if any(values)
    }
    for start in (1, 2):
        fits_triples = [
            (magnitude <= _MAX_CONFIDENCE) == ((index - start) % 3 == 2)
            for index, magnitude in magnitudes.items()
            if index >= start
        ]
        if sum(fits_triples) > 0.9 * len(fits_triples):
            return [(start, 3)]
    if len(columns) > 1 and any(value % 1 for value in columns[1]):  # Track IDs are integers.
        return [(1, 2), (1, 3)]
    return [(1, 2), (2, 2), (2, 3)]


def _parse_column(rows: Cells, index: int) -> list[float]:
    """Return the numbers in column `index`, skipping NaN and cells that do not parse."""
    values = []
    for cells in rows:
        try:
            value = float(cells[index].replace(",", "."))
        except IndexError, ValueError:
            continue
        if not isnan(value):
            values.append(value)
    return values
