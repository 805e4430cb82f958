"""Scores camera streams frame by frame, with the same windows and frame scores as for a file."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from typing import Literal, NamedTuple

import numpy as np

from mocodad.compilation import compile_kernel
from mocodad.measures.frame_score import UNSCORED, FrameScore, apply_window_scores, select_scored
from mocodad.poses.association import Associator
from mocodad.poses.clip import NO_POSES, Frame
from mocodad.poses.geometry import copy_pose
from mocodad.poses.links import Link, index_windows, link_poses
from mocodad.poses.skeleton import POSE_DTYPE, Doubles, Floats, ImageSize, Indices, Mask
from mocodad.poses.timing import TIME_TOLERANCE_SECONDS, FrameClock, TimeFault, is_pause
from mocodad.poses.tracking import NO_ID, select_duplicate
from mocodad.poses.windows import (
    Batch,
    compute_pose_offsets,
    compute_window_duration,
    hash_camera,
    interpolate_poses,
)
from mocodad.rows import Arena, Rows, Span, get_dtype

type WarningCode = Literal[
    "tracks_restarted",
    "untracked_poses",
    "repeated_id",
    "tracks_too_short",
    "model_failed",
    "camera_moving",
    "axes_swapped",
    "not_upright",
    TimeFault,
]

LOG_SECONDS = 5.0
"""For how long a stream's poses are kept."""
_MAX_LOGGED_POSES = 200_000


class PoseRow:
    """What a stream knows about a pose.

    Attributes:
        frame: The frame number.
        track: The key of its track ID in `Stream.track_keys`.
        person: The person number, which the incident tracker sets.
        live_score: The score of the window that ends here: NaN if it failed, or else `UNSCORED`.
    """

    frame: int
    track: int
    person: int
    live_score: float


class PoseColumns(NamedTuple):
    """The columns of a pose log. `final_scores` rise until their frame is final."""

    keypoints: Floats
    links: Rows[Link]
    rows: Rows[PoseRow]
    final_scores: Doubles


def create_pose_log(row_count: int = 0) -> Arena:
    """Return an arena of `PoseColumns`, in which each stream has its poses in order of arrival."""
    return Arena(POSE_DTYPE, get_dtype(Link), get_dtype(PoseRow), np.float64, row_count=row_count)


class LoggedFrame(NamedTuple):
    """A frame whose poses have the serial numbers from `start` up to `end` in the pose log.

    `index` counts the stream's frames, and skips a value wherever the log was cleared.
    `reported_time` is the time that the camera sent, which `time` may have corrected.
    """

    index: int  # type: ignore[assignment]
    number: int
    time: float
    reported_time: float
    track_ids: tuple[str, ...]
    start: int
    end: int


@dataclass(slots=True, eq=False)
class Stream:
    """One camera's recent frames. Their poses are in the pose log, at `slot`.

    Attributes:
        camera: The camera name, which selects the scene model.
        associator: If set, the stream assigns the track IDs itself.
        track_keys: An integer for each recent track ID: the serial number of its first pose.
        frames: The last `LOG_SECONDS` of frames. The last `open_count` have no final scores yet.
        frame_count: The next frame's index.
        pose_count: The next pose's serial number.
        unscored_seconds: For how long people have been in view with no window for any of them.
    """

    slot: int
    camera_fps: float
    size: ImageSize | None = None
    camera: str | None = None
    associator: Associator | None = None
    clock: FrameClock = field(default_factory=FrameClock)
    track_keys: dict[str, int] = field(default_factory=dict)
    frames: deque[LoggedFrame] = field(default_factory=deque)
    open_count: int = 0
    frame_count: int = 0
    pose_count: int = 0
    unscored_seconds: float = 0


@dataclass(slots=True, eq=False)
class StreamResult:
    """The result for one frame, or for a flush, in which case `frame` and `logged` are None.

    Attributes:
        track_keys: The stream's, which a restart later in the step replaces.
        frame: The frame with corrected track IDs and time.
        is_restarted: The tracks start anew, after a flush or because time or frames went back.
        is_paused: The frame follows a pause.
        elapsed_seconds: The time since the previous frame, if the tracks continue.
        live_scores: By track ID.
        final_scores: The frames that this one finalised.
    """

    stream: Stream
    track_keys: dict[str, int]
    frame: Frame | None
    logged: LoggedFrame | None
    is_restarted: bool
    is_paused: bool
    elapsed_seconds: float
    warnings: list[WarningCode]
    live_scores: dict[str, float]
    final_scores: list[FrameScore]


