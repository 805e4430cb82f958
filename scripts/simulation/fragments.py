"""The faults of tracks of small, distant people in a crowd.

Each function takes one track's `poses` (frames, 17, 3), in which an undetected frame is all zeros.
"""

import numpy as np

from mocodad.poses.geometry import compute_centres_and_heights
from mocodad.poses.skeleton import JOINT_COUNT, MIN_JOINTS, Doubles, Floats, Mask, as_points

type Rng = np.random.Generator

# How readily each joint is lost: face, shoulders, elbows, wrists, hips, knees and ankles.
_JOINT_LOSS_BIASES = np.repeat([0.5, -1.2, 0.6, 1.0, -1.0, -0.7, -0.4], [5, 2, 2, 2, 2, 2, 2])


def _to_xy(points: np.ndarray) -> Doubles:
    return np.stack([points.real, points.imag], axis=-1)


def _drop_unusable(poses: Floats) -> Floats:
    is_present = poses[..., 2:] > 0
    usable_poses: Floats = (
        poses * is_present * (is_present.sum(axis=1, keepdims=True) >= MIN_JOINTS)
    )
    return usable_poses


def add_low_resolution_faults(poses: Floats, rng: Rng) -> Floats:
    """Simulate a person of 25 to 120 pixels, whose joints come and go, and have no confidences."""
    _, body_lengths = compute_centres_and_heights(poses)
    pixel_size = body_lengths.max() / np.exp(rng.uniform(np.log(25), np.log(120)))
    faulty_poses = poses.copy()
    faulty_poses[..., :2] += 0.5 * pixel_size * rng.standard_t(4, (len(poses), JOINT_COUNT, 2))
    losses = _JOINT_LOSS_BIASES + rng.normal(0, 0.5, JOINT_COUNT)
    losses = losses + rng.normal(0, rng.uniform(0.2, 0.7), (len(poses), JOINT_COUNT))
    faulty_poses[..., 2] = (losses < rng.uniform(0.3, 1.3)) & (poses[..., 2] > 0)
    return _drop_unusable(faulty_poses)


def sample_intermittent_mask(frame_count: int, rng: Rng) -> Mask:
    """Sample the frames in which a person is detected, in short runs with gaps between them."""
    mean_run_lengths = np.tile([rng.uniform(1, 8), rng.uniform(1, 6)], frame_count)
    run_lengths = rng.geometric(1 / mean_run_lengths)
    is_detected_run = np.arange(len(run_lengths)) % 2 == 0
    is_detected: Mask = is_detected_run.repeat(run_lengths)[:frame_count]
    return is_detected


def distort_poses(poses: Floats, frame_mask: Mask, rng: Rng) -> Floats:
    """Replace the frames in `frame_mask` by wrong estimates: shrunken, tilted, noisy and partial.

    Estimators return these for someone who is nearly hidden, or is leaving the image.
    """
    selected = poses[frame_mask]
    shape = len(selected), JOINT_COUNT
    centres, body_lengths = compute_centres_and_heights(selected)
    offsets = as_points(selected[..., :2]) - centres[:, None]
    # The distortion is constant in some tracks, and changes with every frame in others.
    scale, shift, tilt = rng.normal(size=(3, 1, 1)) + rng.random() * rng.normal(
        size=(3, len(selected), 1)
    )
    offsets = offsets.real + 1j * offsets.imag * np.clip(0.7 + 0.25 * scale, 0.2, 1.2)
    offsets *= rng.uniform(0.6, 1.1) * np.exp(0.3j * tilt)
    noise = rng.uniform(0, 0.12) * (rng.normal(size=shape) + 1j * rng.normal(size=shape))
    points = centres[:, None] + offsets + body_lengths[:, None] * (noise + 0.15j * shift)
    selected[..., :2] = _to_xy(points)
    selected[..., 2] *= rng.random(shape) > rng.uniform(0, 0.5)
    distorted_poses = poses.copy()
    distorted_poses[frame_mask] = selected
    return _drop_unusable(distorted_poses)


def shrink_poses(poses: Floats, progress: Doubles, rng: Rng) -> Floats:
    """Shrink each pose by `progress` (frames,), from 0 to 1, about a point near or below its feet.

    An estimator fits a whole body into whatever part of someone is still in view, or jumps to a
    smaller person further away.
    """
    centres, body_lengths = compute_centres_and_heights(poses)
    pivots = centres + body_lengths * complex(rng.normal(0, 0.25), rng.uniform(0, 0.9))
    offsets = as_points(poses[..., :2]) - pivots[:, None]
    height_reduction = rng.uniform(0.35, 0.85)
    width_reduction = height_reduction * rng.random() ** 0.5
    reductions = offsets.real * width_reduction + 1j * offsets.imag * height_reduction
    shrunken_poses = poses.copy()
    shrunken_poses[..., :2] -= _to_xy(progress[:, None] * reductions)
    return _drop_unusable(shrunken_poses)


def switch_identity(poses: Floats, frame_mask: Mask, rng: Rng) -> Floats:
    """Replace the frames in `frame_mask` by a nearby person's, as when a tracker swaps two IDs.

    The other person is this one at another time, with another size and position.
    """
    centres, body_lengths = compute_centres_and_heights(poses)
    other_poses = np.roll(poses, rng.integers(len(poses)), axis=0)
    other_centres, _ = compute_centres_and_heights(other_poses)
    offsets = as_points(other_poses[..., :2]) - other_centres[:, None]
    if rng.random() < 0.5:
        offsets = -offsets.conj()
    shift = body_lengths * complex(*rng.normal(0, 0.3, 2))
    points = (centres + shift)[:, None] + offsets * np.exp(rng.normal(0, 0.3))
    other_poses[..., :2] = _to_xy(points)
    other_poses *= (body_lengths > 0)[:, None, None]
    return _drop_unusable(np.where(frame_mask[:, None, None], other_poses, poses))


def add_crowd_faults(poses: Floats, seconds: Doubles, rng: Rng) -> Floats:
    """Break a track up as a crowd does: by gaps, swapped IDs, and wrong poses where it ends."""
    if rng.random() < 0.5:
        start_time = rng.uniform(-1.5, 2)
        is_switched = (seconds > start_time) & (seconds < start_time + rng.exponential(2))
        poses = switch_identity(poses, is_switched, rng)
    if rng.random() < 0.25:
        poses = distort_poses(poses, rng.random(len(poses)) < rng.uniform(0, 0.4), rng)
    if rng.random() < 0.7:
        end_time = rng.uniform(-1, 2)
        fault_seconds = 0.1 + rng.exponential(0.5)
        progress = np.clip((seconds - end_time) / fault_seconds + 1, 0, 1)
        if rng.random() < 0.7:
            poses = shrink_poses(poses, progress ** rng.choice([0.01, 1]), rng)
        if rng.random() < 0.6:
            poses = distort_poses(poses, progress > rng.uniform(0, 0.6), rng)
        poses[seconds > end_time] = 0
        if rng.random() < 0.25:
            poses[seconds < end_time - rng.exponential(0.8) - 0.1] = 0
        elif rng.random() < 0.3:  # The last poses come after a gap.
            poses[(seconds < end_time - 0.2) & (seconds > end_time - rng.uniform(0.3, 1.5))] = 0
    if rng.random() < 0.5:
        poses = poses * sample_intermittent_mask(len(poses), rng)[:, None, None]
    return poses
