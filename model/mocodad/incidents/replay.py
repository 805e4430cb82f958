"""Selects the poses that are saved with an incident: its onset, its peak and any change of kind."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mocodad.incidents.incident import TrackedIncident
from mocodad.poses.skeleton import Floats
from mocodad.scoring.stream import LOG_SECONDS, PoseColumns

# How much is saved before a start or a peak, after a start, and after a peak.
_PRE_ROLL_SECONDS = 2.0
_START_POST_ROLL_SECONDS = 10.0
_PEAK_POST_ROLL_SECONDS = 1.0
# The minimum interval between saved frames. Streams above 33 fps are subsampled.
_MIN_INTERVAL_SECONDS = 0.03

MAX_BACKDATING_SECONDS = LOG_SECONDS - _PRE_ROLL_SECONDS
"""An incident starts no more than this long before it is raised, so the log has its pre-roll."""


class ReplayPose(NamedTuple):
    """`other_keypoints` are those of the second person in a fight, if they are in view."""

    frame: int
    time: float
    score: float | None
    keypoints: Floats
    other_keypoints: Floats | None = None


def _select_poses(
    poses: PoseColumns, incident: TrackedIncident, start_time: float, end_time: float
) -> list[ReplayPose]:
    """Return the poses of the incident's person in the interval (`start_time`, `end_time`].

    They are subsampled to `_MIN_INTERVAL_SECONDS`, but the start and peak are always kept.
    """
    first, end = poses.links["time"].searchsorted([start_time, end_time], side="right")
    keypoints, links, rows = (
        poses.keypoints[first:end],
        poses.links[first:end],
        poses.rows[first:end],
    )
    other_indices = np.flatnonzero(rows["person"] == incident.other_person)
    other_poses = dict(zip(rows["frame"][other_indices], keypoints[other_indices], strict=True))
    (indices,) = np.nonzero(rows["person"] == incident.person)
    numbers, times, scores = rows["frame"], links["time"], rows["live_score"]
    columns = [column[indices].tolist() for column in (numbers, times, scores)]
    selected, previous_time = [], start_time
    for number, time, score, pose in zip(*columns, keypoints[indices], strict=True):
        is_due = time - previous_time >= _MIN_INTERVAL_SECONDS
        if is_due or number in (incident.start.number, incident.peak.number):
            live_score = score if score >= 0 else None
            selected.append(ReplayPose(number, time, live_score, pose, other_poses.get(number)))
            previous_time = time
    return selected


@dataclass(slots=True)
class Replay:
    """The progress of saving an incident's replay.

    Attributes:
        end: The time of the last saved frame.
        limit: The time at which saving stops. A later peak is saved as a separate segment.
        count: The number of saved frames.
    """

    end: float
    limit: float
    count: int = 0

    @classmethod
    def from_start_time(cls, time: float) -> Replay:
        return cls(
            time - _PRE_ROLL_SECONDS - _MIN_INTERVAL_SECONDS, time + _START_POST_ROLL_SECONDS
        )

    def include_time(self, time: float) -> None:
        """Extend the replay to cover the frames around `time`, as for the start of an incident.

        Frames that are saved already are saved again, since they may now have a second person.
        """
        extension = self.from_start_time(time - _PRE_ROLL_SECONDS)
        self.end = min(self.end, extension.end) if self.limit >= extension.end else extension.end
        self.limit = max(self.limit, extension.limit)

    def collect_segments(
        self, incident: TrackedIncident, recent_poses: PoseColumns, now: float
    ) -> dict[str, list[ReplayPose]]:
        """Return the unsaved segments by name, and advance `end` and `count` past them.

        A segment overwrites an earlier one of the same name.
        """
        segments = {}
        if poses := _select_poses(recent_poses, incident, self.end, self.limit):
            segments[f"{self.count:04}"] = poses
            self.end = poses[-1].time
            self.count += len(poses)
        peak_time = incident.peak.time
        if peak_time > self.limit and peak_time >= now - MAX_BACKDATING_SECONDS:
            interval = peak_time - _PRE_ROLL_SECONDS, peak_time + _PEAK_POST_ROLL_SECONDS
            segments["peak"] = _select_poses(recent_poses, incident, *interval)
        return segments
