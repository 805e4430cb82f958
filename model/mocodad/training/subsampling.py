"""Subsamples clips to a maximum pose count, evenly across cameras and hours."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from mocodad.poses.clip import Clip
from mocodad.poses.skeleton import Doubles

# Poses are kept or dropped in segments of this duration, so that few windows are split.
_SEGMENT_SECONDS = 10
_SECONDS_PER_HOUR = 3600

type _RankedClip = tuple[Clip, Doubles]
"""A clip, and each pose's rank (poses,). A camera's poses with the lowest ranks are kept."""


def subsample_clips(clips: Iterable[Clip], max_poses: int, seed: int) -> list[Clip]:
    """Keep at most `max_poses` poses. Memory holds about twice that, plus the current clip.

    Cameras get equal quotas, and so do the hours of a camera. A shorter clip counts as one hour.
    Unused quota is redistributed.
    """
    rng = np.random.default_rng(seed)
    ranked_clips: list[_RankedClip] = []
    pose_count = 0
    for clip in clips:
        ranked_clips.append((clip, _rank_poses(clip, rng)))
        pose_count += len(clip.keypoints)
        if pose_count > 2 * max_poses:
            ranked_clips = _trim_clips(ranked_clips, max_poses)
            pose_count = max_poses
    if pose_count > max_poses:
        ranked_clips = _trim_clips(ranked_clips, max_poses)
    return [clip for clip, _ in ranked_clips]


def _rank_poses(clip: Clip, rng: np.random.Generator) -> Doubles:
    """Shuffle each hour's segments, and rank each pose by the pose count of earlier segments."""
    pose_segments = (clip.times[clip.frame_indices] // _SEGMENT_SECONDS).astype(np.int64)
    segments, segment_indices, pose_counts = np.unique(
        pose_segments, return_inverse=True, return_counts=True
    )
    hours = segments * _SEGMENT_SECONDS // _SECONDS_PER_HOUR
    random_keys = rng.random(len(segments))
    order = np.lexsort((random_keys, hours))
    pose_offsets = pose_counts[order].cumsum() - pose_counts[order]
    hour_offsets = pose_offsets[hours.searchsorted(hours)]
    segment_ranks = random_keys.copy()
    segment_ranks[order] += pose_offsets - hour_offsets
    return segment_ranks[segment_indices]


def _count_poses(ranked_clips: list[_RankedClip]) -> int:
    return sum(len(ranks) for _, ranks in ranked_clips)


def _trim_clips(ranked_clips: list[_RankedClip], max_poses: int) -> list[_RankedClip]:
    """Divide `max_poses` among the cameras, and keep each camera's lowest-ranked poses."""
    clips_by_camera = defaultdict(list)
    for clip, ranks in ranked_clips:
        clips_by_camera[clip.camera].append((clip, ranks))
    trimmed_clips: list[_RankedClip] = []
    remaining_poses = max_poses
    # The smallest camera is first, so that its unused quota goes to the larger ones.
    for index, camera_clips in enumerate(sorted(clips_by_camera.values(), key=_count_poses)):
        camera_ranks = np.concatenate([ranks for _, ranks in camera_clips])
        remaining_cameras = len(clips_by_camera) - index
        quota = min(len(camera_ranks), remaining_poses // remaining_cameras)
        remaining_poses -= quota
        is_selected = np.zeros(len(camera_ranks), dtype=bool)
        is_selected[camera_ranks.argsort(kind="stable")[:quota]] = True
        clip_ends = np.cumsum([len(ranks) for _, ranks in camera_clips])
        masks = np.split(is_selected, clip_ends[:-1])
        for (clip, ranks), mask in zip(camera_clips, masks, strict=True):
            if mask.any():
                trimmed_clips.append((clip.filter_poses(mask), ranks[mask]))
    return trimmed_clips