class StreamStep:
    """Builds the windows for frames from many streams as one batch.

    Call `add_frame` for each frame, score `build_windows()`, pass the scores to `apply_scores`, and
    then call `trim_logs`. A stream may be in only one step at a time. `fps` is the checkpoint's.
    """

    def __init__(self, pose_log: Arena, fps: float) -> None:
        self.results: list[StreamResult] = []
        self._log, self._fps = pose_log, fps
        self._window_seconds = compute_window_duration(fps)
        self._pose_counts: dict[Stream, int] = {}  # In each stream's latest frame.
        self._keypoints, self._track_keys = [NO_POSES], list[int]()
        # For each frame: its slot, number, pose count and camera key; its time and image size.
        self._frame_integers: list[int] = []
        self._frame_floats: list[float] = []

    def add_frame(self, stream: Stream, frame: Frame | None) -> StreamResult:
        """Add a frame, or None for a flush. A `DuplicateFrameError` leaves all state unchanged.

        The result has its scores after `apply_scores`.
        """
        result = StreamResult(
            stream, stream.track_keys, None, None, frame is None, False, 0, [], {}, []
        )
        if frame is None:
            stream.clock = FrameClock()
        else:
            time = self._advance_clock(frame, result)
        if stream.associator and (result.is_restarted or result.is_paused):
            stream.associator = Associator()
        if result.is_restarted:
            stream.track_keys = result.track_keys = {}
            stream.frame_count += 1
        if frame is not None:
            self._log_frame(frame, time, result)
        self._pose_counts[stream] = len(frame.track_ids) if frame else 0
        self.results.append(result)
        return result

    def _advance_clock(self, frame: Frame, result: StreamResult) -> float:
        clock = result.stream.clock
        previous = clock.last
        time, is_broken, fault = clock.advance_frame(
            frame.number, frame.time, result.stream.camera_fps
        )
        if previous and is_broken:
            result.warnings.append("tracks_restarted")
            result.is_paused = is_pause(time - previous.time)
            result.is_restarted = not result.is_paused
        elif previous:
            result.elapsed_seconds = time - previous.time
        if fault:
            result.warnings.append(fault)
        return time

    def _log_frame(self, frame: Frame, time: float, result: StreamResult) -> None:
        stream, reported_time = result.stream, frame.time
        if time != reported_time:
            frame = Frame(frame.number, time, frame.track_ids, frame.keypoints)
        if stream.associator:
            assigned_ids = stream.associator.assign_ids(frame.number, time, frame.keypoints)
            frame = Frame(frame.number, time, tuple(assigned_ids), frame.keypoints)
        elif len({NO_ID, *frame.track_ids}) <= len(frame.track_ids):
            frame = self._drop_duplicates(frame, result)
        start, end = stream.pose_count, stream.pose_count + len(frame.track_ids)
        result.frame = frame
        result.logged = LoggedFrame(
            stream.frame_count, frame.number, time, reported_time, frame.track_ids, start, end
        )
        stream.frame_count, stream.pose_count = stream.frame_count + 1, end
        self._keypoints.append(frame.keypoints)
        self._track_keys += map(stream.track_keys.setdefault, frame.track_ids, count(start))
        self._frame_integers += stream.slot, frame.number, end - start, hash_camera(stream.camera)
        self._frame_floats += time, *(stream.size or (0, 0))

    def _drop_duplicates(self, frame: Frame, result: StreamResult) -> Frame:
        """Return `frame` with exactly one pose for each track ID, and no pose without an ID."""
        indices_by_id = defaultdict(list)
        for index, track_id in enumerate(frame.track_ids):
            indices_by_id[track_id].append(index)
        if indices_by_id.pop(NO_ID, None):
            result.warnings.append("untracked_poses")
        if any(len(indices) > 1 for indices in indices_by_id.values()):
            result.warnings.append("repeated_id")
        for track_id, indices in indices_by_id.items():
            if len(indices) > 1:
                duplicates = frame.keypoints[indices]
                previous = self._find_last_pose(result.stream, track_id)
                time, pose = previous or (-math.inf, duplicates[0])
                indices[0] = indices[select_duplicate(duplicates, pose, frame.time - time)]
        return frame.select_poses(sorted(indices[0] for indices in indices_by_id.values()))

    def _find_last_pose(self, stream: Stream, track_id: str) -> tuple[float, Floats] | None:
        """Return the time and the keypoints of the track's latest pose, if it has one."""
        if track_id not in stream.track_keys:
            return None
        for result in reversed(self.results):
            if result.stream is stream and (frame := result.frame) and track_id in frame.track_ids:
                return frame.time, frame.keypoints[frame.track_ids.index(track_id)]
        keypoints, links, rows, _ = self._log.get_rows(stream.slot)
        indices = np.flatnonzero(rows["track"] == stream.track_keys[track_id])
        return (links[indices[-1]].time, keypoints[indices[-1]]) if len(indices) else None

    def build_windows(self) -> Batch:
        """Append the frames' poses to the log, and return the windows that end at them."""
        indices, previous_indices, min_indices, frames = self._append_poses()
        keypoints, links, *_ = self._log.columns
        link_poses(links, keypoints, indices, previous_indices)
        windows = index_windows(links, indices, min_indices, compute_pose_offsets(self._fps))
        # Other steps may move the log's rows before `apply_scores`, so no index is kept.
        self._window_lengths = windows.ends - windows.starts
        self._has_window = _find_subsequence(indices, windows.ends)
        window_frames = frames[self._has_window]
        image_sizes = np.array(self._frame_floats, np.float32).reshape(-1, 3)[window_frames, 1:]
        poses = interpolate_poses(keypoints, windows.before, windows.after, windows.blend)
        return Batch(poses, image_sizes, self._frames[window_frames, 3])

    def _append_poses(self) -> tuple[Indices, Indices, Indices, Indices]:
        """Return each pose's index, its track's previous index, its log's first, and its frame."""
        log = self._log
        self._frames = frames = np.array(self._frame_integers, np.int64).reshape(-1, 4)
        slots = np.array([stream.slot for stream in self._pose_counts], np.int64)
        pose_ends = np.array([stream.pose_count for stream in self._pose_counts], np.int64)
        log.reserve_rows(slots, pose_ends - log.spans["end"][slots], self._forecast_log_size)
        indices, previous_indices = _append_frames(
            PoseColumns(*log.columns),
            log.spans,
            frames,
            np.array(self._frame_floats[::3], float),
            np.array(self._track_keys, np.int64),
            np.concatenate(self._keypoints, dtype=np.float32),
        )
        pose_frames = np.arange(len(frames)).repeat(frames[:, 2])
        self._pose_slots = frames[pose_frames, 0]
        offsets = log.spans["offset"][self._pose_slots]
        self._serials = indices - offsets
        return (
            indices,
            previous_indices,
            offsets + log.spans["start"][self._pose_slots],
            pose_frames,
        )

    def _forecast_log_size(self, stream_index: int) -> float:
        stream, pose_count = list(self._pose_counts.items())[stream_index]
        return min(pose_count * stream.camera_fps * LOG_SECONDS, _MAX_LOGGED_POSES)

    def get_window_scores(self, live_scores: Sequence[Mapping[str, float]]) -> list[float]:
        """Look up each window's score in `live_scores`: one mapping by track ID per added frame."""
        pose_scores = [
            scores.get(track_id, math.nan)
            for result, scores in zip(self.results, live_scores, strict=True)
            for track_id in (result.frame.track_ids if result.frame else ())
        ]
        return list(compress(pose_scores, self._has_window.tolist()))

    def apply_scores(self, scores: Sequence[float] | Doubles) -> list[StreamResult]:
        """Apply the windows' scores, skipping NaN, and return each frame's result in order."""
        _, links, rows, final_scores = self._log.columns
        window_scores = np.asarray(scores, float)
        indices = self._serials + self._log.spans["offset"][self._pose_slots]
        ends = indices[self._has_window]
        rows["live_score"][ends] = window_scores
        apply_window_scores(links, ends - self._window_lengths, ends, window_scores, final_scores)
        live_scores, start = rows["live_score"][indices].tolist(), 0
        for result in self.results:
            if result.is_restarted or result.is_paused:
                result.final_scores += self.finalise_frames(result.stream)
                result.stream.unscored_seconds = 0
            if result.is_restarted:
                result.stream.frames.clear()
            if logged := result.logged:
                end = start + len(logged.track_ids)
                self._apply_frame_scores(result, logged, live_scores[start:end])
                start = end
        return self.results

    def _apply_frame_scores(
        self, result: StreamResult, frame: LoggedFrame, scores: list[float]
    ) -> None:
        stream, unscored_count = result.stream, scores.count(UNSCORED)
        result.live_scores = select_scored(frame.track_ids, scores)
        if scores and unscored_count == len(scores):
            stream.unscored_seconds += result.elapsed_seconds
            if stream.unscored_seconds > 1.5 * self._window_seconds:
                result.warnings.append("tracks_too_short")
        else:
            stream.unscored_seconds = 0
        if len(result.live_scores) + unscored_count < len(scores):
            result.warnings.append("model_failed")
        stream.frames.append(frame)
        stream.open_count += 1
        # No later window covers the start of this frame's windows, or anything before it.
        window_start = frame.time - self._window_seconds + TIME_TOLERANCE_SECONDS
        result.final_scores += self.finalise_frames(stream, window_start)

    def finalise_frames(self, stream: Stream, max_time: float = math.inf) -> list[FrameScore]:
        """Make the scores of the stream's open frames final, up to `max_time`, and return them."""
        frame_scores = []
        offset, final_scores = self._log.spans["offset"].item(stream.slot), self._log.columns[-1]
        while stream.open_count and (frame := stream.frames[-stream.open_count]).time <= max_time:
            scores = final_scores[offset + frame.start : offset + frame.end].tolist()
            frame_scores.append(FrameScore(frame.number, select_scored(frame.track_ids, scores)))
            stream.open_count -= 1
        return frame_scores

    def trim_logs(self) -> None:
        """Drop the frames that are older than `LOG_SECONDS`, and their poses."""
        log_starts = self._log.spans["start"]
        for stream in self._pose_counts:
            frames, min_serial = stream.frames, stream.pose_count - _MAX_LOGGED_POSES
            while len(frames) > stream.open_count and (
                frames[0].time < frames[-1].time - LOG_SECONDS or frames[0].start < min_serial
            ):
                frames.popleft()
            log_starts[stream.slot] = frames[0].start if frames else stream.pose_count


