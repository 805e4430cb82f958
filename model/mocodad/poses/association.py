"""Assigns track IDs to poses that have none, frame by frame."""

import math
from typing import Annotated

import numpy as np

from mocodad.compilation import compile_helper, compile_kernel
from mocodad.poses.geometry import (
    compute_joint_distance,
    compute_mean_displacement,
    compute_norm,
    copy_pose,
    measure_pose,
    to_kernel_floats,
)
from mocodad.poses.sides import match_sides_in_place
from mocodad.poses.skeleton import JOINT_COUNT, POSE_DTYPE, Doubles, Floats, Indices
from mocodad.poses.tracking import MAX_BODY_LENGTHS_PER_SECOND
from mocodad.rows import Rows, create_rows, decode_rows

# An undetected person's state is retained for this long.
_RETENTION_SECONDS = 1.0
_MAX_UNDETECTED_PEOPLE = 256
_VELOCITY_TIME_CONSTANT_SECONDS = 0.25
# A pose matches a person within a radius of their predicted position. The radius grows with the
# time since their last detection, which allows for a fall. While their velocity is unknown, it
# grows at `MAX_BODY_LENGTHS_PER_SECOND` instead.
_BASE_RADIUS_BODY_LENGTHS = 0.5
_DRIFT_BODY_LENGTHS_PER_SECOND = 1.5


class _Detection:
    """A person at their last detection.

    Attributes:
        first_frame: The frame number of their first detection.
        first_index: Its index in that frame. The two form the track ID.
        length: The body length, in pixels.
        velocity: A moving average, in pixels per second.
        velocity_weight: Its total weight, which is 0 until the second detection.
    """

    first_frame: int
    first_index: int
    time: float
    centre: complex
    length: float
    velocity: complex
    velocity_weight: float
    pose: Annotated[Floats, POSE_DTYPE]


class Associator:
    """Matches each frame's poses to the predicted positions of recently detected people."""

    def __init__(self, state: bytes = b"") -> None:
        from scipy.optimize import linear_sum_assignment  # Slow to import, and often unused.

        self._people, self._solve_assignment = decode_rows(_Detection, state), linear_sum_assignment

    def encode_state(self) -> bytes:
        return self._people.tobytes()

    def assign_ids(self, frame_number: int, time: float, keypoints: Floats) -> list[str]:
        """Return a track ID for each cleaned pose in `keypoints` (poses, 17, 3)."""
        people, pose_count = self._people, len(keypoints)
        detections = create_rows(_Detection, pose_count + len(people))
        _create_detections(detections, frame_number, float(time), to_kernel_floats(keypoints))
        affinities = _compute_affinities(detections[:pose_count], people)
        matches = self._solve_assignment(affinities, maximize=True)
        count = _merge_people(detections, people, float(time), affinities, *matches)
        self._people, detections = detections[:count], detections[:pose_count]
        origins = detections["first_frame"].tolist(), detections["first_index"].tolist()
        return list(map("f{}p{}".format, *origins, strict=True))


@compile_kernel
def _create_detections(
    detections: Rows[_Detection], frame_number: int, time: float, keypoints: Floats
) -> None:
    for index in range(len(keypoints)):
        detection = detections[index]
        detection.first_frame, detection.first_index, detection.time = frame_number, index, time
        detection.centre, detection.length = measure_pose(keypoints[index])
        copy_pose(keypoints[index], detection.pose)


@compile_kernel
def _compute_affinities(detections: Rows[_Detection], people: Rows[_Detection]) -> Doubles:
    """Return how well each detection (row) matches each person (column), or 0 if it cannot."""
    affinities = np.zeros((len(detections), len(people)))
    pair = np.empty((1, 2, JOINT_COUNT, 3), np.float32)
    for row in range(len(detections)):
        for column in range(len(people)):
            affinities[row, column] = _compute_affinity(detections[row], people[column], pair)
    return affinities


@compile_helper
def _compute_affinity(detection: _Detection, person: _Detection, pair: Floats) -> float:
    """`pair` (1, 2, 17, 3) is a work buffer."""
    seconds, body_length = detection.time - person.time, max(detection.length, person.length)
    displacement = person.velocity * seconds
    is_velocity_known = person.velocity_weight > 0
    drift = _DRIFT_BODY_LENGTHS_PER_SECOND if is_velocity_known else MAX_BODY_LENGTHS_PER_SECOND
    radius = body_length * (_BASE_RADIUS_BODY_LENGTHS + drift * seconds)
    offset = detection.centre - person.centre - displacement
    if seconds > _RETENTION_SECONDS or compute_norm(offset) >= 2 * radius:
        return 0
    predicted, detected = pair[0, 0], pair[0, 1]
    copy_pose(person.pose, predicted)
    copy_pose(detection.pose, detected)
    match_sides_in_place(pair, limbs_may_cross=False)
    for joint in range(JOINT_COUNT):
        predicted[joint, 0] += displacement.real
        predicted[joint, 1] += displacement.imag
    distance = compute_joint_distance(predicted, detected)
    cost = distance / (_BASE_RADIUS_BODY_LENGTHS * body_length) + seconds / _RETENTION_SECONDS
    return math.exp(-cost) if distance < radius else 0


@compile_kernel
def _merge_people(
    detections: Rows[_Detection],
    people: Rows[_Detection],
    time: float,
    affinities: Doubles,
    rows: Indices,
    columns: Indices,
) -> int:
    """Continue the matched people in `detections`, and append the others. Return the row count."""
    is_matched = np.zeros(len(people), np.bool_)
    for match in range(len(rows)):
        if affinities[rows[match], columns[match]] > 0:
            is_matched[columns[match]] = True
            _continue_person(detections[rows[match]], people[columns[match]])
    count = len(affinities)
    for index in range(len(people)):
        is_retained = not is_matched[index] and time - people[index].time <= _RETENTION_SECONDS
        if is_retained and count < len(affinities) + _MAX_UNDETECTED_PEOPLE:
            detections[count] = people[index]
            count += 1
    return count


@compile_helper
def _continue_person(detection: _Detection, person: _Detection) -> None:
    seconds = detection.time - person.time
    sample_weight = 1 - math.exp(-seconds / _VELOCITY_TIME_CONSTANT_SECONDS)
    total_weight = sample_weight + (1 - sample_weight) * person.velocity_weight
    velocity = compute_mean_displacement(person.pose, detection.pose) * (1 / seconds)
    change = sample_weight / total_weight * (velocity - person.velocity)
    detection.velocity, detection.velocity_weight = person.velocity + change, total_weight
    detection.first_frame, detection.first_index = person.first_frame, person.first_index
