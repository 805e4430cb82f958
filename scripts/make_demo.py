"""Generates the pose recordings that `mocodad demo` plays, from motion capture.

python -m scripts.make_demo MOTIONS
"""

import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import typer
from scipy.spatial.transform import Rotation

from mocodad.poses.clip import Clip
from mocodad.poses.messages import Header, to_line, to_message
from mocodad.poses.skeleton import Doubles
from mocodad_service.demo import CAMERA_NAMES, RECORDINGS_DIRECTORY
from scripts.simulation.body import align_to_origin, apply_yaw, compute_floor_position, compute_yaw
from scripts.simulation.camera import IMAGE_CENTRE_PIXELS, PinholeCamera
from scripts.simulation.interactions import simulate_recorded_strike
from scripts.simulation.library import MotionLibrary, compute_hip_speed
from scripts.simulation.motions import (
    CAPTURE_FPS,
    MotionRecording,
    read_recordings,
    resample_motion,
)

FPS = 25
DURATION_SECONDS = 40
IMAGE_SIZE = (1280, 720)
CAMERA = PinholeCamera(np.array([0, 3.6, 7.5]), Rotation.from_euler("x", -0.37).as_matrix())
# The yaw of a motion from the left of the image to its right.
RIGHTWARD_YAW = np.pi / 2
WALK_DESCRIPTIONS = ("walk", "normal walk", "normalwalk", "walk slow", "slowwalk")
YOGA_RECORDING_NAME = "111_39"


class ScheduledMotion(NamedTuple):
    """A `motion` (frames, 17, 3) at `FPS`, which starts `start_time` seconds into the clip."""

    start_time: float
    motion: Doubles


def resample_to_demo_fps(motion: Doubles) -> Doubles:
    duration = (len(motion) - 1) / CAPTURE_FPS
    return resample_motion(motion, np.arange(0, duration, 1 / FPS))


def move_motion(motion: Doubles, x: float, z: float, yaw: float) -> Doubles:
    """Centre the path of `motion` on the floor point (`x`, `z`), and direct it along `yaw`."""
    path = compute_floor_position(motion)
    path_yaw = compute_yaw(path[-1] - path[0])
    centred = apply_yaw(motion - path.mean(axis=0), yaw - path_yaw)
    moved: Doubles = centred + np.array([x, 0, z])
    return moved


def schedule_walkers(
    recordings: list[MotionRecording], rng: np.random.Generator
) -> Iterator[ScheduledMotion]:
    """Yield a person who crosses the background every 3 seconds, in alternating directions."""
    walks = [
        recording.motion
        for recording in recordings
        if recording.description in WALK_DESCRIPTIONS
        and len(recording.motion) > 4 * CAPTURE_FPS
        and compute_hip_speed(recording.motion).min() > 0.4
    ]
    for walker_index, start_time in enumerate(range(0, DURATION_SECONDS - 4, 3)):
        yaw = RIGHTWARD_YAW * (-1) ** walker_index + rng.normal(0, 0.15)
        motion = resample_to_demo_fps(walks[rng.integers(len(walks))])
        x = rng.uniform(-3, 3)
        z = -2.5 - 2 * (walker_index % 3)
        yield ScheduledMotion(start_time, move_motion(motion, x, z, yaw))


def schedule_events(
    recordings: list[MotionRecording], rng: np.random.Generator
) -> list[list[ScheduledMotion]]:
    """Return the events of the three cameras: a fall; a fight; a run followed by yoga."""

    def find_motion(description_prefix: str) -> Doubles:
        matches = (
            recording.motion
            for recording in recordings
            if recording.description.startswith(description_prefix)
        )
        return resample_to_demo_fps(next(matches))

    fall = find_motion("fall on face")
    held_last_frame = fall[-1:].repeat(DURATION_SECONDS * FPS, axis=0)
    fall = move_motion(np.concatenate([fall, held_last_frame]), x=0, z=1, yaw=RIGHTWARD_YAW)

    library = MotionLibrary.from_recordings(recordings)
    fighters = [
        apply_yaw(motion, RIGHTWARD_YAW) + np.array([-0.5, 0, 1])
        for motion in simulate_recorded_strike(library, np.arange(-3, 4, 1 / FPS), rng)
    ]

    run = align_to_origin(find_motion("run figure")) + np.array([0, 0, 0.5])
    [yoga] = (recording.motion for recording in recordings if recording.name == YOGA_RECORDING_NAME)
    yoga = move_motion(
        resample_to_demo_fps(yoga[: int(12.5 * CAPTURE_FPS)]), x=0, z=1, yaw=-RIGHTWARD_YAW
    )
    return [
        [ScheduledMotion(2, fall)],
        [ScheduledMotion(11, fighter) for fighter in fighters],
        [ScheduledMotion(5, run), ScheduledMotion(18, yoga)],
    ]


def build_clip(name: str, schedule: list[ScheduledMotion], rng: np.random.Generator) -> Clip:
    """Project each motion of `schedule` through `CAMERA` as one track, with pixel noise."""
    centre_offset = np.array(IMAGE_SIZE) / 2 - IMAGE_CENTRE_PIXELS
    sorted_schedule = sorted(schedule, key=lambda scheduled: scheduled.start_time)
    tracks = []
    for track_number, (start_time, motion) in enumerate(sorted_schedule, 1):
        max_frame_count = round((DURATION_SECONDS - start_time) * FPS)
        poses = CAMERA.project_motion(motion)[:max_frame_count]
        poses[..., :2] += centre_offset + rng.normal(0, 0.5, poses[..., :2].shape)
        frame_numbers = round(start_time * FPS) + np.arange(len(poses))
        tracks.append((str(track_number), frame_numbers, poses.round()))
    return Clip.from_tracks(name, tracks, np.arange(DURATION_SECONDS * FPS), FPS, IMAGE_SIZE)


def main(motions: Path, seed: int = 0) -> None:
    recordings = read_recordings(motions)
    rng = np.random.default_rng(seed)
    for camera_name, events in zip(CAMERA_NAMES, schedule_events(recordings, rng), strict=True):
        clip = build_clip(camera_name, [*schedule_walkers(recordings, rng), *events], rng)
        header_line = Header.from_camera(camera_name, FPS, IMAGE_SIZE).to_line()
        frame_lines = [to_line(to_message(frame)) for frame in clip]
        compressed = gzip.compress(b"".join([header_line, *frame_lines]), mtime=0)
        (RECORDINGS_DIRECTORY / f"{camera_name}.jsonl.gz").write_bytes(compressed)


if __name__ == "__main__":
    typer.run(main)
