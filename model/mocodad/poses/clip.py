"""The pose containers: `Frame` for one frame, and `Clip` for a sequence of frames."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np

from mocodad.options import DEFAULT_FPS
from mocodad.poses.cleaning import clean_poses
from mocodad.poses.skeleton import JOINT_COUNT, Doubles, Floats, ImageSize, Indices, Mask, PoseError

type Track = tuple[str, Indices, Floats]
"""A track's ID, its frame numbers (poses,), and its raw poses (poses, 17, 3)."""

NO_POSES: Floats = np.empty((0, JOINT_COUNT, 3), np.float32)


@dataclass(frozen=True, slots=True, eq=False)
class Frame:
    """One camera frame's poses. `keypoints` (poses, 17, 3) are the output of `clean_poses`."""

    number: int
    time: float
    track_ids: tuple[str, ...]
    keypoints: Floats

    def select_poses(self, pose_indices: Sequence[int]) -> Frame:
        """Return a copy of the frame with only the poses at `pose_indices`."""
        track_ids = tuple(self.track_ids[index] for index in pose_indices)
        return Frame(self.number, self.time, track_ids, self.keypoints[list(pose_indices)])


@dataclass(frozen=True, slots=True, eq=False)
class Clip:
    """One camera's frames in chronological order, including empty frames, and their poses.

    Pose i is `keypoints[i]` (17, 3), of the track `track_ids[track_indices[i]]`, in the frame
    `frame_numbers[frame_indices[i]]`. Poses are cleaned, and sorted by track and then by frame.
    `unusable_count` is the number of the tracker's poses that were dropped as unscorable.
    """

    name: str
    size: ImageSize | None
    frame_numbers: Indices
    times: Doubles
    track_ids: tuple[str, ...]
    track_indices: Indices
    frame_indices: Indices
    keypoints: Floats
    unusable_count: int = 0
    fps: float = DEFAULT_FPS
    declared_camera: str | None = None

    @classmethod
    def from_tracks(
        cls,
        name: str,
        tracks: Sequence[Track],
        frame_numbers: Indices,
        fps: float,
        size: ImageSize | None = None,
    ) -> Self:
        """Build a clip from a tracker's poses, dropping those that cannot be scored.

        `frame_numbers` lists all of the clip's frames in ascending order. Tracks that share an ID
        get separate windows, but are scored as one actor.
        """
        track_ids, track_frames, raw_poses = zip(*tracks, strict=True) if tracks else ((), (), ())
        pose_counts = [len(frames) for frames in track_frames]
        track_indices = np.repeat(np.arange(len(track_ids)), pose_counts)
        pose_frame_numbers = np.concatenate([frame_numbers[:0], *track_frames])
        frame_indices = np.searchsorted(frame_numbers, pose_frame_numbers)
        order = np.lexsort((frame_indices, track_indices))
        track_indices, frame_indices = track_indices[order], frame_indices[order]

        try:
            keypoints, is_usable = clean_poses(np.concatenate([NO_POSES, *raw_poses])[order], size)
        except PoseError as error:
            track_index = int(track_indices[error.index])
            frame_number = frame_numbers[frame_indices[error.index]]
            message = f"track {track_ids[track_index]}, frame {frame_number}: {error}"
            raise PoseError(track_index, message) from None
        return cls(
            name,
            size,
            frame_numbers,
            times=frame_numbers / fps,
            track_ids=track_ids,
            track_indices=track_indices[is_usable],
            frame_indices=frame_indices[is_usable],
            keypoints=keypoints[is_usable],
            unusable_count=int((~is_usable).sum()),
            fps=fps,
        )

    @property
    def camera(self) -> str:
        """`declared_camera`, or else `name` without its trailing number: `01-0014` gives `01`."""
        return self.declared_camera or re.sub(r"[-_ ]\d+$", "", self.name)

    @property
    def frame_interval(self) -> float:
        """The median interval between consecutive frames, in seconds."""
        return float(np.median(np.diff(self.times))) if len(self.times) > 1 else 1 / self.fps

    @property
    def frame_step(self) -> int:
        """The typical frame number increment: 1, or n if only every nth frame was sampled."""
        return max(round(self.frame_interval * self.fps), 1)

    def filter_poses(self, mask: Mask) -> Clip:
        """Return the clip with only the poses in `mask` (poses,), and their frames and tracks."""
        if mask.all():
            return self
        kept_frames, frame_indices = np.unique(self.frame_indices[mask], return_inverse=True)
        kept_tracks, track_indices = np.unique(self.track_indices[mask], return_inverse=True)
        return replace(
            self,
            frame_numbers=self.frame_numbers[kept_frames],
            times=self.times[kept_frames],
            track_ids=tuple(self.track_ids[index] for index in kept_tracks),
            track_indices=track_indices,
            frame_indices=frame_indices,
            keypoints=self.keypoints[mask],
        )

    def __iter__(self) -> Iterator[Frame]:
        """Yield the frames in chronological order."""
        order = self.frame_indices.argsort(kind="stable")
        bounds = np.searchsorted(self.frame_indices[order], np.arange(len(self.frame_numbers) + 1))
        for number, time, (start, end) in zip(
            self.frame_numbers, self.times, pairwise(bounds), strict=True
        ):
            pose_indices = order[start:end]
            track_ids = tuple(self.track_ids[index] for index in self.track_indices[pose_indices])
            yield Frame(int(number), float(time), track_ids, self.keypoints[pose_indices])
