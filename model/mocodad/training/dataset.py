"""Filters training clips as they are read, and counts the skipped poses."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from mocodad.formatting import format_count, format_names
from mocodad.options import DEFAULT_FPS, MAX_POSES
from mocodad.poses.clip import Clip
from mocodad.poses.skeleton import MIN_JOINTS, Mask
from mocodad.poses.windows import compute_window_duration, find_windows
from mocodad.training.subsampling import subsample_clips


@dataclass(slots=True)
class TrainingDataset:
    """The selected `clips`, and counts over all clips that were read. `fps` is the first clip's."""

    fps: float = DEFAULT_FPS
    clips: list[Clip] = field(default_factory=list)
    clip_count: int = 0
    track_count: int = 0
    pose_count: int = 0
    unusable_pose_count: int = 0
    abnormal_pose_count: int = 0
    windowless_pose_count: int = 0
    windowless_clip_names: list[str] = field(default_factory=list)

    def format_summary(self) -> Iterator[str]:
        """Yield a line of totals, then one line for each reason that input was skipped."""
        yield (
            f"Read {format_count(self.clip_count, 'clip')} at {self.fps:g} fps: "
            f"{format_count(self.track_count, 'track')} and {format_count(self.pose_count, 'pose')}"
        )
        selected_count = sum(len(clip.keypoints) for clip in self.clips)
        filtered_count = (
            self.unusable_pose_count + self.abnormal_pose_count + self.windowless_pose_count
        )
        excess_count = self.pose_count - filtered_count - selected_count
        window_seconds = compute_window_duration(self.fps)
        for pose_count, reason in (
            (self.unusable_pose_count, f"with under {MIN_JOINTS} joints, or all at one point"),
            (self.abnormal_pose_count, "in labelled intervals"),
            (self.windowless_pose_count, f"in track segments shorter than {window_seconds:.2g} s"),
            (excess_count, "over --max-poses, evenly across cameras and hours"),
        ):
            if pose_count:
                yield f"Skipped {format_count(pose_count, 'pose')} {reason}"
        if names := self.windowless_clip_names:
            yield (
                f"Skipped {format_count(len(names), 'clip')} with no window: {format_names(names)}"
            )


def build_dataset(
    clips: Iterable[Clip],
    *,
    get_abnormal_mask: Callable[[Clip], Mask] | None = None,
    max_poses: int = MAX_POSES,
    seed: int = 0,
) -> TrainingDataset:
    """Filter and subsample `clips` one at a time. `get_abnormal_mask` marks frames to exclude."""
    dataset = TrainingDataset()

    def iter_filtered_clips() -> Iterator[Clip]:
        for clip in clips:
            normal_clip = clip
            if get_abnormal_mask:
                is_abnormal = get_abnormal_mask(clip)[clip.frame_indices]
                normal_clip = clip.filter_poses(~is_abnormal)
            if not dataset.clip_count:
                dataset.fps = normal_clip.fps
            is_in_window = _compute_window_coverage(normal_clip, dataset.fps)
            dataset.clip_count += 1
            dataset.track_count += len(clip.track_ids)
            dataset.pose_count += len(clip.keypoints) + clip.unusable_count
            dataset.unusable_pose_count += clip.unusable_count
            dataset.abnormal_pose_count += len(clip.keypoints) - len(normal_clip.keypoints)
            dataset.windowless_pose_count += int((~is_in_window).sum())
            if is_in_window.any():
                yield normal_clip.filter_poses(is_in_window)
            else:
                dataset.windowless_clip_names.append(normal_clip.name)

    dataset.clips = subsample_clips(iter_filtered_clips(), max_poses, seed)
    return dataset


def _compute_window_coverage(clip: Clip, fps: float) -> Mask:
    """Return a mask (poses,) of the poses that at least one window spans."""
    indices, pose_count = find_windows(clip, fps).indices, len(clip.keypoints)
    start_counts = np.bincount(indices.before[:, 0], minlength=pose_count + 1)
    end_counts = np.bincount(indices.ends + 1, minlength=pose_count + 1)
    return (start_counts - end_counts).cumsum()[:pose_count] > 0
