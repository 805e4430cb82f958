"""Assigns a camera's poses to its people, who stay the same across changes of track ID."""

import math

import numpy as np

from mocodad.compilation import compile_helper
from mocodad.incidents.table import NO_KIND, NONE, People, PersonRow, TableArrays, get_people
from mocodad.options import DEFAULT_FPS
from mocodad.poses.geometry import (
    compute_joint_distance,
    compute_mean_displacement,
    compute_norm,
    copy_pose,
)
from mocodad.poses.links import Link
from mocodad.poses.skeleton import Floats, Indices
from mocodad.poses.tracking import is_jump
from mocodad.rows import Rows, create_rows

RETENTION_SECONDS = 2.0
"""For how long people who are out of view are retained."""
JUMP_BODY_LENGTHS = 0.25
"""If the joints move further between two detections, on average, the person may be another."""

_MAX_ABSENT_PEOPLE = 1000
# Someone last seen on the floor is retained until that raises a fall. A sleeper is often hidden by
# bedding, and must still be known as resting when they reappear.
_FLOOR_RETENTION_SECONDS = 5.0
_RESTING_RETENTION_SECONDS = 12 * 3600
# A new track matches an absent person if its joints are within a radius of their last pose. The
# radius grows by one body length per second of absence, unless the person was down.
_MIN_MATCH_RADIUS_BODY_LENGTHS = 0.3
_MAX_MATCH_RADIUS_BODY_LENGTHS = 0.8
_SHAKE_TIME_CONSTANT_SECONDS = 0.25

_NEW_PERSON = create_rows(PersonRow, 1)
_NEW_PERSON["clarity"], _NEW_PERSON["anchors"] = 1, math.nan
for _name in ("duplicate_of", "partner_row", "opponent_row"):
    _NEW_PERSON[_name] = NONE
for _name in ("suppressed_until", "peak_time", "jump_time", "down_time", "stumble_time"):
    _NEW_PERSON[_name] = -math.inf


@compile_helper
def assign_people(table: TableArrays, slot: int, first_index: int, pose_count: int) -> Indices:
    """Return the person's row for each pose of a frame, adding rows for new people."""
    people, end_index = get_people(table, slot).rows, first_index + pose_count
    links, pose_rows = table.poses.links[first_index:end_index], table.poses.rows[first_index:]
    person_rows, new_count = np.empty(pose_count, np.int64), 0
    for pose in range(pose_count):
        person_rows[pose] = _find_track(people, pose_rows[pose].track, links[pose])
        new_count += person_rows[pose] == NONE
    if new_count:
        _match_absent_people(people, links, table.poses.keypoints[first_index:], person_rows)
        for pose in range(pose_count):
            if person_rows[pose] == NONE:
                person_rows[pose] = _add_person(table, slot)
    return person_rows


@compile_helper
def _find_track(people: Rows[PersonRow], track: int, link: Link) -> int:
    """Return the row of the track's person. A track that jumps elsewhere is detached from them."""
    for row in range(len(people)):
        person = people[row]
        if person.track == track:
            seconds = min(link.time - person.seen_time, RETENTION_SECONDS / 4)
            if not is_jump(link.centre - person.centre, max(person.length, link.length), seconds):
                return row
            person.track = NONE
    return NONE


@compile_helper
def _match_absent_people(
    people: Rows[PersonRow], links: Rows[Link], keypoints: Floats, person_rows: Indices
) -> None:
    """Give each pose without a row that of a nearby absent person, in ascending order of cost."""
    is_taken = np.zeros(len(people), np.bool_)
    for row in person_rows:
        if row != NONE:
            is_taken[row] = True
    # Each unmatched pose's cheapest person. An entry is renewed once another pose takes them.
    costs, candidates = np.zeros(len(links)), np.full(len(links), NONE)
    while True:
        best_pose = NONE
        for pose in range(len(links)):
            if person_rows[pose] != NONE or costs[pose] >= 1:
                continue
            if candidates[pose] == NONE or is_taken[candidates[pose]]:
                costs[pose] = 1
                for row in range(len(people)):
                    if not is_taken[row]:
                        cost = _compute_match_cost(people[row], links[pose], keypoints[pose])
                        if cost < costs[pose]:
                            costs[pose], candidates[pose] = cost, row
            if costs[pose] < (1 if best_pose == NONE else costs[best_pose]):
                best_pose = pose
        if best_pose == NONE:
            return
        person_rows[best_pose] = candidates[best_pose]
        is_taken[candidates[best_pose]] = True


