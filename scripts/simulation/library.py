"""The motion-capture recordings, indexed by activity: walking, sitting, striking and so on.

Each predicate takes a motion and returns a mask (frames,). Thresholds are in metres, or in metres
per second.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mocodad.poses.skeleton import Doubles, Indices, Mask
from scripts.simulation.body import (
    HIPS,
    LEFT_HIP,
    RIGHT_HIP,
    SHOULDERS,
    WRISTS_AND_ANKLES,
    align_to_origin,
    compute_midpoint,
    normalise_vectors,
)
from scripts.simulation.everyday import select_everyday_recordings
from scripts.simulation.motions import CAPTURE_FPS, MotionRecording, resample_motion

MIN_STRIKE_HEIGHT_METRES = 0.45
"""A lower wrist or ankle is not striking, which excludes the feet of a stride."""

_ON_FLOOR_PATTERN = re.compile(r"get.* up|lay|ground|crawl|fall|slip")
_ENERGETIC_PATTERN = re.compile(r"jump|stretch|climb|squat|throw|hop|wild")
_RUNNING_PATTERN = re.compile(r"run|jog")
_QUARTER_SECOND_FRAMES = CAPTURE_FPS // 4


def choose_weighted[T](weights: Mapping[T, float], rng: np.random.Generator) -> T:
    """Choose a key of `weights`, with a probability that is proportional to its value."""
    values = np.array(list(weights.values()))
    return list(weights)[rng.choice(len(values), p=values / values.sum())]


def compute_hip_speed(motion: Doubles) -> Doubles:
    """Return the hips' horizontal speed (frames,) in m/s, over a centred window of 0.5 seconds."""
    frame_indices = np.arange(len(motion))
    start_indices = np.maximum(frame_indices - _QUARTER_SECOND_FRAMES, 0)
    end_indices = np.minimum(frame_indices + _QUARTER_SECOND_FRAMES, len(motion) - 1)
    hips_xz = compute_midpoint(motion, HIPS)[:, ::2]
    distances = np.linalg.norm(hips_xz[end_indices] - hips_xz[start_indices], axis=1)
    metres_per_frame: Doubles = distances / (end_indices - start_indices)
    return metres_per_frame * CAPTURE_FPS


def compute_heights(motion: Doubles, joint_pair: slice) -> Doubles:
    """Return the height (frames,) of the midpoint of `joint_pair` above the floor."""
    return compute_midpoint(motion, joint_pair)[:, 1]


def is_on_floor(motion: Doubles) -> Mask:
    return (compute_heights(motion, SHOULDERS) < 0.45) | (compute_heights(motion, HIPS) < 0.25)


def _is_standing(motion: Doubles) -> Mask:
    return compute_heights(motion, SHOULDERS) > 1.25


def _is_idle(motion: Doubles) -> Mask:
    """Mark standing frames whose hips are within 0.3 m of their positions at ±1 and ±2 seconds."""
    frame_offsets = CAPTURE_FPS * np.array([[-2], [-1], [1], [2]])
    neighbour_indices = np.clip(np.arange(len(motion)) + frame_offsets, 0, len(motion) - 1)
    hips = compute_midpoint(motion, HIPS)
    displacements = np.linalg.norm(hips[neighbour_indices] - hips, axis=2)  # (4, frames)
    is_stationary: Mask = displacements.max(axis=0) < 0.3
    return is_stationary & _is_standing(motion)


def _is_walking(motion: Doubles) -> Mask:
    return compute_hip_speed(motion) > 0.8


def _is_running(motion: Doubles) -> Mask:
    return compute_hip_speed(motion) > 2


def _is_seated(motion: Doubles) -> Mask:
    hip_heights = compute_heights(motion, HIPS)
    is_at_seat_height = (hip_heights > 0.38) & (hip_heights < 0.7)
    is_trunk_upright = compute_heights(motion, SHOULDERS) > hip_heights + 0.3
    return is_at_seat_height & is_trunk_upright


def _is_crouching(motion: Doubles) -> Mask:
    """Mark frames with low shoulders, off the floor. This includes bending over and sitting."""
    return (compute_heights(motion, SHOULDERS) < 1.1) & ~is_on_floor(motion)


def _is_stopping(motion: Doubles) -> Mask:
    """Mark standing frames that are nearly stationary, but were moving 1 second earlier."""
    speed = compute_hip_speed(motion)
    earlier_speed = speed[np.maximum(np.arange(len(speed)) - CAPTURE_FPS, 0)]
    return (speed < 0.25) & (earlier_speed > 0.6) & _is_standing(motion)


def _is_stepping_back(motion: Doubles) -> Mask:
    left = normalise_vectors(motion[:, LEFT_HIP] - motion[:, RIGHT_HIP])
    velocity = np.gradient(compute_midpoint(motion, HIPS), axis=0) * CAPTURE_FPS
    forward_speed: Doubles = left[:, 0] * velocity[:, 2] - left[:, 2] * velocity[:, 0]
    return (forward_speed < -0.5) & _is_standing(motion)


