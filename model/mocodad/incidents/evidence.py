"""Accumulates each person's evidence for each kind of incident.

The action kinds are those that the recogniser classifies: fall, fight and running.
"""

import math

import numpy as np

from mocodad.compilation import compile_helper
from mocodad.incidents.history import FIRST_BODY_JOINT
from mocodad.incidents.incident import FALL, FIGHT, RUNNING, UNUSUAL
from mocodad.incidents.recogniser import Actions
from mocodad.incidents.table import CameraRow, PersonRow
from mocodad.poses.geometry import compute_norm, get_joint
from mocodad.poses.skeleton import FULL_CONFIDENCE, JOINT_COUNT

EVIDENCE_THRESHOLDS = np.array([0.21, 0.35, 0.3, 0.4])
"""For each kind, the evidence that raises an incident.

The unit is one second of detection at full confidence, so lower confidence takes longer.
"""
FLOOR_THRESHOLD_SECONDS = 4.0
"""The time on the floor, at full confidence, that raises a fall whose onset was not seen."""
RECOGNITION_DELAY_SECONDS = (1.1, 1.1, 0.5)
"""For each action kind, the assumed latency from the start of an event to its recognition."""

# The recogniser's output adds evidence above the first log odds, at the full rate from the second.
_ZERO_RATE_LOG_ODDS, _FULL_RATE_LOG_ODDS = -1, 3
# A camera's `sensitivity` multiplies the recogniser's odds by this power of itself.
_SENSITIVITY_EXPONENT = 2
# Added to the log odds of a fall once the person is out of view, since no clearer view can follow.
_ABSENT_FALL_LOG_ODDS_BONUS = 3
# A score adds evidence at the full rate once ln(score / threshold) reaches this.
_FULL_RATE_LOG_RATIO = 0.4
# Some body part must move this far, or the detection may be a static object.
_MIN_MOVEMENT_BODY_LENGTHS = 0.15
# `clarity` is 1 with this many confident joints below the head.
_FULL_CLARITY_JOINT_COUNT = 10
# `clarity` drops immediately, and takes this long to rise from 0 to 1.
_CLARITY_RECOVERY_SECONDS = 2.0
# At this `shake`, a score is halved to offset the error that the shake adds.
_HALVING_SHAKE_BODY_LENGTHS_PER_SECOND = 2.6
# After exempt motion or camera motion, `unusual` gains no evidence for this long.
_SUPPRESSION_SECONDS = 0.6


@compile_helper
def to_log_odds(probability: float, sensitivity: float) -> float:
    clipped = min(max(probability, 1e-4), 1 - 1e-4)
    return math.log(clipped / (1 - clipped) * sensitivity**_SENSITIVITY_EXPONENT)


@compile_helper
def detect_movement(person: PersonRow) -> None:
    """Set `has_moved` if a body part is far from its initial position in `anchors`.

    A part is the midpoint of a left and a right joint, so it is invariant to left-right swaps.
    """
    pose, min_confidence = person.pose, 0.0
    for joint in range(JOINT_COUNT):
        if pose[joint, 2] > FULL_CONFIDENCE / 2:
            min_confidence = FULL_CONFIDENCE / 2
    for part in range(len(person.anchors)):
        left, right = 2 * part + 1, 2 * part + 2
        if min(pose[left, 2], pose[right, 2]) > min_confidence:
            midpoint = (get_joint(pose, left) + get_joint(pose, right)) * 0.5
            if math.isnan(person.anchors[part].real):
                person.anchors[part] = midpoint
            distance = compute_norm(midpoint - person.anchors[part])
            person.has_moved |= distance > _MIN_MOVEMENT_BODY_LENGTHS * person.length


@compile_helper
def _is_half_visible(person: PersonRow) -> bool:
    """Return whether at least half of the body is visible. With less, its motion is unreliable."""
    return person.clarity >= 0.5


