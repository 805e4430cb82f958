"""Normal training clips: recordings of everyday motion, projected by random cameras."""

import re
from collections.abc import Sequence

import numpy as np

from mocodad.options import DEFAULT_FPS
from mocodad.poses.clip import Clip, Track
from scripts.simulation.body import FACE
from scripts.simulation.camera import PinholeCamera, apply_random_mirror, sample_body_shape
from scripts.simulation.motions import CAPTURE_FPS, MotionRecording, resample_motion

# Descriptions in the category "other" that count as everyday motion.
_INCLUDED_OTHER_PATTERN = re.compile(
    r"^(?!.*(jump|climb|ground|lay|pull)).*(sit|chair|squat, pick|yawn|investigat)"
)
# Descriptions in the category "everyday" that do not.
_EXCLUDED_EVERYDAY_PATTERN = re.compile(r"wild|mickey|flamingo|blindfold|rosie|uneven")
_SEGMENT_SECONDS = 3


def _is_everyday(recording: MotionRecording) -> bool:
    if recording.category == "everyday":
        return not _EXCLUDED_EVERYDAY_PATTERN.search(recording.description)
    if recording.category == "other":
        return bool(_INCLUDED_OTHER_PATTERN.search(recording.description))
    return False


def select_everyday_recordings(recordings: Sequence[MotionRecording]) -> list[MotionRecording]:
    return [recording for recording in recordings if _is_everyday(recording)]


def project_recording(
    recording: MotionRecording, rng: np.random.Generator, fps: float = DEFAULT_FPS
) -> Clip:
    """Convert `recording` to a clip with one track for every `_SEGMENT_SECONDS` of motion.

    Each track has its own random camera, body shape and playback speed.
    """
    tracks: list[Track] = []
    duration = len(recording.motion) / CAPTURE_FPS
    start_time = 0.0
    frame_count = 0
    while start_time < duration:
        end_time = min(start_time + _SEGMENT_SECONDS, duration)
        playback_speed = rng.uniform(0.75, 1.1)
        seconds = np.arange(start_time, end_time, playback_speed / fps)
        motion = sample_body_shape(resample_motion(recording.motion, seconds), rng)
        motion = apply_random_mirror(motion, rng)
        camera = PinholeCamera.sample_around(motion.mean(axis=(0, 1)), rng)
        poses = camera.project_motion(motion)
        has_face = rng.random() > 0.2  # Some pose estimators return no face joints.
        poses[:, FACE] *= has_face
        tracks.append((str(len(tracks)), frame_count + np.arange(len(poses)), poses))
        start_time += _SEGMENT_SECONDS
        frame_count += len(poses)
    return Clip.from_tracks(f"motions-{recording.name}", tracks, np.arange(frame_count), fps)
