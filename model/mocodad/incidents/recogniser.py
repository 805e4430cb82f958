"""Recognises falls, fights and running in recent poses, with two small networks run in NumPy."""

import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self, cast

import numpy as np
import safetensors.numpy

from mocodad.compilation import compile_helper, compile_kernel
from mocodad.incidents.history import BODY_JOINT_COUNT, LAGS
from mocodad.poses.geometry import compute_norm, get_joint, to_kernel_floats
from mocodad.poses.skeleton import FULL_CONFIDENCE, Floats, Indices, Points
from mocodad.rows import Rows, get_dtype

BUNDLED_WEIGHTS_PATH = Path(__file__).parents[1] / "starter" / "recogniser.safetensors"

MAX_ABSENCE_SECONDS = 1.0
"""The longest time for which a person is out of view in the recogniser's training data."""
FEATURE_COUNT = BODY_JOINT_COUNT * 5 + 2
"""Inputs per person and sample: each joint's position, weight and velocity; the body's position."""
POSITIONS = slice(24)
WEIGHTS = slice(24, 36)
_BODY_POSITION, _VELOCITY = 36, 38
VELOCITIES = slice(_VELOCITY, None)
POSE_LAYER_COUNT = 2
"""The number of initial layers applied per sample. The remaining layers combine all samples."""

# Scales the displacements between samples to a similar magnitude for any gap between lags.
_DISPLACEMENT_SCALES = 3 / np.sqrt(np.diff(LAGS, append=np.inf))
_MAX_POSITION = 6.0
# Two people are a fight candidate only below this distance and this ratio of body lengths.
_MAX_PAIR_DISTANCE_BODY_LENGTHS = 1.5
_MAX_PAIR_SIZE_RATIO = 1.7


class Actions:
    """The recogniser's probabilities for one person, in the order of its outputs."""

    fall: float  # They have just fallen.
    down: float  # They are on the floor.
    running: float
    camera_motion: float  # Their apparent motion is caused by the camera.
    reclining: float  # They have just lain down on purpose, from sitting on a bed or a sofa.
    bending: float  # They are bending, squatting, sitting down or lying down on purpose.


ACTION_NAMES = tuple(Actions.__annotations__)


def compute_features(poses: Floats) -> Floats:
    """Convert poses (groups, people, lags, 12, 3) to (groups, lags, people × `FEATURE_COUNT`).

    A group is one person or a pair. Features are invariant to its position and size in the image.
    """
    group_count, person_count, lag_count = poses.shape[:3]
    features = np.empty((group_count, lag_count, person_count, FEATURE_COUNT), np.float32)
    _fill_features(to_kernel_floats(poses), features)
    # NumPy vectorises this function, which Numba does not.
    motion = features.reshape(-1, FEATURE_COUNT)[:, _BODY_POSITION:]
    compressed = np.arcsinh(np.ascontiguousarray(motion))
    compressed[:, 0] *= 2
    compressed[:, 1] *= 2
    motion[:] = compressed
    return features.reshape(group_count, lag_count, person_count * FEATURE_COUNT)


@compile_kernel
def _fill_features(poses: Floats, features: Floats) -> None:
    """Fill `features`, with the body's position and the velocities not yet compressed."""
    person_count, lag_count = poses.shape[1:3]
    centres = np.empty((person_count, lag_count), np.complex128)
    for group in range(len(poses)):
        squared_total, total_weight = 0.0, 0.0
        for person in range(person_count):
            for lag in range(lag_count):
                centre, squared_sum, weight = _compute_moments(poses[group, person, lag])
                centres[person, lag] = centre if weight else complex(math.nan, math.nan)
                squared_total, total_weight = squared_total + squared_sum, total_weight + weight
        scale = 1 / math.sqrt(max(squared_total / max(total_weight, 1e-6), 1e-6))
        origin = 0j  # The latest centre of the group's first person.
        for lag in range(lag_count - 1, -1, -1):
            if not math.isnan(centres[0, lag].real):
                origin = centres[0, lag]
        for person in range(person_count):
            for lag in range(lag_count):
                centre, output = centres[person, lag], features[group, lag, person]
                position = 0j if math.isnan(centre.real) else (centre - origin) * (scale / 2)
                output[_BODY_POSITION], output[_BODY_POSITION + 1] = position.real, position.imag
                _fill_joint_features(poses[group, person], lag, centre, scale, output)


@compile_helper
def _get_weight(pose: Floats, joint: int) -> float:
    return min(float(pose[joint, 2]) / FULL_CONFIDENCE, 1)


@compile_helper
def _compute_moments(pose: Floats) -> tuple[complex, float, float]:
    """Return the joints' weighted centre, their squared distances from it, and their weight."""
    total, squared_total, total_weight = 0j, 0.0, 0.0
    for joint in range(BODY_JOINT_COUNT):
        point, weight = get_joint(pose, joint), _get_weight(pose, joint)
        total += complex(weight * point.real, weight * point.imag)
        squared_total += weight * (point.real**2 + point.imag**2)
        total_weight += weight
    centre = total * (1 / max(total_weight, 1e-6))
    return centre, squared_total - total_weight * (centre.real**2 + centre.imag**2), total_weight


