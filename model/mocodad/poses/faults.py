"""Injects the typical faults of real pose estimators and cameras into tracks."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import numpy as np
from scipy.signal import lfilter

from mocodad.poses.clip import Clip
from mocodad.poses.geometry import compute_centres_and_heights
from mocodad.poses.sides import swap_sides
from mocodad.poses.skeleton import (
    JOINT_COUNT,
    MIN_CONFIDENCE,
    MIN_JOINTS,
    Doubles,
    Floats,
    Mask,
    as_points,
)

type FaultInjector = Callable[[Floats, float, np.random.Generator], tuple[Floats, Mask]]

# Each joint's relative jitter: face, shoulders, elbows, wrists, hips, knees and ankles.
_RELATIVE_JITTER = np.repeat([0.6, 0.8, 1.2, 1.7, 1.0, 1.2, 1.5], [5, 2, 2, 2, 2, 2, 2])[:, None]
# Groups of joints that furniture, the image border or the body itself occlude together.
_OCCLUSION_GROUPS = (
    *[[0, 1, 2, 3, 4], [0, 1, 2], [1, 3], [2, 4]],  # face
    *[[9], [10], [7, 9], [8, 10], [9, 10]],  # arms
    *[[13, 15], [14, 16], [15, 16], [13, 14, 15, 16], [11, 12, 13, 14, 15, 16]],  # legs
)
# Masks of the left-right pairs that swap together: all, arms, legs, or legs below the hips.
_SWAP_GROUPS = np.array([[1] * 8, [0, 0, 1, 1, 1, 0, 0, 0], [0] * 5 + [1] * 3, [0] * 6 + [1] * 2])
# `inject_faults` samples new faults for each segment of a track.
_SEGMENT_SECONDS = 4


def _sample_smooth_noise(rng: np.random.Generator, shape: tuple[int, ...], fps: float) -> Doubles:
    """Sample heavy-tailed noise of about unit scale, autocorrelated along axis 0 (time)."""
    decay = np.exp(-1 / (fps * rng.uniform(0.01, 0.12)))
    noise: Doubles = lfilter([np.sqrt(1 - decay**2)], [1, -decay], rng.standard_t(5, shape), axis=0)
    return noise


def _sample_frame_slice(rng: np.random.Generator, frame_count: int, max_length: float) -> slice:
    length = 1 + int(rng.uniform(0, max_length))
    start = int(rng.integers(1 - length, frame_count))
    return slice(max(start, 0), start + length)


def add_faults(poses: Floats, fps: float, rng: np.random.Generator) -> tuple[Floats, Mask]:
    """Add jitter, occlusions and left-right swaps to a short track `poses` (frames, 17, 3).

    Return the faulty poses and a mask (frames,) of the frames in which the person is detected.
    """
    frame_count, is_present = len(poses), poses[..., 2:] > 0
    poses = poses.copy()
    xy, confidence = poses[..., :2], poses[..., 2]
    body_length = np.median(compute_centres_and_heights(poses)[1])

    jitter = np.exp(rng.uniform(np.log(0.002), np.log(0.015)))
    xy += body_length * jitter * _RELATIVE_JITTER * _sample_smooth_noise(rng, xy.shape, fps)
    if rng.random() < 0.3:  # Camera shake, or jitter of the detector's bounding box.
        shake_scale = body_length * rng.uniform(0, 0.025)
        xy += shake_scale * _sample_smooth_noise(rng, (frame_count, 1, 2), fps)

    for _ in range(rng.poisson(1.2)):  # Occluded joints are missing or inaccurate.
        joints = _OCCLUSION_GROUPS[rng.integers(len(_OCCLUSION_GROUPS))]
        occluded_frames = _sample_frame_slice(rng, frame_count, 2 * frame_count)
        bias = rng.normal(size=(len(joints), 2))
        noise = _sample_smooth_noise(rng, xy[occluded_frames, joints].shape, fps) / 2
        xy[occluded_frames, joints] += body_length * rng.uniform(0, 0.05) * (bias + noise)
        confidence[occluded_frames, joints] *= rng.choice([0, 0, 0.3, 0.6])
    poses *= is_present & (poses[..., 2:] > 0)

    for _ in range(rng.poisson(0.5)):
        swapped_frames = _sample_frame_slice(rng, frame_count, 0.4 * fps)
        pair_mask = np.broadcast_to(rng.choice(_SWAP_GROUPS) > 0, (len(poses[swapped_frames]), 8))
        poses[swapped_frames] = swap_sides(poses[swapped_frames], pair_mask)

    is_detected = rng.random(frame_count) >= rng.choice([0, 0, 0.05, 0.2])
    return poses, is_detected & ((poses[..., 2] > 0).sum(axis=1) >= MIN_JOINTS)


def add_uncertainty(
    poses: Floats, difficulty: Doubles, fps: float, rng: np.random.Generator
) -> Floats:
    """Simulate an uncertain estimator on one track. `difficulty` (frames,) is from 0 to 1.

    Joints drift, and contract towards a random point of the body. Their confidence does not always
    decrease.
    """
    centres, body_lengths = compute_centres_and_heights(poses)
    noise_fps = fps / 3
    joint_factors = np.clip(0.6 + 0.5 * _sample_smooth_noise(rng, poses.shape[:2], noise_fps), 0, 1)
    uncertainty = difficulty[:, None] * joint_factors

    anchor_weight = rng.random()
    anchor_joints = as_points(poses[..., :2])[:, rng.integers(JOINT_COUNT)]
    anchors = centres + anchor_weight * (anchor_joints - centres)
    anchors = np.where(poses[..., 2].all(axis=1), anchors, centres)
    contraction = anchors[:, None, None].view(np.float32) - poses[..., :2]
    drift = 0.12 * np.median(body_lengths) * _sample_smooth_noise(rng, contraction.shape, noise_fps)
    noisy_poses = poses.copy()
    noisy_poses[..., :2] += uncertainty[..., None] * (drift + rng.random() * contraction)

    confidence_mean, confidence_spread = rng.uniform(0.45, 1.2), rng.uniform(0, 0.15)
    confidence_noise = _sample_smooth_noise(rng, uncertainty.shape, noise_fps)
    base_confidence = confidence_mean + confidence_spread * confidence_noise
    noisy_poses[..., 2] *= np.clip(
        base_confidence * (1 - rng.uniform(0.3, 1.3) * uncertainty), 0, 1
    )
    if rng.random() < 0.15:  # Some trackers interpolate undetected poses, without confidences.
        noisy_poses[rng.random(len(poses)) < difficulty, :, 2] = 1
    noisy_poses[..., 2] *= poses[..., 2] > 0
    cleaned_poses: Floats = noisy_poses * (noisy_poses[..., 2:] >= MIN_CONFIDENCE)
    return cleaned_poses


def add_distance_faults(poses: Floats, fps: float, rng: np.random.Generator) -> tuple[Floats, Mask]:
    """Simulate a small, distant person on a short track. The result is as for `add_faults`.

    Joints are intermittently missing, have larger position errors, and have a confidence of 1.
    """
    distant_poses = poses.copy()
    body_length = np.median(compute_centres_and_heights(poses)[1])
    xy, scale = distant_poses[..., :2], body_length * _RELATIVE_JITTER
    xy += scale * rng.uniform(0, 0.02) * _sample_smooth_noise(rng, xy.shape, fps)
    xy += scale * rng.uniform(0, 0.03) * rng.normal(size=(JOINT_COUNT, 2))
    visibility = rng.normal(size=JOINT_COUNT) + 0.4 * _sample_smooth_noise(rng, xy.shape[:2], fps)
    is_visible = (visibility > rng.uniform(-2, -0.3)) & (poses[..., 2] > 0)
    distant_poses[..., 2] = 1
    distant_poses *= is_visible[..., None]
    return distant_poses, is_visible.sum(axis=1) >= MIN_JOINTS


def truncate_at_border(
    poses: Floats, frame_index: int, rng: np.random.Generator
) -> tuple[Floats, Doubles]:
    """Truncate one track at an image border or occluder that crosses the pose at `frame_index`.

    The joints beyond the border are missing, or the whole pose is compressed into the visible
    region, as by an estimator that runs inside a detector's bounding box. Return the poses and the
    fraction (frames,) of each pose's joints that are beyond the border.
    """
    centres, body_lengths = compute_centres_and_heights(poses)
    displacement = centres[min(frame_index + 3, len(poses) - 1)] - centres[max(frame_index - 3, 0)]
    axis = int(rng.random() < 0.7 and displacement.imag > 0) if rng.random() < 0.7 else 1
    sign = 1 if axis or displacement.real * rng.uniform(-0.2, 1) > 0 else -1
    positions, is_present = sign * poses[..., axis], poses[..., 2] > 0
    border = np.median(positions[frame_index]) + rng.uniform(-0.1, 0.4) * body_lengths[frame_index]
    is_outside = (positions > border) & is_present
    outside_fraction = is_outside.sum(axis=1) / np.maximum(is_present.sum(axis=1), 1)

    truncated_poses = poses.copy()
    if rng.random() < 0.3:
        truncated_poses[is_outside] = 0
    else:
        present_positions = np.where(is_present, positions, border)
        min_position = present_positions.min(axis=1, keepdims=True)
        max_position = present_positions.max(axis=1, keepdims=True)
        scale = ((border - min_position) / (max_position - min_position + 1e-6)).clip(0, 1)
        compressed = min_position + (positions - min_position) * scale
        clipped = np.minimum(positions, border)
        blended = clipped + rng.random() * (compressed - clipped)
        truncated_poses[..., axis] = sign * blended * is_present
        truncated_poses[..., 2] *= np.where(is_outside, rng.uniform(0.1, 1), 1)
    is_detected = outside_fraction < rng.uniform(0.7, 1)
    return truncated_poses * is_detected[:, None, None].astype(np.float32), outside_fraction


def inject_faults(
    clip: Clip, rng: np.random.Generator, injector: FaultInjector = add_faults
) -> Clip:
    """Return `clip` with `injector` applied to each `_SEGMENT_SECONDS` segment of each track."""
    keypoints, is_detected = clip.keypoints.copy(), np.ones(len(clip.keypoints), dtype=bool)
    segment_indices = clip.times[clip.frame_indices] // _SEGMENT_SECONDS
    is_track_start = np.diff(clip.track_indices, prepend=-1) != 0
    is_segment_start = is_track_start | (np.diff(segment_indices, prepend=-1) != 0)
    fps = 1 / clip.frame_interval
    for start, end in pairwise([*np.flatnonzero(is_segment_start), len(keypoints)]):
        keypoints[start:end], is_detected[start:end] = injector(keypoints[start:end], fps, rng)
    return replace(clip, keypoints=keypoints).filter_poses(is_detected)
