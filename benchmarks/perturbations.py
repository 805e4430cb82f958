"""Simulates camera and tracker faults in clips. The poses are left raw, for streaming."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from mocodad.poses.clip import Clip
from mocodad.poses.sides import swap_sides
from mocodad.poses.skeleton import Floats, Mask
from mocodad.poses.windows import interpolate_poses

Rng = np.random.Generator


def _select_poses(clip: Clip, pose_mask: Mask) -> Clip:
    return replace(
        clip,
        track_indices=clip.track_indices[pose_mask],
        frame_indices=clip.frame_indices[pose_mask],
        keypoints=clip.keypoints[pose_mask],
    )


def _replace_joints(clip: Clip, joint_mask: Mask, value: Floats | tuple[float, ...]) -> Clip:
    keypoints = np.where(joint_mask[..., None], value, clip.keypoints).astype(np.float32)
    return replace(clip, keypoints=keypoints)


def _translate_frames(clip: Clip, offsets: np.ndarray) -> Clip:
    """Translate each frame's present joints by `offsets` (frames, 2), in pixels."""
    pose_offsets = np.pad(offsets, ((0, 0), (0, 1)))[clip.frame_indices, None]
    return _replace_joints(clip, clip.keypoints[..., 2] > 0, clip.keypoints + pose_offsets)


def drop_detections(clip: Clip, rng: Rng) -> Clip:
    return _select_poses(clip, rng.random(len(clip.keypoints)) >= 0.1)


def swap_random_sides(clip: Clip, rng: Rng) -> Clip:
    """Swap left and right in 10% of the poses: in the whole body, the arms or the legs."""
    pair_masks = np.array([[1] * 8, [0, 0, 1, 1, 1, 0, 0, 0], [0] * 5 + [1] * 3], dtype=bool)
    pose_count = len(clip.keypoints)
    swapped_pairs = rng.choice(pair_masks, pose_count) & (rng.random((pose_count, 1)) < 0.1)
    return replace(clip, keypoints=swap_sides(clip.keypoints, swapped_pairs))


def _compute_border_y(clip: Clip) -> float:
    """Return the y of a bottom image border that would crop the lowest 20% of the joints."""
    return float(np.quantile(clip.keypoints[..., 1], 0.8).round())


def crop_at_border(clip: Clip, rng: Rng) -> Clip:
    return _replace_joints(clip, clip.keypoints[..., 1] > _compute_border_y(clip), (0, 0, 0))


def clamp_to_border(clip: Clip, rng: Rng) -> Clip:
    border_y = _compute_border_y(clip)
    clamped_keypoints = clip.keypoints.copy()
    clamped_keypoints[..., 1:] = border_y, 0.55
    return _replace_joints(clip, clip.keypoints[..., 1] > border_y, clamped_keypoints)


def insert_sentinel_joints(clip: Clip, rng: Rng) -> Clip:
    """Set the missing joints, and 5% of the others, to (−1, −1) with full confidence."""
    is_missing = (clip.keypoints[..., 2] == 0) | (rng.random(clip.keypoints.shape[:2]) < 0.05)
    return _replace_joints(clip, is_missing, (-1, -1, 1))


def repeat_frames(clip: Clip, rng: Rng) -> Clip:
    """Keep every third frame, and repeat it over the next two."""
    is_kept = (clip.frame_indices % 3 == 0) & (clip.frame_indices + 2 < len(clip.frame_numbers))
    subsampled = _select_poses(clip, is_kept)
    return replace(
        clip,
        track_indices=subsampled.track_indices.repeat(3),
        frame_indices=(subsampled.frame_indices[:, None] + np.arange(3)).ravel(),
        keypoints=subsampled.keypoints.repeat(3, axis=0),
    )


def simulate_pan(clip: Clip, rng: Rng) -> Clip:
    """Pan horizontally at 200 pixels per second for one second, from a random time."""
    elapsed_seconds = clip.times - rng.uniform(clip.times[0] + 1, clip.times[-1] - 2)
    velocity = [rng.choice([-200, 200]), 0]
    return _translate_frames(clip, elapsed_seconds.clip(0, 1)[:, None] * velocity)


def simulate_shake(clip: Clip, rng: Rng) -> Clip:
    """Translate each frame by independent Gaussian noise with σ = 3 pixels on each axis."""
    return _translate_frames(clip, rng.normal(0, 3, (len(clip.frame_numbers), 2)))


PERTURBATIONS: dict[str, Callable[[Clip, Rng], Clip]] = {
    "10% of detections missed": drop_detections,
    "left and right flipped": swap_random_sides,
    "joints past a border missing": crop_at_border,
    "the same joints pinned to it": clamp_to_border,
    "joints at (-1, -1)": insert_sentinel_joints,
    "each picture three times": repeat_frames,
    "a one-second pan": simulate_pan,
    "3 pixels of shake": simulate_shake,
}


def mask_head(clip: Clip) -> Clip:
    return _replace_joints(clip, np.arange(17) < 5, (0, 0, 0))


def resample_clip(clip: Clip, fps: float) -> Clip:
    """Resample `clip` to `fps` by interpolation, which also smooths its noise."""
    positions = np.arange(0, len(clip.frame_numbers) - 1, clip.fps / fps)
    source_indices = (positions + 1e-6).astype(int)
    fractions = (positions - source_indices).round(4).astype(np.float32)
    tracks = []
    for track_index, track_id in enumerate(clip.track_ids):
        is_in_track = clip.track_indices == track_index
        row_by_frame = np.full(len(clip.frame_numbers) + 1, -1)
        row_by_frame[clip.frame_indices[is_in_track]] = np.flatnonzero(is_in_track)
        previous_rows = row_by_frame[source_indices]
        next_rows = row_by_frame[source_indices + (fractions > 0)]
        frames = np.flatnonzero((previous_rows >= 0) & (next_rows >= 0))
        poses = interpolate_poses(
            clip.keypoints, previous_rows[frames], next_rows[frames], fractions[frames]
        )
        tracks.append((track_id, frames, poses))
    return Clip.from_tracks(clip.name, tracks, np.arange(len(positions)), fps, clip.size)


def concatenate_clips(clips: Sequence[Clip], gap_seconds: float) -> tuple[Clip, list[int]]:
    """Concatenate `clips` with unique track IDs, and `gap_seconds` of empty frames after each.

    Also return each clip's first frame index, followed by the total frame count.
    """
    tracks = []
    offsets = [0]
    for clip in clips:
        for track_index, track_id in enumerate(clip.track_ids):
            is_in_track = clip.track_indices == track_index
            frame_indices = offsets[-1] + clip.frame_indices[is_in_track]
            tracks.append((f"{clip.name} {track_id}", frame_indices, clip.keypoints[is_in_track]))
        offsets.append(offsets[-1] + len(clip.frame_numbers) + round(gap_seconds * clip.fps))
    return Clip.from_tracks("in a row", tracks, np.arange(offsets[-1]), clips[0].fps), offsets