@compile_helper
def accumulate_score_evidence(person: PersonRow, camera: CameraRow) -> None:
    """Add the person's `score` in the latest frame to the evidence for `unusual`.

    The evidence is the time integral of ln(score / threshold), clamped at zero: Page's CUSUM. The
    score is first multiplied by `clarity`, and attenuated by `shake` and by `bending`.
    """
    confidence_sum = 0.0
    for joint in range(FIRST_BODY_JOINT, JOINT_COUNT):
        confidence_sum += min(person.pose[joint, 2], FULL_CONFIDENCE)
    frame_clarity = confidence_sum / (_FULL_CLARITY_JOINT_COUNT * FULL_CONFIDENCE)
    max_clarity = person.clarity + camera.elapsed_seconds / _CLARITY_RECOVERY_SECONDS
    person.clarity = min(frame_clarity, 1, max_clarity)
    attenuation = 1 + (person.shake / _HALVING_SHAKE_BODY_LENGTHS_PER_SECOND) ** 2 + person.bending
    person.weighted_score = person.score * person.clarity / attenuation

    evidence, is_scored = person.evidence[UNUSUAL], not math.isnan(person.score)
    is_onset = evidence == 0
    if is_scored:
        log_ratio = math.log((person.weighted_score + 1e-9) / camera.threshold)
        evidence += camera.elapsed_seconds * min(log_ratio / _FULL_RATE_LOG_RATIO, 1)
    is_eligible = person.allowed[UNUSUAL] and person.suppressed_until < camera.time
    person.evidence[UNUSUAL] = max(evidence, 0) if is_eligible and _is_half_visible(person) else 0

    if is_onset:
        person.start_frame, person.start_time = camera.frame, camera.time
    is_peak_stale = is_onset and person.peak_time < camera.time - max(RECOGNITION_DELAY_SECONDS)
    if person.score > person.peak_score or (is_peak_stale and is_scored):
        person.peak_frame, person.peak_time = camera.frame, camera.time
        person.peak_score = person.score


@compile_helper
def accumulate_action_evidence(
    person: PersonRow, camera: CameraRow, actions: Actions, fight: float, may_camera_move: bool
) -> None:
    """Add the recogniser's probabilities, and that of a `fight`, to the action kinds' evidence."""
    person.confidence[FALL], person.bending = actions.fall, actions.bending
    person.confidence[FIGHT] = 0 if may_camera_move else fight
    may_run = _is_half_visible(person) and not may_camera_move
    person.confidence[RUNNING] = actions.running if may_run else 0
    # Motion is not unusual if the camera causes it, or if the rules exempt its kind in this zone.
    is_suppressed = may_camera_move
    for kind in range(UNUSUAL):
        log_odds = to_log_odds(person.confidence[kind], camera.sensitivity)
        if kind == FALL and person.seen_time < camera.time:
            log_odds += _ABSENT_FALL_LOG_ODDS_BONUS
        rate = (log_odds - _ZERO_RATE_LOG_ODDS) / (_FULL_RATE_LOG_ODDS - _ZERO_RATE_LOG_ODDS)
        rate = min(rate, 1) * person.clarity if rate > 0 else max(rate, -1)
        evidence = person.evidence[kind] + camera.recognition_seconds * rate
        person.evidence[kind] = min(max(evidence, 0), EVIDENCE_THRESHOLDS[kind])
        if not person.allowed[kind]:
            person.evidence[kind] = 0
            is_suppressed |= person.is_down if kind == FALL else person.confidence[kind] > 0.5
    if is_suppressed:
        person.suppressed_until = camera.time + _SUPPRESSION_SECONDS


def suppress_kind(person: PersonRow, kind: int, now: float) -> None:
    """Reset the evidence for `kind`, unless the person is down."""
    if not person.is_down:
        person.evidence[kind] = 0
        if kind == UNUSUAL:
            person.suppressed_until = now + _SUPPRESSION_SECONDS


@compile_helper
def is_fall_observed(person: PersonRow) -> bool:
    """Return whether the evidence is of the fall itself, and not only of time on the floor."""
    return bool(person.evidence[FALL] >= EVIDENCE_THRESHOLDS[FALL])


@compile_helper
def has_sufficient_evidence(person: PersonRow, camera: CameraRow, kind: int) -> bool:
    if person.evidence[kind] < EVIDENCE_THRESHOLDS[kind]:
        return kind == FALL and person.floor_seconds >= FLOOR_THRESHOLD_SECONDS
    if kind != UNUSUAL:
        return True
    # One outlier pose raises the scores for a window's duration, so `unusual` needs more evidence
    # than that. Where a kind is exempt, it also waits until the recogniser could have detected it.
    min_evidence = camera.window_seconds + 2 * camera.elapsed_seconds
    if not (person.allowed[FALL] and person.allowed[FIGHT] and person.allowed[RUNNING]):
        min_evidence += max(RECOGNITION_DELAY_SECONDS)
    return person.has_moved and bool(person.evidence[UNUSUAL] >= min_evidence)
