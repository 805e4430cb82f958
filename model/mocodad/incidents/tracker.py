"""Starts, upgrades and ends one camera's incidents, at the frames that `lifecycle.py` selects."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import compress
from typing import Literal, NamedTuple

import numpy as np

from mocodad.incidents.evidence import RECOGNITION_DELAY_SECONDS, is_fall_observed
from mocodad.incidents.incident import (
    FALL,
    FIGHT,
    KINDS,
    UNUSUAL,
    EndReason,
    Position,
    TrackedIncident,
)
from mocodad.incidents.lifecycle import find_incident_row, get_confidence
from mocodad.incidents.posture import is_descent_observed, set_down
from mocodad.incidents.recognition import gather_histories
from mocodad.incidents.reflections import find_reflections
from mocodad.incidents.replay import MAX_BACKDATING_SECONDS, Replay, ReplayPose
from mocodad.incidents.rules import Rules
from mocodad.incidents.table import NO_KIND, NONE, PersonRow, TableArrays, get_people
from mocodad.poses.geometry import compute_joint_distance
from mocodad.poses.skeleton import Floats, FrameTimestamp
from mocodad.scoring.stream import LOG_SECONDS, PoseColumns

type ChangeType = Literal["started", "updated", "ended", "continued"]
type OpenIncidents = dict[int, tuple[TrackedIncident, Replay]]
"""Each open incident as of its last update, and its replay's progress, by person number."""

# A fall is the same as an open one if their joints are this near on average. The second limit
# applies to someone who is found on the floor while the earlier person is out of view.
_SAME_POSE_BODY_LENGTHS = 0.15
_FOUND_AGAIN_BODY_LENGTHS = 0.6
# An older incident is not a reflection: two people who lie still can mirror each other by chance.
_MAX_REFLECTION_DELAY_SECONDS = 10.0


class IncidentUpdate(NamedTuple):
    """A change to an incident, the incident after it, and its new replay segments by name."""

    change_type: ChangeType
    incident: TrackedIncident
    replay_segments: dict[str, list[ReplayPose]]


