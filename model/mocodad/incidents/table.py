"""The `TrackTable`: all cameras' poses, people and open incidents, as arrays for compiled loops."""

import math
from typing import Annotated, NamedTuple

import numpy as np

from mocodad.compilation import compile_helper
from mocodad.incidents.history import LAGS
from mocodad.incidents.incident import KINDS
from mocodad.incidents.rules import KIND_FLAGS_DTYPE, ZoneRow
from mocodad.incidents.threshold import AdaptiveThreshold
from mocodad.poses.skeleton import JOINT_COUNT, POSE_DTYPE, Doubles, Floats, Indices, Mask, Points
from mocodad.rows import Arena, Rows, Span, create_rows, extend_rows, get_dtype
from mocodad.scoring.stream import PoseColumns, create_pose_log

NONE = -1
"""The value of an unset person number, track key, row index or serial number."""
NO_KIND = len(KINDS)
"""A kind index that is less severe than any kind."""


class CameraRow:
    """A camera at its latest frame. Poses are referenced by serial number."""

    frame: int
    time: float  # NaN before the first frame, and after a restart.
    elapsed_seconds: float  # Since the previous frame, or 0 after a pause.
    first_pose: int  # The first since the last restart.
    end_pose: int
    threshold: float  # With the rules applied.
    window_seconds: float
    next_person_number: int
    sample_time: float  # Of the history's latest sample.
    recognition_time: float  # Of the recogniser's latest run.
    recognition_seconds: float  # The interval before that run.
    is_moving: bool
    progress_time: float  # When the open incidents last reported their progress.
    is_progress_due: bool
    quarter_turns: int
    walking_seconds: Annotated[Doubles, np.dtype((float, 4))]  # By number of quarter turns.
    # A copy of the camera's `Rules`.
    sensitivity: float
    pinned_threshold: float
    kinds: Annotated[Mask, KIND_FLAGS_DTYPE]


class PersonRow:
    """A recently detected person, who stays the same across changes of track ID."""

    number: int
    track: int
    # The last detection.
    seen_time: float
    pose_serial: int
    pose: Annotated[Floats, POSE_DTYPE]
    centre: complex
    length: float  # The body length in pixels.
    allowed: Annotated[Mask, KIND_FLAGS_DTYPE]  # By the rules, at this position.
    velocity: complex  # In body lengths per second.
    velocity_time: float
    shake: float  # The moving average of the change in `velocity` per frame.
    is_in_view: bool  # They are in the history's latest sample.
    # Maintained by `evidence.py`. The scores are NaN if the latest frame has none.
    score: float
    weighted_score: float
    evidence: Annotated[Doubles, np.dtype((float, len(KINDS)))]
    confidence: Annotated[Doubles, np.dtype((float, len(KINDS) - 1))]  # By action kind.
    bending: float  # The latest probability that they are bending on purpose.
    clarity: float  # The visible fraction of the body, from 0 to 1.
    anchors: Annotated[Points, np.dtype((np.complex64, JOINT_COUNT // 2))]
    has_moved: bool
    suppressed_until: float  # The time until which `unusual` gains no evidence.
    start_frame: int
    start_time: float
    peak_frame: int
    peak_time: float
    peak_score: float
    # Maintained by `posture.py`.
    is_down: bool
    down_time: float  # When they were last seen down.
    down_pose: Annotated[Floats, POSE_DTYPE]
    down_centre: complex
    jump_time: float  # When their pose last changed abruptly from `down_pose`.
    upright_seconds: float
    floor_seconds: float  # The evidence that they are on the floor.
    floor_confidence: float
    stumble_time: float  # When their motion last resembled a fall.
    is_resting: bool  # They lay down on purpose, at `rest_centre`.
    rest_centre: complex
    # Inputs of `tracker.py`.
    duplicate_of: int  # The person whose incident this row shares.
    partner_row: int  # The other person, if the recogniser has just found a possible fight.
    opponent_row: int  # The other person, if that fight's incident would be this row's.
    pending_kind: int  # The kind that their evidence raises at this frame, or `NO_KIND`.


class IncidentRow:
    """What changes with each frame in a person's open incident. `kind` is `NO_KIND` without one."""

    kind: int
    onset_seen: bool
    confidence: float
    peak_frame: int
    peak_time: float
    peak_score: float
    end_frame: int
    end_time: float
    is_ending: bool
    is_lost: bool


class People(NamedTuple):
    """The columns of people, sorted by number.

    `histories` (people, ticks) has the serial number of a pose for each tick before the latest.
    """

    rows: Rows[PersonRow]
    incidents: Rows[IncidentRow]
    histories: Indices


class TableArrays(NamedTuple):
    """A `TrackTable` as kernels take it. Each camera has one slot in all arrays and arenas."""

    cameras: Rows[CameraRow]
    thresholds: Rows[AdaptiveThreshold]
    poses: PoseColumns
    pose_spans: Rows[Span]
    people: People
    person_spans: Rows[Span]
    zones: Rows[ZoneRow]
    zone_spans: Rows[Span]


@compile_helper
def get_people(table: TableArrays, slot: int) -> People:
    span, (rows, incidents, histories) = table.person_spans[slot], table.people
    start = span.offset
    end = start + span.end
    return People(rows[start:end], incidents[start:end], histories[start:end])


class TrackTable:
    """The state of any number of cameras. A `Session` holds one slot for as long as it exists.

    Until it holds `pose_count` poses, the table grows without copying them.
    """

    def __init__(self, pose_count: int = 0) -> None:
        self.cameras = create_rows(CameraRow, 0)
        self.thresholds = create_rows(AdaptiveThreshold, 0)
        self.poses, self.zones = create_pose_log(pose_count), Arena(get_dtype(ZoneRow))
        history_dtype = np.dtype((np.int64, LAGS[-1] + 1))
        self.people = Arena(get_dtype(PersonRow), get_dtype(IncidentRow), history_dtype)
        self.free_slots: list[int] = []

    def allocate_slot(self) -> int:
        if not self.free_slots:
            slot_count = 2 * len(self.cameras) + 1
            self.free_slots += reversed(range(len(self.cameras), slot_count))
            self.cameras = extend_rows(self.cameras, slot_count)
            self.thresholds = extend_rows(self.thresholds, slot_count)
        slot = self.free_slots.pop()
        for arena in (self.poses, self.people, self.zones):
            arena.clear_slot(slot)
        self.cameras[slot] = create_rows(CameraRow, 1)[0]
        self.cameras[slot].time = math.nan
        return slot

    def get_arrays(self) -> TableArrays:
        """Return the current arrays, which any allocation or reservation may replace."""
        return TableArrays(
            self.cameras,
            self.thresholds,
            PoseColumns(*self.poses.columns),
            self.poses.spans,
            People(*self.people.columns),
            self.people.spans,
            self.zones.columns[0],
            self.zones.spans,
        )
