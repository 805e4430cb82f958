"""Tracks who is on the floor, who has lain down on purpose, and who has got up again."""

import numpy as np

from mocodad.compilation import compile_helper
from mocodad.incidents.evidence import FLOOR_THRESHOLD_SECONDS, is_fall_observed, to_log_odds
from mocodad.incidents.history import LAGS, SAMPLE_RATE
from mocodad.incidents.incident import FALL
from mocodad.incidents.people import JUMP_BODY_LENGTHS
from mocodad.incidents.recogniser import Actions
from mocodad.incidents.table import NONE, CameraRow, PersonRow
from mocodad.poses.geometry import (
    compute_bounds,
    compute_norm,
    compute_step_distances,
    copy_pose,
    measure_pose,
)
from mocodad.poses.skeleton import Floats
from mocodad.poses.timing import TIME_TOLERANCE_SECONDS

# An output of the recogniser is taken as true above this probability, and false below 1 minus it.
_CONFIDENT_PROBABILITY = 0.75
# Estimators lose people who lie down. After this long on the floor, an absence counts as more.
_MIN_FLOOR_SECONDS_BEFORE_ABSENCE = 1.5
# To have got up, a person must be upright for this long, and either this many times as tall in
# the image as `down_pose`, or this far from it.
_MIN_UPRIGHT_SECONDS = 1.0
_MIN_RISE_RATIO = 1.3
_MIN_DEPARTURE_BODY_LENGTHS = 0.7
# A resting person whose centre moves this far has left the bed.
_MAX_RESTING_SHIFT_BODY_LENGTHS = 0.35
# Lying down is not deliberate this soon after any sign of a fall.
_MIN_SECONDS_SINCE_STUMBLE = 3.0
# The recogniser's `down` output follows a sudden change of pose within this time.
_DOWN_LATENCY_SECONDS = 0.5


@compile_helper
def update_posture(person: PersonRow, camera: CameraRow, actions: Actions) -> None:
    _update_down(person, actions, camera.recognition_seconds)
    _update_resting(person, actions)
    _accumulate_floor_seconds(person, camera, actions)


@compile_helper
def _update_down(person: PersonRow, actions: Actions, elapsed_seconds: float) -> None:
    """Update `is_down`, which stays set until a person is upright, and has risen or moved away.

    An upright pose alone is not sufficient: a person who lies along the camera's axis has one too.
    """
    is_lying = actions.down > _CONFIDENT_PROBABILITY and person.is_in_view
    displacement = person.centre - person.down_centre
    if is_lying or actions.fall > 1 - _CONFIDENT_PROBABILITY:
        # The `fall` output lasts for a while, even if the person is already rising again.
        is_lower = is_lying or displacement.imag >= 0
        is_steady = person.seen_time > person.jump_time + _DOWN_LATENCY_SECONDS
        if (is_lower and is_steady) or not person.is_down:
            _record_down_pose(person)
        person.is_down, person.upright_seconds = True, 0
    elif person.is_in_view:
        top, bottom = compute_bounds(person.pose, 1)
        down_top, down_bottom = compute_bounds(person.down_pose, 1)
        has_risen = bottom - top > _MIN_RISE_RATIO * (down_bottom - down_top)
        has_departed = compute_norm(displacement) > _MIN_DEPARTURE_BODY_LENGTHS * person.length
        is_upright = actions.down < 1 - _CONFIDENT_PROBABILITY and (has_risen or has_departed)
        person.upright_seconds = person.upright_seconds + elapsed_seconds if is_upright else 0
        person.is_down &= person.upright_seconds < _MIN_UPRIGHT_SECONDS - TIME_TOLERANCE_SECONDS


@compile_helper
def _record_down_pose(person: PersonRow) -> None:
    copy_pose(person.pose, person.down_pose)
    person.down_time, person.down_centre = person.seen_time, person.centre


@compile_helper
def set_down(person: PersonRow) -> None:
    """Record that the person has sufficient evidence of a fall."""
    if not person.is_down:
        _record_down_pose(person)
    person.is_down, person.is_resting = True, False
    if is_fall_observed(person):
        person.upright_seconds = 0


@compile_helper
def revert_to_down_pose(person: PersonRow) -> None:
    """Detach a person from their track, and leave them where they were last seen down.

    The track's next pose is a new person's, unless it is near that position.
    """
    copy_pose(person.down_pose, person.pose)
    person.centre, person.length = measure_pose(person.pose)
    person.seen_time, person.track = person.down_time, NONE
    person.is_down, person.upright_seconds = True, 0


def is_descent_observed(person: PersonRow, history: Floats) -> bool:
    """Return whether a person has just fallen, in a `history` (lags, 12, 3) with no jump in it."""
    steps = compute_step_distances(history[LAGS <= SAMPLE_RATE])
    speeds = steps / np.diff(LAGS)[: len(steps)]
    has_jumped = (np.isfinite(speeds) & (speeds > JUMP_BODY_LENGTHS * person.length)).any()
    return is_fall_observed(person) and not has_jumped


@compile_helper
def is_rise_observed(person: PersonRow) -> bool:
    """Return whether the person's poses led continuously from the floor to where they are now.

    If not, the upright person may be someone else, such as a carer who hides the fallen one.
    """
    return person.jump_time <= person.down_time


@compile_helper
def _update_resting(person: PersonRow, actions: Actions) -> None:
    """Update `is_resting`, which lasts from a deliberate lying down until the person moves away."""
    if actions.fall > 1 - _CONFIDENT_PROBABILITY:
        person.stumble_time = person.seen_time
    if (
        actions.reclining > _CONFIDENT_PROBABILITY
        and person.is_in_view
        # Someone who is already on the floor, and then lies back, is not on a bed.
        and person.floor_seconds < _MIN_FLOOR_SECONDS_BEFORE_ABSENCE
        and person.stumble_time < person.seen_time - _MIN_SECONDS_SINCE_STUMBLE
    ):
        person.is_resting, person.rest_centre = True, person.centre
    shift = compute_norm(person.centre - person.rest_centre)
    person.is_resting &= shift < _MAX_RESTING_SHIFT_BODY_LENGTHS * person.length


@compile_helper
def _accumulate_floor_seconds(person: PersonRow, camera: CameraRow, actions: Actions) -> None:
    """Add to `floor_seconds` while a person is down, and subtract while they are seen not to be."""
    if person.is_in_view:
        log_odds = to_log_odds(actions.down, camera.sensitivity)
        rate = min(max(log_odds / to_log_odds(_CONFIDENT_PROBABILITY, 1.0), -1), 1)
        person.floor_confidence = actions.down
    else:
        was_last_seen_down = person.down_time >= person.seen_time - _DOWN_LATENCY_SECONDS
        rate = was_last_seen_down and person.floor_seconds > _MIN_FLOOR_SECONDS_BEFORE_ABSENCE
    seconds = max(person.floor_seconds + camera.recognition_seconds * rate, 0)
    is_eligible = person.allowed[FALL] and not person.is_resting
    person.floor_seconds = min(seconds, FLOOR_THRESHOLD_SECONDS) if is_eligible else 0
