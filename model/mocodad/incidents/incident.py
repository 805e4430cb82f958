"""An incident: one person's abnormal episode, from when it is raised until it ends."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from mocodad.poses.skeleton import FrameTimestamp

type Kind = Literal["fall", "fight", "running", "unusual"]
type EndReason = Literal["recovered", "lost", "camera_offline", "restarted"]

KINDS: tuple[Kind, ...] = get_args(Kind.__value__)
"""In descending order of severity. An open incident changes only to a more severe kind."""
FALL, FIGHT, RUNNING, UNUSUAL = range(len(KINDS))


class Position(NamedTuple):
    """A person's centre and body length, in pixels."""

    x: float
    y: float
    body_length: float

    def is_near(self, other: Position) -> bool:
        distance = math.hypot(self.x - other.x, self.y - other.y)
        return distance < max(self.body_length, other.body_length) / 2


@dataclass(slots=True)
class TrackedIncident:
    """An incident as the tracker sees it, in a camera's frames and time.

    Attributes:
        person: The person number, which is stable across track ID changes.
        track: The track ID when the incident was raised.
        end: The last abnormal frame so far.
        zone: The name of the person's zone when `kind` was set.
        confidence: The recogniser's highest probability of `kind` so far. None for `unusual`.
        onset_seen: False for a fall in which the person was found on the floor.
        other_person: The person number of the second person in a fight.
        position: Where the person was when `kind` was set.
    """

    person: int
    track: str
    kind: Kind
    threshold: float
    peak_score: float
    start: FrameTimestamp
    peak: FrameTimestamp
    end: FrameTimestamp
    end_reason: EndReason | None = None
    zone: str | None = None
    confidence: float | None = None
    onset_seen: bool = True
    other_person: int | None = None
    position: Position | None = None
