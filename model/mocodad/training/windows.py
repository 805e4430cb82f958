"""Window pools, and the split of clips into training and held-out sets."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from mocodad.errors import MocodadError
from mocodad.formatting import format_count
from mocodad.options import FALSE_ALARM_PREFIX
from mocodad.poses.clip import Clip
from mocodad.poses.skeleton import Indices
from mocodad.poses.windows import WINDOW_LENGTH, Batch, find_windows, hash_camera, interpolate_poses

MIN_WINDOWS = 200

_HELD_OUT_FRACTION = 0.1
# When whole clips are held out, their fraction may differ from the target by up to this factor.
_HELD_OUT_TOLERANCE = 4


class WindowPool:
    """The windows of many clips. Each pose is stored once, and windows are gathered on demand."""

    def __init__(self, clips: Sequence[Clip], fps: float) -> None:
        clip_indices = [find_windows(clip, fps).indices for clip in clips]
        window_counts = [len(indices.ends) for indices in clip_indices]
        clip_offsets = np.cumsum([0, *(len(clip.keypoints) for clip in clips[:-1])])
        offsets = clip_offsets.repeat(window_counts)[:, None]
        self._keypoints = np.concatenate([clip.keypoints for clip in clips])
        self._before = np.concatenate([indices.before for indices in clip_indices]) + offsets
        self._after = np.concatenate([indices.after for indices in clip_indices]) + offsets
        self._blend = np.concatenate([indices.blend for indices in clip_indices])
        image_sizes = np.array([clip.size or (0, 0) for clip in clips], np.float32)
        self._image_sizes = image_sizes.repeat(window_counts, axis=0)
        camera_keys = np.array([hash_camera(clip.camera) for clip in clips])
        self._camera_keys = camera_keys.repeat(window_counts)

    def __len__(self) -> int:
        return len(self._blend)

    def __getitem__(self, indices: Indices) -> Batch:
        keypoints = interpolate_poses(
            self._keypoints, self._before[indices], self._after[indices], self._blend[indices]
        )
        return Batch(keypoints, self._image_sizes[indices], self._camera_keys[indices])

    def sample_windows(self, max_count: int) -> Batch:
        """Return up to `max_count` windows, evenly spaced and in order."""
        positions = np.linspace(0, len(self) - 1, min(max_count, len(self)))
        return self[positions.round().astype(np.int64)]


def count_windows(clips: Sequence[Clip], fps: float, min_total: int = MIN_WINDOWS) -> list[int]:
    """Return each clip's window count. Raise `MocodadError` if the sum is under `min_total`."""
    window_counts = [len(find_windows(clip, fps)) for clip in clips]
    total = sum(window_counts)
    if total < min_total:
        raise MocodadError(
            f"insufficient training data: found {format_count(total, 'window')}, expected at "
            f"least {min_total}. A window is one track in {WINDOW_LENGTH} consecutive frames"
        )
    return window_counts


def split_clips(
    clips: Sequence[Clip], fps: float, seed: int
) -> tuple[list[Clip], list[Clip], bool]:
    """Return the training clips, the held-out clips, and whether whole clips were held out.

    About `_HELD_OUT_FRACTION` of the windows are held out. Adjacent windows are nearly identical,
    so only whole clips show how unseen data scores. With too few clips, the end of each clip is
    held out.
    """
    window_counts = count_windows(clips, fps)
    # Never hold out exported false alarms: they are meant to be learnt, and would raise the
    # calibrated thresholds.
    false_alarms = {
        clip for clip in clips if clip.name.rpartition("/")[2].startswith(FALSE_ALARM_PREFIX)
    }
    eligible_window_count = sum(
        count for clip, count in zip(clips, window_counts, strict=True) if clip not in false_alarms
    )
    if eligible_window_count < MIN_WINDOWS:
        false_alarms = set()
    permutation = np.random.default_rng(seed).permutation(len(clips)).tolist()
    candidate_indices = [index for index in permutation if clips[index] not in false_alarms]
    camera_clip_counts = Counter(clips[index].camera for index in candidate_indices)
    # Keep a declared camera's only clip, or that camera would never be learnt. If the camera is
    # only inferred from the clip's name, its only clip is among the last candidates.
    candidate_indices.sort(key=lambda index: camera_clip_counts[clips[index].camera] == 1)

    target_count = _HELD_OUT_FRACTION * sum(window_counts)
    max_count = _HELD_OUT_TOLERANCE * target_count
    held_out_indices: set[int] = set()
    held_out_count = 0
    for index in candidate_indices:
        clip = clips[index]
        is_removable = camera_clip_counts[clip.camera] > 1 or not clip.declared_camera
        is_within_limit = held_out_count + window_counts[index] <= max_count
        if is_removable and held_out_count < target_count and is_within_limit:
            held_out_indices.add(index)
            camera_clip_counts[clip.camera] -= 1
            held_out_count += window_counts[index]
    if held_out_count >= target_count / _HELD_OUT_TOLERANCE:
        train_clips = [clip for index, clip in enumerate(clips) if index not in held_out_indices]
        return train_clips, [clips[index] for index in sorted(held_out_indices)], True

    train_clips, held_out_clips = [], []
    for clip, window_count in zip(clips, window_counts, strict=True):
        if clip in false_alarms:
            train_clips.append(clip)
        elif window_count:
            start_frames = np.sort(find_windows(clip, fps).first_frame_indices)
            split_frame = start_frames[int(window_count * (1 - _HELD_OUT_FRACTION))]
            is_held_out = clip.frame_indices >= split_frame
            train_clips.append(clip.filter_poses(~is_held_out))
            held_out_clips.append(clip.filter_poses(is_held_out))
    count_windows(train_clips, fps, min_total=MIN_WINDOWS // 2)
    return train_clips, held_out_clips, False