@compile_kernel
def _find_subsequence(values: Indices, subsequence: Indices) -> Mask:
    """Return a mask of the `values` that are in `subsequence`, which has them in the same order."""
    mask, found_count = np.zeros(len(values), np.bool_), 0
    for index in range(len(values)):
        if found_count < len(subsequence) and values[index] == subsequence[found_count]:
            mask[index] = True
            found_count += 1
    return mask


@compile_kernel
def _append_frames(
    log: PoseColumns,
    spans: Rows[Span],
    frames: Indices,
    times: Doubles,
    track_keys: Indices,
    keypoints: Floats,
) -> tuple[Indices, Indices]:
    """Append the poses. Return each one's index, and that of its track's previous pose, or -1."""
    indices, previous_indices = np.empty_like(track_keys), np.empty_like(track_keys)
    position = 0
    for frame in range(len(frames)):
        span, time = spans[frames[frame, 0]], times[frame]
        frame_start = span.end
        for _ in range(frames[frame, 2]):
            index, track = span.offset + span.end, track_keys[position]
            copy_pose(keypoints[position], log.keypoints[index])
            row = log.rows[index]
            row.frame, row.track, row.live_score = frames[frame, 1], track, UNSCORED
            log.links[index].time, log.final_scores[index] = time, UNSCORED
            indices[position], previous_indices[position] = index, -1
            # A track's key is the serial number of its first pose, so the search ends there.
            for serial in range(frame_start - 1, max(span.start, track) - 1, -1):
                if log.rows[span.offset + serial].track == track:
                    previous_indices[position] = span.offset + serial
                    break
            span.end += 1
            position += 1
    return indices, previous_indices
