"""Windows: six poses of one track, resampled to the checkpoint's frame rate."""

import hashlib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np

from mocodad.poses.clip import Clip
from mocodad.poses.geometry import to_kernel_floats
from mocodad.poses.links import Link, WindowIndices, index_windows, link_poses
from mocodad.poses.sides import match_sides
from mocodad.poses.skeleton import (
    Doubles,
    Floats,
    ImageSize,
    Indices,
    Mask,
)
from mocodad.rows import Rows, create_rows

PAST_LENGTH = 3
FUTURE_LENGTH = 3
WINDOW_LENGTH = PAST_LENGTH + FUTURE_LENGTH


@lru_cache
def compute_pose_offsets(fps: float) -> Doubles:
    """Return the seconds from a window's first pose to each of its poses."""
    return np.arange(WINDOW_LENGTH) / fps


def compute_window_duration(fps: float) -> float:
    """Return the seconds from a window's first pose to its last."""
    return (WINDOW_LENGTH - 1) / fps


@lru_cache(maxsize=4096)
def hash_camera(name: str | None) -> int:
    """Hash `name` to a 63-bit key that is the same in every process. No name gives 0."""
    if not name:
        return 0
    # macOS decomposes the accents in file names, which clips are named after.
    encoded = unicodedata.normalize("NFC", name).encode(errors="surrogatepass")
    digest = hashlib.blake2b(encoded, digest_size=8).digest()
    return int.from_bytes(digest) >> 1


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """Windows to be scored, from one or more cameras.

    `keypoints` (windows, 6, 17, 3) are x, y and confidence, all 0 for a missing joint.
    `sizes` (windows, 2) are the width and height of each window's image, 0 if unknown.
    `camera_keys` (windows,) come from `hash_camera`.
    """

    keypoints: Floats
    sizes: Floats
    camera_keys: Indices

    @classmethod
    def from_camera(
        cls, keypoints: Floats, size: ImageSize | None = None, camera: str | None = None
    ) -> Self:
        """Build a batch from one camera's windows, `keypoints` (windows, 6, 17, 3)."""
        sizes = np.full((len(keypoints), 2), size or 0, np.float32)
        return cls(keypoints, sizes, np.full(len(keypoints), hash_camera(camera), np.int64))

    @classmethod
    def concatenate_batches(cls, batches: Sequence[Self]) -> Self:
        if len(batches) == 1:
            return batches[0]
        return cls(
            np.concatenate([batch.keypoints for batch in batches]),
            np.concatenate([batch.sizes for batch in batches]),
            np.concatenate([batch.camera_keys for batch in batches]),
        )

    def __len__(self) -> int:
        return len(self.keypoints)

    def __getitem__(self, selection: slice | Indices | Mask) -> Batch:
        return Batch(self.keypoints[selection], self.sizes[selection], self.camera_keys[selection])


@dataclass(frozen=True, slots=True, eq=False)
class Windows:
    """A clip's windows. Slicing gathers their poses into a `Batch`.

    Window i belongs to the track `track_indices[i]` and covers the frames `first_frame_indices[i]`
    to `last_frame_indices[i]`. All three are indices into the clip, not track IDs or frame numbers.
    """

    clip: Clip
    links: Rows[Link]
    indices: WindowIndices

    @property
    def track_indices(self) -> Indices:
        return self.clip.track_indices[self.indices.ends]

    @property
    def first_frame_indices(self) -> Indices:
        return self.clip.frame_indices[self.indices.starts]

    @property
    def last_frame_indices(self) -> Indices:
        return self.clip.frame_indices[self.indices.ends]

    def __len__(self) -> int:
        return len(self.indices.ends)

    def __getitem__(self, selection: slice | Indices) -> Batch:
        indices = self.indices
        before, after = indices.before[selection], indices.after[selection]
        poses = interpolate_poses(self.clip.keypoints, before, after, indices.blend[selection])
        return Batch.from_camera(poses, self.clip.size, self.clip.camera)


def interpolate_poses(keypoints: Floats, before: Indices, after: Indices, blend: Floats) -> Floats:
    """Interpolate poses (..., 17, 3) linearly from `keypoints[before]` to `keypoints[after]`.

    `blend` is the weight of `after`. An interpolated joint is missing if either endpoint is.
    """
    poses = keypoints.take(before, axis=0)
    is_interpolated = blend > 0
    if is_interpolated.any():
        pairs = keypoints[np.stack([before[is_interpolated], after[is_interpolated]], axis=1)]
        pairs = match_sides(pairs, limbs_may_cross=True)
        start, end = pairs[:, 0], pairs[:, 1]
        is_present = (start[..., 2:] > 0) & (end[..., 2:] > 0)
        weights = blend[is_interpolated, None, None]
        poses[is_interpolated] = is_present * (start + weights * (end - start))
    return poses


def find_windows(clip: Clip, fps: float) -> Windows:
    """Return all windows of `clip`, resampled to `fps`."""
    links = link_tracks(clip.track_indices, clip.times[clip.frame_indices], clip.keypoints)
    return Windows(clip, links, index_all_windows(links, fps))


def link_tracks(track_indices: Indices, times: Doubles, keypoints: Floats) -> Rows[Link]:
    """Link poses that are sorted by track and then by time, from any number of cameras."""
    links, indices = create_rows(Link, len(times)), np.arange(len(times))
    links["time"] = times
    previous_indices = np.where(track_indices == track_indices[indices - 1], indices - 1, -1)
    link_poses(links, to_kernel_floats(keypoints), indices, previous_indices)
    return links


def index_all_windows(links: Rows[Link], fps: float) -> WindowIndices:
    ends = np.arange(len(links))
    return index_windows(links, ends, np.zeros_like(ends), compute_pose_offsets(fps))
