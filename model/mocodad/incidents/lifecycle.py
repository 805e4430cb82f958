"""Decides at each frame which incidents are raised, which continue, and which end.

Only frame times are used, never the wall clock, so the same frames always give the same incidents.
`tracker.py` then handles the few that start or end.
"""

import numpy as np

from mocodad.compilation import compile_helper, compile_kernel
from mocodad.incidents.evidence import EVIDENCE_THRESHOLDS, has_sufficient_evidence
from mocodad.incidents.incident import FALL, FIGHT, UNUSUAL
from mocodad.incidents.people import RETENTION_SECONDS, evict_absent
from mocodad.incidents.posture import is_rise_observed, revert_to_down_pose, set_down
from mocodad.incidents.table import (
    NO_KIND,
    NONE,
    CameraRow,
    IncidentRow,
    People,
    PersonRow,
    TableArrays,
    get_people,
)
from mocodad.incidents.threshold import AdaptiveThreshold, is_high_score, record_frame
from mocodad.poses.skeleton import Indices, Mask
from mocodad.rows import Rows

# An incident other than a fall ends this long after its last abnormal frame.
_END_TIMEOUT_SECONDS = 2.0
# A fall ends when the person is upright again, or has been out of view for this long.
_FALL_ABSENCE_TIMEOUT_SECONDS = 35.0
# The frame time between reports of an open incident's progress.
_PROGRESS_INTERVAL_SECONDS = 1.0


@compile_helper
def find_incident_row(people: Rows[PersonRow], row: int) -> int:
    """Return the row of the person whom this row duplicates, or else `row`."""
    if people[row].duplicate_of != NONE:
        for other_row in range(len(people)):
            if people[other_row].number == people[row].duplicate_of:
                return other_row
    return row


@compile_kernel
def find_pending_kinds(table: TableArrays, slots: Indices) -> Mask:
    """Set each person's `pending_kind`, and return which slots have any."""
    has_pending = np.zeros(len(slots), np.bool_)
    for index, slot in enumerate(slots):
        camera, people = table.cameras[slot], get_people(table, slot)
        _assign_fights(camera, people)
        for row, person in enumerate(people.rows):
            kind = FALL
            while kind < NO_KIND and not (
                has_sufficient_evidence(person, camera, kind)
                and (kind != FIGHT or person.opponent_row != NONE)
            ):
                kind += 1
            if kind == FALL:
                set_down(person)
            is_pending = kind < people.incidents[find_incident_row(people.rows, row)].kind
            person.pending_kind = kind if is_pending else NO_KIND
            has_pending[index] |= is_pending
    return has_pending


@compile_helper
def _assign_fights(camera: CameraRow, people: People) -> None:
    """Set `opponent_row` for the one person in each pair to whom its incident would belong."""
    for person in people.rows:
        person.opponent_row = NONE
    for row, person in enumerate(people.rows):
        partner_row, person.partner_row = person.partner_row, NONE
        if partner_row == NONE:
            continue
        if _rank_fighter(camera, people, row) >= _rank_fighter(camera, people, partner_row):
            person.opponent_row = partner_row
        else:
            people.rows[partner_row].opponent_row = row


@compile_helper
def _rank_fighter(camera: CameraRow, people: People, row: int) -> tuple[bool, bool, bool, float]:
    person, kind = people.rows[row], people.incidents[find_incident_row(people.rows, row)].kind
    has_evidence = has_sufficient_evidence(person, camera, FIGHT)
    return kind == FIGHT, kind != FALL, has_evidence, person.peak_score


@compile_kernel
def finish_frames(table: TableArrays, slots: Indices) -> tuple[Mask, Mask, Mask]:
    """Extend the open incidents, adapt the thresholds, and drop absent people.

    Return which slots have an incident that ends or reports its progress, which cameras are moving,
    and which are not upright.
    """
    has_updates, is_moving, is_rotated = np.zeros((3, len(slots)), np.bool_)
    for index, slot in enumerate(slots):
        camera, people = table.cameras[slot], get_people(table, slot)
        has_incident = False
        for row, incident in enumerate(people.incidents):
            if incident.kind != NO_KIND:
                _update_incident(incident, people.rows[row], camera)
                has_incident = True
                has_updates[index] |= incident.is_ending
        progress_seconds = abs(camera.time - camera.progress_time)
        camera.is_progress_due = has_incident and progress_seconds >= _PROGRESS_INTERVAL_SECONDS
        if camera.is_progress_due or not has_incident:
            camera.progress_time = camera.time
        has_updates[index] |= camera.is_progress_due
        is_moving[index], is_rotated[index] = camera.is_moving, camera.quarter_turns != 0
        if not (has_incident or is_moving[index] or is_rotated[index] or camera.pinned_threshold):
            _adapt_threshold(table.thresholds[slot], people.rows, camera.elapsed_seconds)
        table.person_spans[slot].end = evict_absent(people, camera.time, RETENTION_SECONDS)
    return has_updates, is_moving, is_rotated


@compile_helper
def get_confidence(person: PersonRow, incident: IncidentRow) -> float:
    """Return the recogniser's latest probability of the incident's kind."""
    if incident.kind == UNUSUAL:
        return 0
    return person.confidence[incident.kind] if incident.onset_seen else person.floor_confidence


@compile_helper
def _update_incident(incident: IncidentRow, person: PersonRow, camera: CameraRow) -> None:
    is_abnormal = person.score > incident.peak_score
    if is_abnormal:
        incident.peak_frame, incident.peak_time = camera.frame, camera.time
        incident.peak_score = person.score
    incident.confidence = max(incident.confidence, get_confidence(person, incident))
    absent_seconds, kind = camera.time - person.seen_time, incident.kind
    if kind == FALL:
        if not (person.is_down or is_rise_observed(person)):
            revert_to_down_pose(person)
        elif not (absent_seconds or person.upright_seconds):
            is_abnormal = True
        incident.is_lost = absent_seconds > _FALL_ABSENCE_TIMEOUT_SECONDS
        incident.is_ending = incident.is_lost or not person.is_down
    else:
        is_active = kind != UNUSUAL and person.evidence[kind] > EVIDENCE_THRESHOLDS[kind] / 2
        is_unusual = person.weighted_score > camera.threshold and person.evidence[UNUSUAL] > 0
        # Someone who may be on the floor has not recovered, and may yet raise a fall.
        is_abnormal |= not absent_seconds and (is_active or is_unusual or person.floor_seconds > 0)
        incident.is_lost = absent_seconds > _END_TIMEOUT_SECONDS / 2
        has_timed_out = camera.time - incident.end_time > _END_TIMEOUT_SECONDS
        incident.is_ending = has_timed_out and not is_abnormal
    if is_abnormal:
        incident.end_frame, incident.end_time = camera.frame, camera.time


@compile_helper
def _adapt_threshold(
    threshold: AdaptiveThreshold, people: Rows[PersonRow], elapsed_seconds: float
) -> None:
    scored_count, high_count = 0, 0
    for person in people:
        if person.has_moved and person.weighted_score >= 0:
            scored_count += 1
            high_count += is_high_score(threshold, person.weighted_score)
    if scored_count:
        record_frame(threshold, high_count / scored_count, elapsed_seconds)
