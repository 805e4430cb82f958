"""Identification of a table's columns, by their headings or otherwise by their order."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Self

from mocodad.errors import MocodadError
from mocodad.formatting import format_names
from mocodad.poses.readers import names
from mocodad.poses.readers.layouts import Cells, find_layout, get_filled_width
from mocodad.poses.skeleton import JOINT_COUNT, JOINT_NAMES
from mocodad.spreadsheets import split_words

_AXES = {"x": 0, "y": 1} | dict.fromkeys(names.CONFIDENCE, 2)
_KNOWN_WORDS = {*names.TRACK, *names.LABELS, *names.TIME, *names.CONFIDENCE}

_JointColumns = dict[tuple[str, ...], dict[int, int]]
"""Maps the words of each joint's name to the column index of each of its axes."""


@dataclass(frozen=True, slots=True)
class TableColumns:
    """Column indices. `joints` has x, y and, if `values_per_joint` is 3, a confidence per joint.

    If `frame` and `time` are both None, the rows are consecutive frames of one person.
    """

    frame: int | None
    track: int | None
    clip: int | None
    joints: list[int]
    values_per_joint: int
    time: int | None = None

    @classmethod
    def from_order(cls, rows: Cells, offset: int = 0, header_width: int | None = None) -> Self:
        """Expect a frame, an optional track ID and the joints, starting at column `offset`."""
        start, values_per_joint, end = find_layout(
            [cells[offset:] for cells in rows], header_width and header_width - offset
        )
        track = offset + 1 if start > 1 else None
        return cls(offset, track, None, list(range(offset + start, offset + end)), values_per_joint)

    @classmethod
    def from_header(cls, header: list[str], rows: Cells) -> Self:
        header = header[: get_filled_width(header)]
        headings = [split_words(cell) for cell in header]
        frame = names.find_index(header, names.FRAME)
        track = names.find_index(header, names.TRACK)
        clip = names.find_index(header, names.CLIP)
        # pandas writes its index as an unnamed first column.
        offset = int(not header[0].strip() or header[0].startswith("Unnamed"))
        columns_by_joint = _group_joint_columns(headings)
        if len(columns_by_joint) < JOINT_COUNT / 2:
            if frame not in (None, offset) or track not in (None, offset + 1):
                raise MocodadError("expected an x and a y column for each joint, such as nose_x")
            return cls.from_order(rows, offset, len(header))

        joints = _sort_joints(columns_by_joint)
        values_per_joint = 3 if any(2 in axes for axes in joints) else 2
        if any(len(axes) < values_per_joint for axes in joints):
            raise MocodadError("expected a confidence column for every joint, or for none")
        joint_columns = [axes[axis] for axes in joints for axis in range(values_per_joint)]
        other_headings = [
            "" if column in joint_columns else cell for column, cell in enumerate(header)
        ]
        if values_per_joint == 2:
            _reject_unknown_joint_values(other_headings, [headings[axes[0]] for axes in joints])

        time = names.find_index(other_headings, names.TIME)
        if time is None and frame is None:
            leading_headings = headings[offset : min(joint_columns)]
            leading_words = {word for heading in leading_headings for word in heading}
            if len(leading_headings) == 2 and leading_words.isdisjoint(_KNOWN_WORDS):
                frame, track = offset, offset + 1  # Headings in another language.
            elif track is not None or not leading_words <= {*names.LABELS}:
                raise MocodadError("expected a column named frame or time")
        return cls(frame, track, clip, joint_columns, values_per_joint, time)


def _reject_unknown_joint_values(other_headings: list[str], x_headings: list[list[str]]) -> None:
    """Raise if every joint has a column of unknown meaning, such as `nose_quality`."""
    joint_names = {_remove_word(heading, "x") for heading in x_headings}
    value_name_counts = Counter(
        word
        for heading in map(split_words, other_headings)
        for word in heading
        if _remove_word(heading, word) in joint_names
    )
    for value_name, count in value_name_counts.items():
        if count >= len(x_headings) and value_name not in (*names.DEPTH, *names.LABELS):
            raise names.make_unknown_value_error(value_name)


def _remove_word(heading: list[str], removed_word: str) -> tuple[str, ...]:
    return tuple(word for word in heading if word != removed_word)


def _group_joint_columns(headings: list[list[str]]) -> _JointColumns:
    joints: _JointColumns = defaultdict(dict)
    occurrences: Counter[tuple[object, ...]] = Counter()
    for column, heading in enumerate(headings):
        axis_words = [word for word in heading if word in _AXES]
        if not axis_words:
            continue
        axis_word = next((word for word in axis_words if _AXES[word] < 2), axis_words[-1])
        name = _remove_word(heading, axis_word)
        # Bare headings (x, y, x, y, …) are numbered by occurrence.
        joint_key = name or (str(occurrences[name, axis_word]),)
        joints[joint_key][_AXES[axis_word]] = column
        occurrences[name, axis_word] += 1
    return {name: axes for name, axes in joints.items() if {0, 1} <= axes.keys()}


def _sort_joints(joints: _JointColumns) -> list[dict[int, int]]:
    """Return named joints in COCO order, or otherwise the largest numbered series in its order."""
    indices = names.find_coco_indices([" ".join(name) for name in joints])
    missing_names = [
        name for name, index in zip(JOINT_NAMES, indices, strict=True) if index is None
    ]
    if not missing_names:
        all_axes = [*joints.values()]
        return [all_axes[index] for index in indices if index is not None]

    series_by_words: dict[frozenset[str], dict[int, dict[int, int]]] = defaultdict(dict)
    for name, axes in joints.items():
        numbers = [word for word in name if word.isdecimal()]
        if len(numbers) == 1:
            series_by_words[frozenset(name) - {*numbers}][int(numbers[0])] = axes
    series = max(series_by_words.values(), key=len, default={})
    if len(missing_names) < JOINT_COUNT or not series:
        raise MocodadError(
            f"the joint columns cannot be mapped to COCO-17: missing {format_names(missing_names)}"
        )
    return [series[number] for number in sorted(series)]