@compile_helper
def _compute_match_cost(person: PersonRow, link: Link, pose: Floats) -> float:
    """Return the distance from the person's last pose, as a fraction of the match radius."""
    growth = 0 if person.is_down or person.is_resting else link.time - person.seen_time
    radius = min(_MIN_MATCH_RADIUS_BODY_LENGTHS + growth, _MAX_MATCH_RADIUS_BODY_LENGTHS)
    radius *= max(link.length, person.length)
    if compute_norm(link.centre - person.centre) >= 2 * radius:
        return math.inf
    return compute_joint_distance(pose, person.pose) / radius


@compile_helper
def _add_person(table: TableArrays, slot: int) -> int:
    camera, span, people = table.cameras[slot], table.person_spans[slot], table.people
    index = span.offset + span.end
    people.rows[index] = _NEW_PERSON[0]
    people.rows[index].number = camera.next_person_number
    people.rows[index].velocity_time = camera.time
    people.incidents[index].kind = NO_KIND
    people.histories[index].fill(NONE)
    camera.next_person_number += 1
    span.end += 1
    return span.end - 1


@compile_helper
def record_detection(person: PersonRow, link: Link, pose: Floats) -> None:
    _update_shake(person, link, pose)
    if person.is_down:
        limit = JUMP_BODY_LENGTHS * max(person.length, link.length)
        was_still_down = compute_joint_distance(person.down_pose, person.pose) < limit
        if was_still_down and compute_joint_distance(person.pose, pose) > limit:
            person.jump_time = link.time
    person.seen_time, person.centre, person.length = link.time, link.centre, link.length
    copy_pose(pose, person.pose)


@compile_helper
def _update_shake(person: PersonRow, link: Link, pose: Floats) -> None:
    """Human acceleration is low, so a large change in velocity indicates camera shake."""
    displacement = compute_mean_displacement(person.pose, pose)
    if displacement == 0:  # A repeated video frame, or a new person.
        return
    seconds = link.time - person.velocity_time
    velocity = displacement * (1 / (link.length * seconds))
    # Scale so that the same jitter has the same value at any frame rate.
    change = compute_norm(velocity - person.velocity) * min(seconds * DEFAULT_FPS, 1)
    person.shake += min(seconds / _SHAKE_TIME_CONSTANT_SECONDS, 1) * (change - person.shake)
    person.velocity, person.velocity_time = velocity, link.time


@compile_helper
def evict_absent(people: People, now: float, timeout_seconds: float) -> int:
    """Drop the people who have no incident and have been absent too long. Return the row count."""
    absent_count, kept_count = 0, 0
    for person in people.rows:
        absent_count += person.seen_time < now
    for row in range(len(people.rows)):
        person = people.rows[row]
        timeout = _FLOOR_RETENTION_SECONDS if person.floor_seconds else timeout_seconds
        if person.is_resting:
            timeout = _RESTING_RETENTION_SECONDS
        is_evicted = person.seen_time < now - (0 if absent_count > _MAX_ABSENT_PEOPLE else timeout)
        absent_count -= person.seen_time < now
        if is_evicted and people.incidents[row].kind == NO_KIND:
            continue
        if kept_count < row:
            people.rows[kept_count], people.incidents[kept_count] = person, people.incidents[row]
            for tick in range(people.histories.shape[1]):
                people.histories[kept_count, tick] = people.histories[row, tick]
        kept_count += 1
    return kept_count
