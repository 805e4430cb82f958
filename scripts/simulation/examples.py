"""The recogniser's training examples, and what its scenes of one and of two people share.

A label is 1, 0, or NaN where either prediction is acceptable. `seconds` (frames,) are a scene's
frame times, relative to its main event. A tick is 1 / `SAMPLE_RATE` seconds.
"""

from typing import NamedTuple

import numpy as np

from mocodad.incidents.history import BODY_JOINTS, LAGS, SAMPLE_RATE
from mocodad.incidents.recogniser import MAX_ABSENCE_SECONDS
from mocodad.poses.faults import add_faults, add_uncertainty
from mocodad.poses.simulator import compute_smoothstep
from mocodad.poses.skeleton import (
    Doubles,
    Floats,
    Indices,
    Mask,
    as_points,
)

type Rng = np.random.Generator

# The ticks that a scene spans, relative to its main event.
_SCENE_TICKS = np.arange(-40, 41)
EXAMPLES_PER_SCENE = 10
_SHAKE_PROBABILITY = 0.1
# Sampled uniformly, so a repeated value is twice as likely.
_FRAME_RATES = (5, 5, 6, 7.5, 10, 12, 15, 20, 25, 25, 30, 30, 60)


class ExampleBatch(NamedTuple):
    """Pose histories (examples, people, lags, 12, 3), and their labels (examples, outputs)."""

    poses: Floats
    labels: Floats


def mirror_examples(examples: ExampleBatch, rng: Rng) -> ExampleBatch:
    """Return `examples` mirrored horizontally, each rotated by a small random angle."""
    poses = examples.poses[..., np.arange(12) ^ 1, :]  # Swaps left and right joints.
    angles = rng.normal(0, 0.15, (len(poses), 1, 1, 1))
    rotations = np.exp(1j * angles).astype(np.complex64)
    mirrored_points = -as_points(poses[..., :2]).conj()  # x + iy becomes -x + iy.
    poses[..., :2] = (mirrored_points * rotations)[..., None].view(np.float32)
    return examples._replace(poses=poses)


def make_labels(is_positive: Mask | bool, is_negative: Mask | bool) -> Doubles:
    """Return 1 where `is_positive`, otherwise 0 where `is_negative`, and otherwise NaN."""
    return np.where(is_positive, 1, np.where(is_negative, 0, np.nan))


def sample_frame_times(rng: Rng) -> tuple[Doubles, Indices]:
    """Sample a camera's frame rate and phase, and select a frame for each of `_SCENE_TICKS`.

    Return the times (frames,) of the selected frames, and each tick's index (ticks,) into them. As
    in `History`, a tick uses its first frame, or the latest earlier frame if it has none.
    """
    fps = rng.choice(_FRAME_RATES)
    phase = rng.random()
    first_from_tick_start = np.ceil(_SCENE_TICKS / SAMPLE_RATE * fps - phase)
    last_before_tick_end = np.ceil((_SCENE_TICKS + 1) / SAMPLE_RATE * fps - phase) - 1
    tick_frame_numbers = np.minimum(first_from_tick_start, last_before_tick_end)
    frame_numbers, tick_frame_indices = np.unique(tick_frame_numbers, return_inverse=True)
    return (frame_numbers + phase) / fps, tick_frame_indices


def add_estimator_faults(poses: Floats, difficulty: Doubles, rng: Rng) -> Floats:
    """Add a random pose estimator's faults to `poses` (frames, 17, 3). Dropped frames become 0.

    Its uncertainty grows with `difficulty` (frames,), which is from 0 to 1.
    """
    poses = add_uncertainty(poses, difficulty, SAMPLE_RATE, rng)
    poses, is_detected = add_faults(poses, SAMPLE_RATE, rng)
    masked_poses: Floats = poses * is_detected[:, None, None]
    return masked_poses


def sample_track_mask(seconds: Doubles, rng: Rng) -> Mask:
    """Sample the frames that a track spans. Like a real one, it may start late or end early."""
    start_time = rng.uniform(-3, 1.5) if rng.random() < 0.3 else -np.inf
    end_time = rng.uniform(-0.3, 1.8) if rng.random() < 0.3 else np.inf
    end_time = max(end_time, start_time + 0.5)
    return (start_time <= seconds) & (seconds <= end_time)


def sample_camera_pan(seconds: Doubles, probability: float, rng: Rng) -> tuple[Floats, Doubles]:
    """Sample a camera pan, which occurs with `probability`.

    Return the image's offsets (frames, 1, 2) in body heights, and camera-motion labels (frames,).
    """
    if rng.random() > probability:
        return np.zeros((len(seconds), 1, 2), np.float32), np.zeros(len(seconds))
    start_time = rng.uniform(-2, 2)
    duration = rng.uniform(0.6, 3)
    easing_duration = 0.01 + 0.4 * rng.random() ** 2
    if rng.random() < 0.15:  # The pan spans the whole scene.
        start_time, duration = -10, 20
    end_time = start_time + duration

    ease_in = compute_smoothstep(seconds, start_time, easing_duration)
    ease_out = compute_smoothstep(seconds, end_time, easing_duration)
    unit_speed_distances = np.cumsum((ease_in - ease_out) * np.diff(seconds, prepend=seconds[0]))
    angle = rng.choice([0, np.pi]) + rng.normal(0, 0.5)
    # The peak speed is log-uniform, from 0.6 to 4.8 body heights per second.
    distances = unit_speed_distances * 0.6 * 8 ** rng.random()
    offsets = (distances - distances.mean())[:, None, None] * [np.cos(angle), np.sin(angle)]

    labels = make_labels(
        is_positive=(seconds > start_time + 0.1 + easing_duration / 2) & (seconds < end_time),
        is_negative=(seconds < start_time) | (seconds > end_time + easing_duration + 0.3),
    )
    return offsets.astype(np.float32), labels


def sample_camera_shake(seconds: Doubles, rng: Rng) -> Floats:
    """Return the image's offsets (frames, 1, 2) in body heights. They are 0 in most scenes."""
    amplitude = rng.uniform(0, 0.06) * (rng.random() < _SHAKE_PROBABILITY)
    frequencies = np.exp(rng.uniform(np.log(1.5), np.log(12), 2))
    vibration = np.sin(2 * np.pi * (frequencies * seconds[:, None] + rng.random(2)))
    offsets = vibration + rng.random() * rng.normal(size=vibration.shape)
    return np.asarray(amplitude * offsets[:, None], np.float32)


def extract_examples(
    poses: Floats, labels: Doubles, tick_frame_indices: Indices, end_ticks: Indices
) -> ExampleBatch:
    """Extract the examples whose histories end at `end_ticks`.

    `poses` is (people, frames, 17, 3) and `labels` is (frames, outputs). An example is dropped if
    a person has no detection in its last `MAX_ABSENCE_SECONDS`.
    """
    end_tick_indices = end_ticks - _SCENE_TICKS[0]
    history_frame_indices = tick_frame_indices[end_tick_indices[:, None] - LAGS]  # (examples, lags)
    histories = poses[:, history_frame_indices, BODY_JOINTS].swapaxes(0, 1)
    example_labels = labels[tick_frame_indices[end_tick_indices]]

    is_recent_lag = LAGS <= SAMPLE_RATE * MAX_ABSENCE_SECONDS
    confidences = histories[..., 2]  # (examples, people, lags, 12)
    is_recently_detected = confidences[:, :, is_recent_lag].any(axis=(2, 3))
    is_usable = np.all(is_recently_detected, axis=1)
    return ExampleBatch(histories[is_usable], example_labels[is_usable].astype(np.float32))
