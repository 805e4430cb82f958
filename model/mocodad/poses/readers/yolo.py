"""Ultralytics labels, one file per frame: `class cx cy w h (x y c)×17 [conf] [id]`."""

from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mocodad.errors import MocodadError
from mocodad.poses.mapping import ensure_confidence
from mocodad.poses.readers.detections import Detections
from mocodad.poses.readers.text import get_stem, open_text, split_number
from mocodad.poses.skeleton import JOINT_COUNT
from mocodad.poses.tracking import NO_ID, normalise_track_id

_BOX_COLUMNS = 5
VALUES_PER_JOINT = {
    _BOX_COLUMNS + JOINT_COUNT * value_count + extra_count: value_count
    for value_count in (2, 3)
    for extra_count in range(3)
}
"""The number of values per joint, keyed by column count."""


def read_labels(paths: Sequence[Path]) -> Detections:
    joint_values, frames, extra_rows = array("f"), list[int](), list[list[float]]()
    values_per_joint = 0
    for path in paths:
        frame = split_number(get_stem(path))[1] or 0
        with open_text(path) as file:
            for line_number, line in enumerate(file, 1):
                if not (cells := line.split()):
                    continue
                values_per_joint = values_per_joint or VALUES_PER_JOINT.get(len(cells), 0)
                joints_end = _BOX_COLUMNS + JOINT_COUNT * values_per_joint
                try:
                    if VALUES_PER_JOINT.get(len(cells)) != values_per_joint:
                        raise ValueError(f"found {len(cells)} columns")
                    joint_values.extend(map(float, cells[_BOX_COLUMNS:joints_end]))
                    extra_rows.append(list(map(float, cells[joints_end:])))
                except ValueError as error:
                    raise MocodadError(
                        f"{path}, line {line_number}: "
                        f"expected a class, a box and {JOINT_COUNT} joints; {error}"
                    ) from None
                frames.append(frame)

    # A single extra column is the track ID if all its values are integers, else the box confidence.
    has_confidence = any(len(extras) == 2 or extras[0] % 1 for extras in extra_rows if extras)
    track_ids = [
        normalise_track_id(extras[-1] // 1) if len(extras) > has_confidence else NO_ID
        for extras in extra_rows
    ]
    poses = np.frombuffer(joint_values, np.float32).reshape(-1, JOINT_COUNT, values_per_joint or 3)
    return Detections(
        np.array(frames, np.int64), track_ids, ensure_confidence(poses), first_frame=1
    )
