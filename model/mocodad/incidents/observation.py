"""Adds a frame from each of many cameras to their people's evidence and histories."""

import math

import numpy as np

from mocodad.compilation import compile_helper, compile_kernel
from mocodad.incidents.evidence import accumulate_score_evidence, detect_movement
from mocodad.incidents.history import compute_tick
from mocodad.incidents.incident import KINDS, UNUSUAL
from mocodad.incidents.people import assign_people, evict_absent, record_detection
from mocodad.incidents.rules import ZoneRow, apply_sensitivity, is_in_zone
from mocodad.incidents.table import NONE, CameraRow, People, PersonRow, TableArrays, get_people
from mocodad.poses.skeleton import Doubles, Indices, Mask
from mocodad.poses.timing import is_pause
from mocodad.rows import Rows

# The recogniser runs on every second sample of the history.
_RECOGNISER_INTERVAL_TICKS = 2
_KIND_COUNT = len(KINDS)


@compile_kernel
def observe_frames(
    table: TableArrays, slots: Indices, numbers: Indices, times: Doubles, pose_counts: Indices
) -> Mask:
    """Advance each slot by its next `pose_counts` logged poses. Return who needs the recogniser."""
    is_due = np.zeros(len(slots), np.bool_)
    for index, slot in enumerate(slots):
        camera, threshold = table.cameras[slot], table.thresholds[slot]
        interval = times[index] - camera.time
        is_continuous = interval > 0 and not is_pause(interval)
        camera.frame, camera.time = numbers[index], times[index]
        camera.elapsed_seconds = interval if is_continuous else 0
        camera.threshold = apply_sensitivity(
            threshold.base * threshold.rise, camera.pinned_threshold, camera.sensitivity
        )
        span = table.person_spans[slot]
        if not is_continuous:
            span.end = evict_absent(get_people(table, slot), camera.time, 0.0)
        if not is_continuous or not span.end:
            _clear_history(camera, get_people(table, slot))
        _observe_poses(table, slot, pose_counts[index])
        if span.end and compute_tick(camera.time) > compute_tick(camera.sample_time):
            _sample_history(camera, get_people(table, slot))
            is_due[index] = _schedule_recognition(camera)
    return is_due


@compile_helper
def _observe_poses(table: TableArrays, slot: int, pose_count: int) -> None:
    camera, poses = table.cameras[slot], table.poses
    first_index = table.pose_spans[slot].offset + camera.end_pose
    person_rows = assign_people(table, slot, first_index, pose_count)
    people, zone_span = get_people(table, slot).rows, table.zone_spans[slot]
    zones = table.zones[zone_span.offset : zone_span.offset + zone_span.end]
    for person in people:
        person.score = math.nan
    for position, row in enumerate(person_rows):
        person, index = people[row], first_index + position
        pose_row = poses.rows[index]
        pose_row.person, person.track = person.number, pose_row.track
        person.pose_serial = camera.end_pose + position
        if pose_row.live_score >= 0:
            person.score = pose_row.live_score
        record_detection(person, poses.links[index], poses.keypoints[index])
        _apply_rules(person, camera, zones)
        if not person.has_moved:
            detect_movement(person)
    camera.end_pose += pose_count
    for person in people:
        accumulate_score_evidence(person, camera)


@compile_helper
def _apply_rules(person: PersonRow, camera: CameraRow, zones: Rows[ZoneRow]) -> None:
    for kind in range(_KIND_COUNT):
        person.allowed[kind] = camera.kinds[kind]
    for zone in zones:
        if is_in_zone(person.pose, zone):
            for kind in range(_KIND_COUNT):
                person.allowed[kind] &= not zone.exempt[kind]
    if camera.quarter_turns:  # The scores are of rotated poses, so all are high.
        person.allowed[UNUSUAL] = False


@compile_helper
def _clear_history(camera: CameraRow, people: People) -> None:
    camera.sample_time, camera.recognition_time, camera.is_moving = -math.inf, math.nan, False
    people.histories.fill(NONE)


@compile_helper
def _sample_history(camera: CameraRow, people: People) -> None:
    """Add the latest pose of each person who was detected since the previous sample."""
    tick_count = people.histories.shape[1]
    shift = int(min(compute_tick(camera.time) - compute_tick(camera.sample_time), tick_count))
    for row, person in enumerate(people.rows):
        for lag in range(tick_count - 1, 0, -1):
            people.histories[row, lag] = people.histories[row, max(lag - shift, 0)]
        person.is_in_view = person.seen_time > camera.sample_time
        people.histories[row, 0] = person.pose_serial if person.is_in_view else NONE
    camera.sample_time = camera.time


@compile_helper
def _schedule_recognition(camera: CameraRow) -> bool:
    if math.isnan(camera.recognition_time):
        camera.recognition_time = camera.time
    elapsed_ticks = compute_tick(camera.time) - compute_tick(camera.recognition_time)
    if elapsed_ticks < _RECOGNISER_INTERVAL_TICKS:
        return False
    camera.recognition_seconds = camera.time - camera.recognition_time
    camera.recognition_time = camera.time
    return True
