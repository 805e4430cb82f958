"""Runs the recogniser on many cameras' people as one batch, and applies its probabilities."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from mocodad.compilation import compile_helper, compile_kernel
from mocodad.incidents.camera_motion import MOVING_LOG_ODDS, PRIOR_LOG_ODDS, compute_motion_evidence
from mocodad.incidents.evidence import accumulate_action_evidence, suppress_kind
from mocodad.incidents.history import BODY_JOINT_COUNT, FIRST_BODY_JOINT, LAGS
from mocodad.incidents.incident import FIGHT, UNUSUAL
from mocodad.incidents.marks import Mark, find_suppressed_kinds
from mocodad.incidents.orientation import record_walkers, rotate_upright
from mocodad.incidents.posture import update_posture
from mocodad.incidents.recogniser import (
    MAX_ABSENCE_SECONDS,
    Actions,
    find_nearby_pairs,
    load_bundled_recogniser,
)
from mocodad.incidents.table import NONE, CameraRow, PersonRow, TableArrays, get_people
from mocodad.poses.geometry import copy_pose
from mocodad.poses.skeleton import Floats, Indices
from mocodad.rows import Rows

# A pair is a fight candidate only above this probability.
_MIN_FIGHT_PROBABILITY = 0.25
# Fighters hide each other, so someone who is out of view for this long is still a candidate.
_MAX_FIGHTER_ABSENCE_SECONDS = 0.6


def recognise_actions(
    table: TableArrays, slots: Indices, marks_by_slot: Mapping[int, Sequence[Mark]]
) -> None:
    histories, bounds = gather_histories(table, slots)
    partners = _prepare_cameras(table, slots, histories, bounds)
    upright_histories, quarter_turns = histories, table.cameras["quarter_turns"][slots]
    if quarter_turns.any():
        upright_histories = rotate_upright(histories, quarter_turns.repeat(np.diff(bounds)))
    recogniser = load_bundled_recogniser()
    fights = np.zeros(len(histories), np.float32)
    (first_rows,) = (partners != NONE).nonzero()
    if len(first_rows):
        pairs = np.array([first_rows, partners[first_rows]]).T
        fights[first_rows] = recogniser.classify_fights(upright_histories.take(pairs, axis=0))
    actions = recogniser.classify_actions(upright_histories)
    _apply_actions(table, slots, bounds, actions, partners, fights)
    for index, slot in enumerate(slots.tolist() if marks_by_slot else ()):
        if marks := marks_by_slot.get(slot):
            _apply_marks(table, slot, histories[bounds[index] : bounds[index + 1]], marks)


@compile_kernel
def gather_histories(table: TableArrays, slots: Indices) -> tuple[Floats, Indices]:
    """Return the poses (people, lags, 12, 3) of the slots' people, with zeros where absent.

    Also return the bounds (slots + 1,) of each slot's people among them.
    """
    bounds = np.zeros(len(slots) + 1, np.int64)
    for index, slot in enumerate(slots):
        bounds[index + 1] = bounds[index] + table.person_spans[slot].end
    histories = np.zeros((bounds[-1], len(LAGS), BODY_JOINT_COUNT, 3), np.float32)
    for index, slot in enumerate(slots):
        span, serials = table.pose_spans[slot], get_people(table, slot).histories
        for row in range(len(serials)):
            for lag in range(len(LAGS)):
                serial = serials[row, LAGS[lag]]
                if serial >= span.start:
                    pose = table.poses.keypoints[span.offset + serial]
                    copy_pose(pose[FIRST_BODY_JOINT:], histories[bounds[index] + row, lag])
    return histories, bounds


@compile_kernel
def _prepare_cameras(
    table: TableArrays, slots: Indices, histories: Floats, bounds: Indices
) -> Indices:
    """Update the orientations. Return each person's fight candidate in `histories`, or `NONE`."""
    partners = np.full(len(histories), NONE)
    for index, slot in enumerate(slots):
        camera, people, start = table.cameras[slot], get_people(table, slot).rows, bounds[index]
        if record_walkers(camera, histories[start : bounds[index + 1]]):
            for person in people:
                person.floor_seconds = 0
                for kind in range(len(person.evidence)):
                    person.evidence[kind] = 0
        pairs = _find_candidate_pairs(camera, people)
        for pair in range(len(pairs)):
            first, second = pairs[pair, 0], pairs[pair, 1]
            is_in_view = people[first].is_in_view or people[second].is_in_view
            if is_in_view and _are_distinct(histories[start + first], histories[start + second]):
                partners[start + first] = start + second
    return partners


@compile_helper
def _find_candidate_pairs(camera: CameraRow, people: Rows[PersonRow]) -> Indices:
    centres, body_lengths = np.empty(len(people), np.complex64), np.empty(len(people), np.float32)
    for row, person in enumerate(people):
        is_candidate = person.seen_time > camera.time - _MAX_FIGHTER_ABSENCE_SECONDS
        centres[row], body_lengths[row] = person.centre, person.length if is_candidate else math.nan
    return find_nearby_pairs(centres, body_lengths)


@compile_helper
def _are_distinct(first: Floats, second: Floats) -> bool:
    """Two histories that were never in view together may be one person, whose track has broken."""
    shared_count = 0
    for lag in range(len(first)):
        if first[lag, :, 2].any() and second[lag, :, 2].any():
            shared_count += 1
    return shared_count > 1


@compile_kernel
def _apply_actions(
    table: TableArrays,
    slots: Indices,
    bounds: Indices,
    actions: Rows[Actions],
    partners: Indices,
    pair_fights: Floats,
) -> None:
    """`pair_fights` has the probability that each person fights with their entry in `partners`."""
    fights = pair_fights.copy()
    for first, second in enumerate(partners):
        if second != NONE:
            fights[second] = max(fights[second], pair_fights[first])
    for index, slot in enumerate(slots):
        camera, people, start = table.cameras[slot], get_people(table, slot).rows, bounds[index]
        moving_log_odds = PRIOR_LOG_ODDS
        for row, person in enumerate(people):
            if person.is_in_view:
                moving_log_odds += compute_motion_evidence(actions[start + row].camera_motion)
        camera.is_moving = moving_log_odds > MOVING_LOG_ODDS
        for row, person in enumerate(people):
            action = actions[start + row]
            if not person.is_in_view:
                action.running = 0
            if person.seen_time < camera.time - MAX_ABSENCE_SECONDS:
                action.fall = 0
            if pair_fights[start + row] > _MIN_FIGHT_PROBABILITY:
                person.partner_row = partners[start + row] - start
            update_posture(person, camera, action)
            fight = float(fights[start + row])
            accumulate_action_evidence(person, camera, action, fight, moving_log_odds > 0)


def _apply_marks(table: TableArrays, slot: int, histories: Floats, marks: Sequence[Mark]) -> None:
    people = get_people(table, slot).rows
    if not people["evidence"].any():
        return
    is_suppressed = find_suppressed_kinds(histories, marks)
    # A mark holds one person's motion, so a match by either fighter suppresses both.
    (first_rows,) = np.nonzero(people["partner_row"] != NONE)
    pairs = np.column_stack([first_rows, people["partner_row"][first_rows]])
    matched_pairs = pairs[is_suppressed[pairs, FIGHT].any(axis=1)]
    is_suppressed[matched_pairs, FIGHT] = is_suppressed[matched_pairs, UNUSUAL] = True
    for row, kind in np.argwhere(is_suppressed).tolist():
        suppress_kind(people[row], kind, table.cameras[slot].time)
