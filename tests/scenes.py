"""Short simulated pose sequences of walking, running, falling and getting up."""

import numpy as np

from mocodad.poses.simulator import simulate_person
from tests.datasets import make_clean_frame

CROSSING_SEED = 13
"""A person with this seed walks and falls across the image, and not along the camera's axis."""


def simulate_poses(seconds, action=None, onset=2.0, fps=25, seed=5):
    """Return the poses (frames, 17, 3) of a person who walks, and begins `action` at `onset`."""
    return simulate_person(
        np.random.default_rng(seed), np.arange(round(seconds * fps)) / fps, action, onset
    )


def simulate_fall_and_recovery(seconds_down, onset=2):
    """Simulate a fall at `onset`, `seconds_down` of lying, 2 s of getting up and 2 s of walking."""
    fall = simulate_poses(onset + 0.8 + seconds_down, "falls", onset)
    recovery = simulate_poses(onset + 0.8 + seconds_down, "falls", onset + seconds_down)[::-1]
    recovery += fall[-1].mean(axis=0) - recovery[0].mean(axis=0)
    return np.concatenate([fall, recovery[np.linspace(0, 19, 50).astype(int)], recovery[20:70]])


def simulate_lying(seconds, fps=25):
    """Return the poses of a person who is already on the floor."""
    pose = simulate_poses(2, "falls", onset=0.5, seed=CROSSING_SEED)[-1]
    jitter = np.random.default_rng(0).normal(0, (0.7, 0.7, 0), (round(seconds * fps), 17, 3))
    return (pose + jitter).astype(np.float32)


def rotate_image(poses, quarter_turns):
    """Return `poses` as seen by a camera whose image is turned clockwise about (2000, 2000)."""
    points = (poses[..., 0] - 2000 + 1j * (poses[..., 1] - 2000)) * 1j**quarter_turns
    return np.stack([points.real + 2000, points.imag + 2000, poses[..., 2]], -1).astype(np.float32)


def make_frames(*people, fps=25, get_track_id=lambda person, number: "ab"[person]):
    """Build frames from each person's poses (frames, 17, 3).

    A person is absent after their last pose, and in frames where their pose is all zeros.
    """
    frames = []
    for number in range(max(map(len, people))):
        visible_people = [person for person, poses in enumerate(people) if number < len(poses)]
        poses = np.array([people[person][number] for person in visible_people])
        track_ids = [get_track_id(person, number) for person in visible_people]
        frames.append(make_clean_frame(number, number / fps, track_ids, poses))
    return frames


def append_missing_poses(poses, seconds, fps=25):
    return np.concatenate([poses, np.zeros((round(seconds * fps), 17, 3), np.float32)])
