"""A camera on a one-way corridor, where people normally walk to the right along one line."""

from dataclasses import replace

import numpy as np

from mocodad.poses.clip import Clip
from mocodad.poses.geometry import compute_centres_and_heights
from mocodad.poses.simulator import simulate_person

IMAGE_SIZE = 1280, 720
_FRAME_COUNT = 100


def simulate_corridor_clip(seed, direction=1, floor_y=600, height=150, noise=0.5):
    """Return a 4 s clip of one walker. `noise` is the standard deviation of jitter, in pixels."""
    rng, frame_numbers = np.random.default_rng(seed), np.arange(_FRAME_COUNT)
    poses = simulate_person(rng, frame_numbers / 25, None, 0).astype(np.float32)
    centres, body_lengths = compute_centres_and_heights(poses)
    xy = poses[..., :2]
    xy -= np.column_stack([centres.real, xy[..., 1].max(axis=1)])[:, None]
    xy /= body_lengths[:, None, None]
    xy[..., 0] += (
        direction * rng.uniform(0.6, 0.9) * (frame_numbers[:, None] - _FRAME_COUNT / 2) / 25
    )
    xy *= height * rng.uniform(0.9, 1.1)
    xy += rng.normal((640, floor_y), (50, 15)) + rng.normal(0, noise, xy.shape)
    tracks = [("1", frame_numbers, poses)]
    clip = Clip.from_tracks(f"corridor-{seed}", tracks, frame_numbers, 25, IMAGE_SIZE)
    return replace(clip, declared_camera="corridor")


def create_normal_clips():
    return [simulate_corridor_clip(seed) for seed in range(30)]
