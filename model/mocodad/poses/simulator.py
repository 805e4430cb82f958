"""Simulates scenes of stick figures that walk past a camera, and occasionally run or fall."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from mocodad.options import DEFAULT_FPS
from mocodad.poses.clip import Clip, Track
from mocodad.poses.skeleton import JOINT_COUNT, STANDING_POSE, Doubles, Floats

type Action = Literal["runs", "falls"]

IMAGE_SIZE = (1280, 720)
_SHOULDER_JOINTS = (5, 6)
_HIP_JOINTS = (11, 12)


@dataclass(frozen=True, slots=True)
class Episode:
    """An abnormal `action` by the track `track_id`, during the frame numbers in `frames`."""

    track_id: str
    action: Action
    frames: range


@dataclass(frozen=True, slots=True)
class Scene:
    clip: Clip
    episodes: list[Episode]


def compute_smoothstep(seconds: Doubles, start: float, duration: float) -> Doubles:
    """Return a smoothstep of `seconds` that rises from 0 at `start` to 1 after `duration`."""
    progress = np.clip((seconds - start) / duration, 0, 1)
    return progress * progress * (3 - 2 * progress)


def _compute_gait_joints(phase: Doubles, swing_angle: Doubles, run_weight: Doubles) -> Doubles:
    """Return joints (frames, 17, 3) as left, down and forward from the feet, in body heights."""
    joints = np.zeros((len(phase), JOINT_COUNT, 3))
    joints[..., :2] = STANDING_POSE
    joints[:, :3, 2] = 0.06, 0.05, 0.05

    def rotate_limb(root_joint: int, upper_angle: Doubles, lower_angle: Doubles) -> None:
        # In COCO's order, a child joint's index is its parent's plus 2.
        for joint, angle in ((root_joint + 2, upper_angle), (root_joint + 4, lower_angle)):
            bone_length = STANDING_POSE[joint, 1] - STANDING_POSE[joint - 2, 1]
            joints[:, joint, 1] = joints[:, joint - 2, 1] + bone_length * np.cos(angle)
            joints[:, joint, 2] = joints[:, joint - 2, 2] + bone_length * np.sin(angle)

    for side in (0, 1):
        side_phase = phase + side * np.pi
        thigh_angle = swing_angle * np.sin(side_phase)
        max_knee_angle = swing_angle * (2.2 + 0.6 * run_weight)
        knee_angle = max_knee_angle * np.maximum(np.cos(side_phase + 0.4), 0) ** 2
        rotate_limb(_HIP_JOINTS[side], thigh_angle, thigh_angle - knee_angle - 0.5 * run_weight)
        forearm_angle = 0.25 - 0.9 * thigh_angle + 1.3 * run_weight
        rotate_limb(_SHOULDER_JOINTS[side], -0.8 * thigh_angle, forearm_angle)
    joints[..., 1] -= ((0.012 + 0.03 * run_weight) * np.cos(2 * phase))[:, None]
    return joints


def _rotate_points(x: Doubles, y: Doubles, angle: Doubles) -> tuple[Doubles, Doubles]:
    cos, sin = np.cos(angle)[:, None], np.sin(angle)[:, None]
    return x * cos - y * sin, x * sin + y * cos


def simulate_person(
    rng: np.random.Generator, seconds: Doubles, action: Action | None, onset: float
) -> Floats:
    """Return one person's poses (frames, 17, 3) at the times `seconds`, which start at 0.

    The person walks, and begins `action` at the time `onset`.
    """
    run_weight = compute_smoothstep(seconds, onset, 0.4) * (action == "runs")
    fall_weight = compute_smoothstep(seconds, onset, 0.7) * (action == "falls")
    time_steps = np.diff(seconds, prepend=0)
    speed_factor = rng.uniform(0.85, 1.15)
    speed = speed_factor * (0.75 + 1.5 * run_weight) * (1 - fall_weight)
    stride_frequency = speed_factor * (0.9 + 0.6 * run_weight)
    phase = rng.uniform(0, 2 * np.pi) + 2 * np.pi * np.cumsum(stride_frequency * time_steps)
    heading = rng.uniform(0, 2 * np.pi) + rng.normal(0, 0.1) * seconds

    swing_angle = (0.38 + 0.35 * run_weight) * (1 - fall_weight)
    left, down, forward = _compute_gait_joints(phase, swing_angle, run_weight).T
    forward, down = _rotate_points(forward.T, down.T, 0.2 * run_weight + 1.5 * fall_weight)
    # On the ground plane, x is parallel to the image and z points towards the camera.
    ground_x, ground_z = _rotate_points(left.T, forward, heading)
    velocity = np.stack([-np.sin(heading), np.cos(heading)]) * speed
    trajectory = np.cumsum(velocity * time_steps, axis=1)
    trajectory -= trajectory.mean(axis=1, keepdims=True)
    ground_x, ground_z = ground_x + trajectory[0, :, None], ground_z + trajectory[1, :, None]

    tilt = rng.uniform(0.25, 0.6)
    projected = np.stack([ground_x, down * np.cos(tilt) + ground_z * np.sin(tilt)], axis=-1)
    origin = rng.uniform((0.35, 0.5), (0.65, 0.75)) * IMAGE_SIZE
    height_pixels = rng.uniform(100, 150)
    poses = np.full((len(seconds), JOINT_COUNT, 3), 0.9, np.float32)
    poses[..., :2] = origin + height_pixels * projected + rng.normal(0, 0.7, projected.shape)
    return poses


def simulate(
    seed: int, seconds: float, *, people: int = 3, abnormal: float = 0, fps: float = DEFAULT_FPS
) -> Scene:
    """Simulate a scene with `people` concurrent tracks, each replaced after 4 to 7 seconds.

    `abnormal` is the probability that a track ends with running or a fall.
    """
    rng = np.random.default_rng(seed)
    frame_numbers = np.arange(round(seconds * fps))
    tracks: list[Track] = []
    episodes = []
    for _ in range(people):
        next_frame = 0
        while next_frame < len(frame_numbers):
            frames = frame_numbers[next_frame : next_frame + round(rng.uniform(4, 7) * fps)]
            track_id, onset_index = str(len(tracks) + 1), len(frames) - round(2 * fps)
            next_frame += len(frames)
            action: Action | None = None
            if onset_index > 0 and rng.random() < abnormal:
                action = "runs" if rng.random() < 0.5 else "falls"
                episodes.append(Episode(track_id, action, range(frames[onset_index], next_frame)))
            poses = simulate_person(rng, np.arange(len(frames)) / fps, action, onset_index / fps)
            tracks.append((track_id, frames, poses))
    clip = Clip.from_tracks(f"scene-{seed}", tracks, frame_numbers, fps, IMAGE_SIZE)
    return Scene(clip, episodes)