class IncidentTracker:
    """A view of one camera at its latest frame, which is valid until the table next changes."""

    def __init__(self, table: TableArrays, slot: int, incidents: OpenIncidents) -> None:
        self._table, self._slot, self._incidents = table, slot, incidents
        self._camera = camera = table.cameras[slot]
        self._people, self._incident_rows, _ = get_people(table, slot)
        self._now = FrameTimestamp(int(camera.frame), float(camera.time))

    @cached_property
    def _recent_poses(self) -> PoseColumns:
        """The last `LOG_SECONDS` of poses. The log may also have earlier and later ones."""
        span, poses = self._table.pose_spans[self._slot], self._table.poses
        start = span.offset + max(span.start, self._camera.first_pose)
        end = span.offset + self._camera.end_pose
        start += int(poses.links["time"][start:end].searchsorted(self._now.time - LOG_SECONDS))
        return PoseColumns._make(column[start:end] for column in poses)

    @cached_property
    def _histories(self) -> Floats:
        return gather_histories(self._table, np.array([self._slot]))[0]

    def _find_row(self, person_number: int) -> int:
        return int(self._people["number"].searchsorted(person_number))

    def raise_incidents(self, rules: Rules, track_keys: dict[str, int]) -> Iterator[IncidentUpdate]:
        """Start an incident for each `pending_kind`, or upgrade an open one to that kind."""
        for pending_row in np.flatnonzero(self._people["pending_kind"] != NO_KIND).tolist():
            person = self._people[pending_row]
            kind = int(person.pending_kind)
            if kind == NO_KIND:
                continue  # An earlier row's track has been transferred to this one.
            row = self._resolve_incident_row(pending_row, kind)
            state, number = self._incident_rows[row], int(self._people[row].number)
            if kind >= state.kind:
                continue
            is_new = state.kind == NO_KIND
            if is_new:
                track_id = next((id_ for id_, key in track_keys.items() if key == person.track), "")
                self._create_incident(row, kind, track_id)
            state.kind, state.onset_seen = kind, kind != FALL or is_fall_observed(person)
            state.confidence = get_confidence(person, state)
            state.end_frame, state.end_time = self._now
            incident, replay = self._incidents[number]
            centre = complex(person.centre)
            incident.position = Position(centre.real, centre.imag, float(person.length))
            incident.zone = rules.find_zone_name(person.pose)
            if kind == FIGHT:
                incident.other_person = int(self._people[person.opponent_row].number)
            if kind == FALL:  # The incident may be that of this row's reflection.
                set_down(self._people[row])
            if not is_new:
                replay.include_time(self._now.time)
            yield self._build_update("started" if is_new else "updated", number)

    def _resolve_incident_row(self, row: int, kind: int) -> int:
        """Return the row whose incident this row's evidence of `kind` belongs to.

        It may be that of a reflection, of a second detection of one body, or of a fallen person
        whose track has broken.
        """
        person, open_kind = self._people[row], self._incident_rows[row].kind
        if open_kind <= kind or person.duplicate_of != NONE:
            return find_incident_row(self._people, row)
        kinds = self._incident_rows["kind"]
        is_candidate = kinds != NO_KIND if open_kind == NO_KIND else kinds == kind
        candidates = np.flatnonzero(is_candidate).tolist()
        for other_row in candidates if kind == FALL else ():
            if kinds[other_row] == FALL and self._attach_to_same_fall(row, other_row):
                return int(other_row)
        return self._attach_to_reflection(row, candidates)

    def _attach_to_same_fall(self, row: int, fallen_row: int) -> bool:
        """Link the two rows if the fallen person has this row's pose. Return whether they do."""
        person, fallen = self._people[row], self._people[fallen_row]
        is_hidden = fallen.seen_time < person.seen_time
        if is_hidden and is_descent_observed(person, self._histories[row]):
            return False  # Another person has fallen at the same position.
        is_found_again = is_hidden and not is_fall_observed(person)
        limit = _FOUND_AGAIN_BODY_LENGTHS if is_found_again else _SAME_POSE_BODY_LENGTHS
        max_distance = limit * max(person.length, fallen.length)
        if compute_joint_distance(person.pose, fallen.pose) >= max_distance:
            return False
        if is_hidden:  # The fallen person continues with this row's track and state.
            fallen_number = fallen.number
            self._people[fallen_row] = person
            fallen.number, fallen.pending_kind = fallen_number, NO_KIND
            person.track, person.is_down, person.allowed[:] = NONE, False, False
            person.evidence[:] = person.floor_seconds = 0
        else:
            person.duplicate_of = fallen.number
        return True

    def _attach_to_reflection(self, row: int, candidates: list[int]) -> int:
        """Return the row among `candidates` that mirrors this one and link them, or else `row`."""
        person = self._people[row]
        min_start_time = person.seen_time - _MAX_REFLECTION_DELAY_SECONDS
        candidates = [
            other_row
            for other_row in candidates
            if self._incidents[self._people[other_row].number][0].start.time > min_start_time
        ]
        if candidates:
            is_reflection = find_reflections(self._histories[row], self._histories[candidates])
            for other_row in compress(candidates, is_reflection):
                person.duplicate_of = self._people[other_row].number
                return other_row
        return row

    def _create_incident(self, row: int, kind: int, track_id: str) -> None:
        person, state = self._people[row], self._incident_rows[row]
        start = self._find_start(person, kind)
        peak = FrameTimestamp(person.peak_frame, person.peak_time)
        state.peak_frame, state.peak_time = peak if peak.time >= start.time else start
        state.peak_score, state.is_ending = person.peak_score, False
        number, threshold = int(person.number), float(self._camera.threshold)
        incident = TrackedIncident(number, track_id, KINDS[kind], threshold, 0, start, start, start)
        self._incidents[number] = incident, Replay.from_start_time(start.time)

    def _find_start(self, person: PersonRow, kind: int) -> FrameTimestamp:
        start = FrameTimestamp(int(person.start_frame), float(person.start_time))
        min_time = self._now.time - MAX_BACKDATING_SECONDS
        if kind == FALL and not is_fall_observed(person):
            return self._find_first_appearance(person, min_time) or self._now
        if kind != UNUSUAL:
            onset_time = self._now.time - RECOGNITION_DELAY_SECONDS[kind]
            if start.time > onset_time:
                return self._find_first_appearance(person, onset_time) or start
        if start.time < min_time:
            return self._find_first_appearance(person, min_time) or self._now
        return start

    def _find_first_appearance(self, person: PersonRow, since: float) -> FrameTimestamp | None:
        _, links, rows, _ = self._recent_poses
        for index in np.flatnonzero((rows["person"] == person.number) & (links["time"] >= since)):
            return FrameTimestamp(int(rows[index].frame), float(links[index].time))
        return None

    def report_incidents(self) -> Iterator[IncidentUpdate]:
        """End the incidents that are ending, and report the others' progress if that is due."""
        for number in list(self._incidents):
            state = self._incident_rows[self._find_row(number)]
            if state.is_ending:
                yield self._end_incident(number, "lost" if state.is_lost else "recovered")
            elif self._camera.is_progress_due:
                yield self._build_update("continued", number)

    def preview_incidents(self) -> list[IncidentUpdate]:
        """Return the open incidents as they are now. Later updates overwrite their segments."""
        copies = {
            number: (replace(incident), replace(replay))
            for number, (incident, replay) in self._incidents.items()
        }
        tracker = IncidentTracker(self._table, self._slot, copies)
        return [tracker._build_update("continued", number) for number in copies]

    def interrupt_incidents(self, *, should_keep_falls: bool) -> list[IncidentUpdate]:
        return [
            self._end_incident(number, "restarted")
            for number, (incident, _) in list(self._incidents.items())
            if not (should_keep_falls and incident.kind == "fall")
        ]

    def _end_incident(self, number: int, reason: EndReason) -> IncidentUpdate:
        self._incidents[number][0].end_reason = reason
        update, row = self._build_update("ended", number), self._find_row(number)
        person, self._incident_rows[row].kind = self._people[row], NO_KIND
        person.evidence[:] = person.peak_score = person.floor_seconds = 0
        self._people["duplicate_of"][self._people["duplicate_of"] == number] = NONE
        del self._incidents[number]
        return update

    def _build_update(self, change_type: ChangeType, number: int) -> IncidentUpdate:
        """Copy the incident's row into it, and collect its replay's unsaved segments."""
        incident, replay = self._incidents[number]
        state = self._incident_rows[self._find_row(number)]
        incident.kind, incident.onset_seen = KINDS[state.kind], bool(state.onset_seen)
        incident.confidence = None if state.kind == UNUSUAL else round(float(state.confidence), 3)
        incident.peak = FrameTimestamp(int(state.peak_frame), float(state.peak_time))
        incident.end = FrameTimestamp(int(state.end_frame), float(state.end_time))
        incident.peak_score = float(state.peak_score)
        segments = replay.collect_segments(incident, self._recent_poses, self._now.time)
        return IncidentUpdate(change_type, replace(incident), segments)
