"""The raw poses that a reader returns, and their conversion to a `Clip`."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np

from mocodad.errors import MocodadError
from mocodad.formatting import format_count
from mocodad.options import MAX_FPS, MAX_FRAME_NUMBER, MIN_FPS, ReaderOptions
from mocodad.poses.association import Associator
from mocodad.poses.cleaning import clean_poses
from mocodad.poses.clip import NO_POSES, Clip
from mocodad.poses.messages import Header
from mocodad.poses.readers.times import infer_frame_rate
from mocodad.poses.skeleton import Doubles, Floats, Indices, PoseError
from mocodad.poses.timing import is_pause
from mocodad.poses.tracking import NO_ID, compute_deduplication_mask
from mocodad.poses.windows import WINDOW_LENGTH, link_tracks

MAX_CLIP_FRAMES = 5_000_000
RESTART_GAP_SECONDS = 1.0
"""The time inserted where the tracks restart, which keeps a clip's times increasing."""

# In frame-major order, at least this fraction of poses have the same frame as the previous pose.
_MIN_SAME_FRAME_FRACTION = 0.1


@dataclass(slots=True, eq=False)
class Detections:
    """Pose i is `poses[i]` (joints, 3), with the track ID `ids[i]` and frame number `frames[i]`.

    The clip spans at least `first_frame` to `last_frame`. A format that lists every frame sets
    `frame_numbers` and `times` instead, and `frames` indexes those. `timestamps` has one value per
    pose, in any unit. `header` is the metadata that the files declare.
    """

    frames: Indices
    ids: list[str]
    poses: Floats = field(default_factory=NO_POSES.copy)
    first_frame: int = 0
    last_frame: int = 0
    frame_numbers: Indices | None = None
    times: Doubles | None = None
    timestamps: Doubles | None = None
    header: Header = field(default_factory=Header)
    warnings: list[str] = field(default_factory=list)

    def to_clip(
        self, name: str, options: ReaderOptions, default_fps: float
    ) -> tuple[Clip, Counter[str]]:
        """Return the clip, and the count of skipped poses by reason. `poses` must be COCO-17."""
        size = options.size or self.header.size
        fps, pose_seconds = self._resolve_frame_rate(options, default_fps)
        index_by_id = {NO_ID: 0}
        tracks = np.array(
            [index_by_id.setdefault(track_id, len(index_by_id)) for track_id in self.ids], np.int64
        )
        if self.frame_numbers is None or self.times is None:
            frame_numbers, times, frames = self._build_timeline(tracks, fps)
            if pose_seconds is not None:
                occupied_frames, first_poses = np.unique(frames, return_index=True)
                offsets = pose_seconds[first_poses] - times[occupied_frames]
                times = times + np.interp(times, times[occupied_frames], offsets)
                times -= times[0] - frame_numbers[0] / fps
        else:
            frame_numbers, times, frames = self.frame_numbers, self.times, self.frames
        try:
            keypoints, is_usable = clean_poses(self.poses, size)
        except PoseError as error:
            raise MocodadError(f"frame {frame_numbers[frames[error.index]]}: {error}") from None

        track_ids = list(index_by_id)
        usable_rows = np.flatnonzero(is_usable)
        usable_rows = usable_rows[frames[usable_rows].argsort(kind="stable")]
        has_positional_ids = self.frame_numbers is None and _has_positional_ids(
            track_ids, tracks[usable_rows], frames[usable_rows], keypoints[usable_rows], times
        )
        if has_positional_ids:
            self.warnings.append("the track IDs are per-frame indices, so new IDs are assigned")
        if has_positional_ids or not self._is_tracked(track_ids[1:], frames[tracks > 0]):
            track_ids, tracks[usable_rows] = _assign_tracks(
                keypoints[usable_rows], frames[usable_rows], frame_numbers, times
            )

        tracked_rows = usable_rows[tracks[usable_rows] > 0]
        tracked_rows = tracked_rows[tracks[tracked_rows].argsort(kind="stable")]
        clip = Clip(
            name,
            size,
            frame_numbers,
            times,
            track_ids=tuple(track_ids[1:]),
            track_indices=tracks[tracked_rows] - 1,
            frame_indices=frames[tracked_rows],
            keypoints=keypoints[tracked_rows],
            unusable_count=len(is_usable) - len(usable_rows),
            fps=fps,
            declared_camera=options.camera or self.header.camera,
        )
        is_kept = compute_deduplication_mask(clip)
        duplicate_count = int((~is_kept).sum())
        if duplicate_count:
            clip = replace(
                clip,
                track_indices=clip.track_indices[is_kept],
                frame_indices=clip.frame_indices[is_kept],
                keypoints=clip.keypoints[is_kept],
            )
        untracked_count = len(usable_rows) - len(tracked_rows)
        return clip, +Counter(untracked=untracked_count, repeated=duplicate_count)

    def _resolve_frame_rate(
        self, options: ReaderOptions, default_fps: float
    ) -> tuple[float, Doubles | None]:
        """Return the frame rate, and each pose's time in seconds if `timestamps` provide it."""
        fps = options.fps or self.header.fps or default_fps
        if self.timestamps is None or options.fps:
            return fps, None
        inferred_fps, pose_seconds = infer_frame_rate(self.frames, self.timestamps)
        if 0 < inferred_fps <= MAX_FPS:
            fps = max(inferred_fps, MIN_FPS)
        if np.isnan(inferred_fps) and len(np.unique(self.frames)) > 1:
            self.warnings.append(f"the timestamps give no frame rate, so {fps:g} fps is used")
        return fps, pose_seconds

    def _build_timeline(self, tracks: Indices, fps: float) -> tuple[Indices, Doubles, Indices]:
        """Return every frame's number and time, and each pose's frame index."""
        frame_numbers, times, frame_indices = list[Indices](), list[Doubles](), list[Indices]()
        frame_count, start_time = 0, 0.0
        restarts = _find_restarts(self.frames, tracks)
        # With several runs, it is unknown which of them `last_frame` belongs to.
        last_frame = 0 if restarts else self.last_frame
        for pose_frames in np.split(self.frames, restarts):
            run_numbers = self._fill_frame_numbers(pose_frames, last_frame, fps)
            frame_numbers.append(run_numbers)
            times.append(start_time + run_numbers / fps)
            frame_indices.append(frame_count + run_numbers.searchsorted(pose_frames))
            frame_count += len(run_numbers)
            start_time = times[-1][-1] + RESTART_GAP_SECONDS
            if frame_count > MAX_CLIP_FRAMES + 1:
                raise MocodadError(
                    f"expected at most {MAX_CLIP_FRAMES:,} frames in a clip, "
                    f"got at least {frame_count:,}"
                )
        if restarts:
            self.warnings.append(f"the frame numbers restart {format_count(len(restarts), 'time')}")
        return np.concatenate(frame_numbers), np.concatenate(times), np.concatenate(frame_indices)

    def _fill_frame_numbers(self, pose_frames: Indices, last_frame: int, fps: float) -> Indices:
        """Return the frame numbers including empty frames, at the stride of `pose_frames`."""
        occupied_frames = np.unique(pose_frames)
        min_frame = int(occupied_frames.min(initial=MAX_FRAME_NUMBER))
        max_frame = int(occupied_frames.max(initial=last_frame))
        if min_frame < 0 or max_frame > MAX_FRAME_NUMBER:
            invalid_frame = min_frame if min_frame < 0 else max_frame
            raise MocodadError(
                f"expected frame numbers from 0 to {MAX_FRAME_NUMBER:,}, got {invalid_frame}"
            )
        start = min(self.first_frame, min_frame) if max_frame <= MAX_CLIP_FRAMES else min_frame
        if max_frame - start > MAX_CLIP_FRAMES:
            raise MocodadError(
                f"expected at most {MAX_CLIP_FRAMES:,} frames in a clip, got {start} to {max_frame}"
            )
        stride = int(np.diff(occupied_frames).min()) if len(occupied_frames) > 2 else 1
        if is_pause(stride / fps):
            stride = 1
        segment_starts = np.union1d(occupied_frames, [start, max(start, max_frame)])
        lengths = np.maximum(np.diff(segment_starts, append=segment_starts[-1]) // stride, 1)
        offsets = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        frame_numbers: Indices = segment_starts.repeat(lengths) + stride * offsets
        return frame_numbers

    def _is_tracked(self, track_ids: list[str], frames: Indices) -> bool:
        """Return False if the poses have no ID, a unique ID each, or all the same ID."""
        if self.frame_numbers is not None:
            return bool(track_ids)
        if len(track_ids) == len(frames) and len(np.unique(frames)) > WINDOW_LENGTH:
            return False
        if len(track_ids) != 1:
            return bool(track_ids)
        duplicate_count = len(frames) - len(np.unique(frames))
        return duplicate_count <= (0 if track_ids == ["0"] else len(frames) / 3)


def _has_positional_ids(
    track_ids: list[str], tracks: Indices, frames: Indices, keypoints: Floats, times: Doubles
) -> bool:
    """Return whether each frame's IDs count up from the same number, and some ID changes person.

    The poses are sorted by frame.
    """
    if len(track_ids) < 3 or not tracks.all() or not all(map(str.isdecimal, track_ids[1:])):
        return False
    numeric_ids = np.array([0, *map(float, track_ids[1:])])[tracks]
    indices_in_frame = np.arange(len(frames)) - frames.searchsorted(frames)
    sorted_ids = numeric_ids[np.lexsort((numeric_ids, frames))]
    if len(np.unique(sorted_ids - indices_in_frame)) != 1:
        return False
    order = tracks.argsort(kind="stable")
    links = link_tracks(tracks[order], times[frames[order]], keypoints[order])
    is_same_track = np.diff(tracks[order]) == 0
    is_break = is_same_track & (links["previous"][1:] == 0)
    return bool((is_break & ~is_pause(np.diff(links["time"]))).any())


def _find_restarts(frames: Indices, tracks: Indices) -> list[int]:
    """Return the pose indices at which the frame number decreases and (track, frame) pairs repeat.

    A decrease alone is no restart: the file may be shuffled, or sorted by track or by name.
    """
    decreases = np.flatnonzero(np.diff(frames) < 0) + 1
    is_track_major = 0 < np.count_nonzero(np.diff(tracks)) < len(np.unique(tracks))
    if is_track_major or not 0 < len(decreases) < len(frames) / WINDOW_LENGTH:
        return []
    # Without IDs, only adjacent poses in one frame rule out track-major order.
    if not tracks.any() and np.mean(np.diff(frames) == 0) < _MIN_SAME_FRAME_FRACTION:
        return []
    order = np.lexsort((frames, tracks))
    is_duplicate = (np.diff(frames[order]) == 0) & (np.diff(tracks[order]) == 0)
    previous_occurrences = np.full(len(frames), -1)
    previous_occurrences[order[1:][is_duplicate]] = order[:-1][is_duplicate]
    run_starts = [0]
    segments = np.split(previous_occurrences, decreases)[1:]
    for start, occurrences in zip(decreases.tolist(), segments, strict=True):
        is_in_current_run = (run_starts[-1] <= occurrences) & (occurrences < start)
        if np.count_nonzero(is_in_current_run) >= WINDOW_LENGTH:
            run_starts.append(start)
    return run_starts[1:]


def _assign_tracks(
    keypoints: Floats, frames: Indices, frame_numbers: Indices, times: Doubles
) -> tuple[list[str], list[int]]:
    """Return new track IDs, preceded by `NO_ID`, and each pose's index into them."""
    index_by_id, tracks, associator = {NO_ID: 0}, list[int](), Associator()
    # As in a stream, the tracks restart after a pause between frames, empty ones included.
    run_indices = is_pause(np.diff(times, prepend=times[0])).cumsum()
    current_run = 0
    occupied_frames, first_poses = np.unique(frames, return_index=True)
    poses_by_frame = np.split(keypoints, first_poses[1:])
    for frame, poses in zip(occupied_frames.tolist(), poses_by_frame, strict=False):
        if run_indices[frame] != current_run:
            associator, current_run = Associator(), int(run_indices[frame])
        track_ids = associator.assign_ids(int(frame_numbers[frame]), times[frame], poses)
        tracks += [index_by_id.setdefault(track_id, len(index_by_id)) for track_id in track_ids]
    return list(index_by_id), tracks