@compile_helper
def _fill_joint_features(
    history: Floats, lag: int, centre: complex, scale: float, output: Floats
) -> None:
    pose, earlier = history[lag], history[min(lag + 1, len(history) - 1)]
    velocity_scale = scale * _DISPLACEMENT_SCALES[lag]
    for joint in range(BODY_JOINT_COUNT):
        x = y = velocity_x = velocity_y = 0.0
        if pose[joint, 2] > 0:
            x, y = (pose[joint, 0] - centre.real) * scale, (pose[joint, 1] - centre.imag) * scale
            if earlier[joint, 2] > 0:
                velocity_x = (pose[joint, 0] - earlier[joint, 0]) * velocity_scale
                velocity_y = (pose[joint, 1] - earlier[joint, 1]) * velocity_scale
        if x * x + y * y > _MAX_POSITION**2:
            x = min(max(x, -_MAX_POSITION), _MAX_POSITION)
            y = min(max(y, -_MAX_POSITION), _MAX_POSITION)
        output[2 * joint], output[2 * joint + 1] = x, y
        output[2 * BODY_JOINT_COUNT + joint] = _get_weight(pose, joint)
        output[_VELOCITY + 2 * joint], output[_VELOCITY + 2 * joint + 1] = velocity_x, velocity_y


@compile_kernel
def find_nearby_pairs(centres: Points, body_lengths: Floats) -> Indices:
    """Pair each person with their nearest fight candidate, and return the indices (pairs, 2).

    A person whose body length is NaN is not a candidate.
    """
    nearest = np.full(len(centres), -1)
    for first in range(len(centres)):
        min_distance = _MAX_PAIR_DISTANCE_BODY_LENGTHS
        for second in range(len(centres)):
            length, other_length = body_lengths[first], body_lengths[second]
            is_similar_size = (
                1 / _MAX_PAIR_SIZE_RATIO < length / other_length < _MAX_PAIR_SIZE_RATIO
            )
            distance = compute_norm(centres[first] - centres[second]) / max(length, other_length)
            if first != second and is_similar_size and distance < min_distance:
                nearest[first], min_distance = second, distance
    pairs, count = np.empty((len(centres), 2), np.int64), 0
    for first, second in enumerate(nearest):
        # Mutual nearest neighbours appear twice, so only the pair in ascending order is kept.
        if second > first or (second >= 0 and nearest[second] != first):
            pairs[count, 0], pairs[count, 1] = first, second
            count += 1
    return pairs[:count]


@compile_kernel
def _add_bias(activations: Floats, bias: Floats, minimum: float) -> None:
    """Add `bias` to each row, and clamp it at `minimum`, in one pass."""
    low = np.float32(minimum)
    for row in range(len(activations)):
        for column in range(len(bias)):
            value = activations[row, column] + bias[column]
            activations[row, column] = value if value > low else low


@dataclass(frozen=True, slots=True, eq=False)
class _NumpyMlp:
    """Linear layers, as weights (inputs, outputs) and biases, with ReLU between them."""

    layers: list[tuple[Floats, Floats]]

    @classmethod
    def from_tensors(cls, prefix: str, tensors: dict[str, Floats]) -> Self:
        """Load the layers stored in `tensors` as `PREFIX.N.weight` and `PREFIX.N.bias`."""
        layer_count = sum(key.startswith(f"{prefix}.") for key in tensors) // 2
        names = [f"{prefix}.{index}" for index in range(layer_count)]
        return cls(
            [(tensors[f"{name}.weight"].T.copy(), tensors[f"{name}.bias"]) for name in names]
        )

    def __call__(self, features: Floats) -> Floats:
        """Map `features` (groups, lags, features) to probabilities (groups, outputs)."""
        activations = features
        for index, (weight, bias) in enumerate(self.layers, 1):
            activations = activations.reshape(-1, len(weight)) @ weight
            _add_bias(activations, bias, 0.0 if index < len(self.layers) else -math.inf)
        probabilities: Floats = (1 + np.tanh(activations / 2)) / 2
        return probabilities


@dataclass(frozen=True, slots=True, eq=False)
class Recogniser:
    """The two networks. They are stateless, so one batch may mix people from many cameras."""

    _person_network: _NumpyMlp
    _pair_network: _NumpyMlp

    @classmethod
    def load(cls, path: Path) -> Self:
        tensors = safetensors.numpy.load_file(path)
        return cls(
            _NumpyMlp.from_tensors("person", tensors), _NumpyMlp.from_tensors("pair", tensors)
        )

    def classify_actions(self, histories: Floats) -> Rows[Actions]:
        """Return each person's action probabilities from `histories` (people, lags, 12, 3)."""
        probabilities = self._person_network(compute_features(histories[:, None])).astype(float)
        return cast(Rows[Actions], probabilities.view(get_dtype(Actions))[:, 0])

    def classify_fights(self, histories: Floats) -> Floats:
        """Return each pair's fight probability from `histories` (pairs, 2, lags, 12, 3)."""
        strike_and_brawl = self._pair_network(compute_features(histories))
        probabilities: Floats = strike_and_brawl.max(axis=1)
        return probabilities


@cache
def load_bundled_recogniser() -> Recogniser:
    return Recogniser.load(BUNDLED_WEIGHTS_PATH)