def _is_striking(motion: Doubles) -> Mask:
    """Mark frames in which a wrist's or an ankle's extension peaks after a fast increase.

    Extension is the horizontal distance from the hips.
    """
    extremities = motion[:, WRISTS_AND_ANKLES]
    offsets = extremities - compute_midpoint(motion, HIPS)[:, None]
    is_raised = extremities[..., 1] > MIN_STRIKE_HEIGHT_METRES
    extension = np.linalg.norm(offsets[..., ::2], axis=2) * is_raised  # (frames, 4)
    previous_extension = np.roll(extension, 1, axis=0)
    next_extension = np.roll(extension, -1, axis=0)
    is_peak = (extension > 0.55) & (extension >= previous_extension) & (extension > next_extension)
    is_fast = extension > np.roll(extension, _QUARTER_SECOND_FRAMES, axis=0) + 0.2
    is_striking: Mask = (is_peak & is_fast).any(axis=1)
    return is_striking


@dataclass(frozen=True, slots=True, eq=False)
class MotionSampler:
    """Samples the frames that satisfy a predicate, and the motion around them.

    `frame_indices[i]` lists those frames in `motions[i]`. A motion's probability is proportional to
    the square root of their count.
    """

    motions: list[Doubles]
    frame_indices: list[Indices]
    cumulative_probabilities: Doubles

    @classmethod
    def from_recordings(
        cls,
        recordings: Sequence[MotionRecording],
        predicate: Callable[[Doubles], Mask] | None = None,
    ) -> Self:
        """Index the frames of `recordings` that satisfy `predicate`, or all frames without one."""
        motions, frame_indices = [], []
        for recording in recordings:
            motion = recording.motion
            indices = np.flatnonzero(predicate(motion)) if predicate else np.arange(len(motion))
            if len(indices):
                motions.append(motion)
                frame_indices.append(indices)
        cumulative_weights = np.sqrt([len(indices) for indices in frame_indices]).cumsum()
        return cls(motions, frame_indices, cumulative_weights / cumulative_weights[-1])

    def sample_motion(self, seconds: Doubles, rng: np.random.Generator) -> Doubles:
        """Sample a frame, and return the motion (len(seconds), 17, 3) at `seconds` relative to it.

        At 0 seconds the body is over the origin and faces `FORWARD`.
        """
        motion_index = int(self.cumulative_probabilities.searchsorted(rng.random()))
        frame_indices = self.frame_indices[motion_index]
        frame_time = frame_indices[rng.integers(len(frame_indices))] / CAPTURE_FPS
        # The sampled frame is prepended as the reference for alignment, and then dropped.
        motion = resample_motion(self.motions[motion_index], frame_time + np.append(0, seconds))
        return align_to_origin(motion)[1:]

    def sample_body(self, rng: np.random.Generator) -> Doubles:
        """Sample a frame, and return its body (17, 3), over the origin and facing `FORWARD`."""
        body: Doubles = self.sample_motion(np.zeros(1), rng)[0]
        return body


@dataclass(frozen=True, slots=True, eq=False)
class MotionLibrary:
    """One sampler for each activity."""

    everyday: MotionSampler
    standing: MotionSampler
    idle: MotionSampler
    walking: MotionSampler
    stopping: MotionSampler
    stepping_back: MotionSampler
    seated: MotionSampler
    crouching: MotionSampler
    energetic: MotionSampler
    on_floor: MotionSampler
    running: MotionSampler
    striking: MotionSampler

    @classmethod
    def from_recordings(cls, recordings: Sequence[MotionRecording]) -> Self:
        def select_categories(*categories: str) -> list[MotionRecording]:
            return [recording for recording in recordings if recording.category in categories]

        upright = [
            recording
            for recording in select_everyday_recordings(recordings)
            if not is_on_floor(recording.motion).any()
        ]
        seated = [recording for recording in upright if "sit" in recording.description]
        candidates = select_categories("other", "fall", "everyday")
        on_floor = [
            recording for recording in candidates if _ON_FLOOR_PATTERN.search(recording.description)
        ]
        energetic = [
            recording
            for recording in candidates
            if _ENERGETIC_PATTERN.search(recording.description)
            and not _RUNNING_PATTERN.search(recording.description)
            and not is_on_floor(recording.motion).any()
        ]
        return cls(
            everyday=MotionSampler.from_recordings(upright),
            standing=MotionSampler.from_recordings(upright, _is_standing),
            idle=MotionSampler.from_recordings(upright, _is_idle),
            walking=MotionSampler.from_recordings(upright, _is_walking),
            stopping=MotionSampler.from_recordings(upright, _is_stopping),
            stepping_back=MotionSampler.from_recordings(upright, _is_stepping_back),
            seated=MotionSampler.from_recordings(seated, _is_seated),
            crouching=MotionSampler.from_recordings(upright, _is_crouching),
            energetic=MotionSampler.from_recordings(energetic),
            on_floor=MotionSampler.from_recordings(on_floor, is_on_floor),
            running=MotionSampler.from_recordings(select_categories("run"), _is_running),
            striking=MotionSampler.from_recordings(select_categories("fight"), _is_striking),
        )
