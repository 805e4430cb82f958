"""The parser process, which parses `/score` requests and encodes their replies, in groups.

It is a separate process so that a large request does not delay the cameras.
"""

import gc
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, chain, islice, pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Raw
from pydantic_core import to_json

from mocodad.errors import MocodadError
from mocodad.incidents.camera_motion import estimate_camera_motion_seconds
from mocodad.incidents.incident import TrackedIncident
from mocodad.incidents.offline import find_scored_incidents
from mocodad.incidents.session import ModelSpec
from mocodad.measures.frame_score import compute_frame_scores
from mocodad.memory import configure_allocator
from mocodad.poses.clip import NO_POSES, Clip
from mocodad.poses.links import WindowIndices
from mocodad.poses.skeleton import Floats, Indices, Mask, PoseError
from mocodad.poses.timing import TIME_TOLERANCE_SECONDS
from mocodad.poses.tracking import NO_ID
from mocodad.poses.windows import (
    Batch,
    Windows,
    compute_window_duration,
    hash_camera,
    index_all_windows,
    interpolate_poses,
    link_tracks,
)
from mocodad_service.inference.process import serve_parent
from mocodad_service.protocol.errors import ApiError
from mocodad_service.protocol.limits import MAX_POSES_PER_FRAME
from mocodad_service.protocol.messages import ScoredIncident, ScoreRequest, serialize_frame_score
from mocodad_service.protocol.parsing import (
    RawPoses,
    clean_pose_groups,
    parse_poses,
    parse_regular_poses,
    parse_score_request,
)

# Poses are parsed in chunks, which bounds the parser's memory.
_POSES_PER_CHUNK = 1024


class _RequestGroup(NamedTuple):
    """A group of parsed requests.

    `requests` has each request's windows or error, and `incident_flags` whether it asks for
    incidents. The other fields cover the concatenation of all their poses: each pose's keypoints,
    image size and camera key, and each window's pose indices.
    """

    requests: list[Windows | ApiError]
    keypoints: Floats
    image_sizes: Floats
    camera_keys: Indices
    window_indices: WindowIndices
    incident_flags: list[bool]


class RequestParser:
    """The object that `RequestBatcher` calls. Its methods are called by name.

    It holds each group from `parse_group` until `encode_replies`, under the caller's `group_id`.
    """

    def __init__(self) -> None:
        self._groups: dict[Hashable, _RequestGroup] = {}

    def parse_group(
        self, group_id: Hashable, bodies: list[list[bytes]], model_fps: float, batch_size: int
    ) -> tuple[int, Batch]:
        """Parse `bodies`, each a list of chunks. Return the window count and the first batch."""
        # Each body is popped, so that its chunks are freed once it is parsed.
        decoded = [_decode_body(b"".join(bodies.pop(0)), model_fps) for _ in range(len(bodies))]
        requests = _parse_bodies(decoded)
        raw_poses = [request[1] for request in requests if not isinstance(request, ApiError)]
        cleaned_poses = iter(clean_pose_groups(raw_poses))
        clips: list[Clip | ApiError] = []
        for request in requests:
            if isinstance(request, ApiError):
                clips.append(request)
            else:
                clips.append(_to_clip(request[0], next(cleaned_poses), model_fps))
        incident_flags = [not isinstance(body, ApiError) and body.incidents for body in decoded]
        self._groups[group_id] = group = _build_group(clips, model_fps, incident_flags)
        return len(group.window_indices.ends), self.get_batch(group_id, 0, batch_size)

    def get_batch(self, group_id: Hashable, start_index: int, batch_size: int) -> Batch:
        _, keypoints, image_sizes, camera_keys, indices, _ = self._groups[group_id]
        rows = slice(start_index, start_index + batch_size)
        poses = interpolate_poses(
            keypoints, indices.before[rows], indices.after[rows], indices.blend[rows]
        )
        last_pose_indices = indices.ends[rows]
        return Batch(poses, image_sizes[last_pose_indices], camera_keys[last_pose_indices])

    def encode_replies(
        self, group_id: Hashable, model: ModelSpec, scores: list[float]
    ) -> list[bytes | ApiError]:
        remaining_scores = iter(scores)
        replies: list[bytes | ApiError] = []
        group = self._groups.pop(group_id)
        for request, has_incidents in zip(group.requests, group.incident_flags, strict=True):
            if isinstance(request, ApiError):
                replies.append(request)
            else:
                request_scores = list(islice(remaining_scores, len(request)))
                incidents = None
                if has_incidents:
                    incidents = find_scored_incidents(model, request, request_scores)
                replies.append(encode_reply(model.id, request, request_scores, incidents))
        return replies


def _decode_body(content: bytes, model_fps: float) -> ScoreRequest | ApiError:
    try:
        body = parse_score_request(content)
        _validate_entry_lengths(body, body.fps or model_fps, compute_window_duration(model_fps))
    except ApiError as error:
        return error
    return body


def _parse_bodies(
    bodies: list[ScoreRequest | ApiError],
) -> list[tuple[ScoreRequest, RawPoses] | ApiError]:
    """Parse the poses of small bodies together, unless they differ in shape or one is invalid."""
    texts = [[] if isinstance(body, ApiError) else _get_pose_texts(body) for body in bodies]
    bounds = list(accumulate(map(len, texts), initial=0))
    shared = parse_regular_poses(list(chain(*texts))) if bounds[-1] <= _POSES_PER_CHUNK else None
    results: list[tuple[ScoreRequest, RawPoses] | ApiError] = []
    for body, (start, end) in zip(bodies, pairwise(bounds), strict=True):
        if isinstance(body, ApiError):
            results.append(body)
            continue
        try:
            keypoints = _parse_keypoints(body) if shared is None else shared[start:end]
            results.append((body, RawPoses(keypoints, body.skeleton, body.size)))
        except ApiError as error:
            results.append(error)
    return results


def _get_pose_texts(body: ScoreRequest) -> list[Raw]:
    return [text for entry in body.windows for text in entry["keypoints"]]


def _parse_keypoints(body: ScoreRequest) -> Floats:
    pose_texts = _get_pose_texts(body)
    chunks = [] if pose_texts else [NO_POSES]
    for start_index in range(0, len(pose_texts), _POSES_PER_CHUNK):
        # Chunks overlap by one pose, so a change of skeleton between chunks is detected too.
        overlap_index = max(start_index - 1, 0)
        poses = parse_poses(
            pose_texts[overlap_index : start_index + _POSES_PER_CHUNK],
            partial(_get_pose_location, body, overlap_index),
        )
        chunks.append(poses[start_index - overlap_index :])
    return np.concatenate(chunks)


def _get_pose_location(body: ScoreRequest, base_index: int, offset: int = 0) -> list[str | int]:
    """Return the path in `body` of pose `base_index + offset`, counted across all entries."""
    entry_index, pose_index = 0, base_index + offset
    while pose_index >= (pose_count := len(body.windows[entry_index]["keypoints"])):
        entry_index, pose_index = entry_index + 1, pose_index - pose_count
    return ["windows", entry_index, "keypoints", pose_index]


def _validate_entry_lengths(body: ScoreRequest, fps: float, window_seconds: float) -> None:
    """Raise `ApiError` if an entry is shorter than a window, even merged with its track's rest."""
    min_pose_count = math.ceil((window_seconds - TIME_TOLERANCE_SECONDS) * fps) + 1
    if all(len(entry["keypoints"]) >= min_pose_count for entry in body.windows):
        return
    frame_numbers_by_track: dict[str, list[int]] = defaultdict(list)
    for entry in body.windows:
        end_frame = entry["start_frame"] + len(entry["keypoints"])
        frame_numbers_by_track[entry["track_id"]] += range(entry["start_frame"], end_frame)
    # Entries that overlap are not merged.
    merged_lengths = {
        track_id: max(frame_numbers) - min(frame_numbers) + 1
        for track_id, frame_numbers in frame_numbers_by_track.items()
        if len(set(frame_numbers)) == len(frame_numbers)
    }
    for entry_index, entry in enumerate(body.windows):
        pose_count = merged_lengths.get(entry["track_id"], len(entry["keypoints"]))
        if pose_count < min_pose_count:
            raise ApiError.from_body_field(
                ["windows", entry_index, "keypoints"],
                f"expected at least {min_pose_count} poses, since a window spans "
                f"{window_seconds:g} s and these are at {fps:g} fps; got {pose_count}",
            )


def _to_clip(
    body: ScoreRequest, cleaned_poses: tuple[Floats, Mask] | MocodadError, model_fps: float
) -> Clip | ApiError:
    """Convert a request to a clip, or return the error from cleaning its poses."""
    if isinstance(cleaned_poses, MocodadError):
        pose_index = cleaned_poses.index if isinstance(cleaned_poses, PoseError) else 0
        location = _get_pose_location(body, pose_index)
        return ApiError.from_body_field(location[:-1], str(cleaned_poses))
    keypoints, usable_mask = cleaned_poses
    fps = body.fps or model_fps
    track_ids = tuple(entry["track_id"] for entry in body.windows)
    entry_indices: list[int] = []
    frame_numbers: list[int] = []
    for entry_index, entry in enumerate(body.windows):
        pose_count = len(entry["keypoints"])
        entry_indices += [entry_index] * pose_count
        frame_numbers += range(entry["start_frame"], entry["start_frame"] + pose_count)
    track_indices, pose_frame_numbers = np.array([entry_indices, frame_numbers], np.int64)
    if NO_ID in track_ids:
        tracked_mask = np.array([track_id != NO_ID for track_id in track_ids])[track_indices]
        usable_mask = usable_mask & tracked_mask
        frame_numbers = pose_frame_numbers[tracked_mask].tolist()
    if not usable_mask.all():
        track_indices, pose_frame_numbers = (
            track_indices[usable_mask],
            pose_frame_numbers[usable_mask],
        )
        keypoints = keypoints[usable_mask]
    unique_frame_numbers = np.array(sorted(set(frame_numbers)), np.int64)
    clip = Clip(
        "",
        body.size,
        unique_frame_numbers,
        unique_frame_numbers / fps,
        track_ids,
        track_indices,
        unique_frame_numbers.searchsorted(pose_frame_numbers),
        keypoints,
        fps=fps,
        declared_camera=body.camera,
    )
    if body.incidents and np.bincount(clip.frame_indices).max(initial=0) > MAX_POSES_PER_FRAME:
        reason = f"with incidents, expected at most {MAX_POSES_PER_FRAME} poses in a frame"
        return ApiError.from_body_field(["windows"], reason)
    return _merge_entries(clip)


def _merge_entries(clip: Clip) -> Clip:
    """Merge consecutive entries with one ID into one track. Overlapping entries stay separate.

    In the input, each entry of the request is a separate track.
    """
    if len(set(clip.track_ids)) == len(clip.track_ids):
        return clip
    entry_indices, first_pose_indices, pose_counts = np.unique(
        clip.track_indices, return_index=True, return_counts=True
    )
    spans = zip(
        clip.frame_indices[first_pose_indices].tolist(),
        clip.frame_indices[first_pose_indices + pose_counts - 1].tolist(),
        entry_indices.tolist(),
        strict=True,
    )
    track_indices_by_entry = np.arange(len(clip.track_ids))
    # For each track ID, the last frame index so far, and the index of the entry that ends there.
    ends_by_track: dict[str, tuple[int, int]] = {}
    for first_frame_index, last_frame_index, entry_index in sorted(spans):
        track_id = clip.track_ids[entry_index]
        previous_end = ends_by_track.get(track_id, (-1, entry_index))
        previous_frame_index, previous_entry_index = previous_end
        if first_frame_index > previous_frame_index:
            track_indices_by_entry[entry_index] = track_indices_by_entry[previous_entry_index]
        ends_by_track[track_id] = max(previous_end, (last_frame_index, entry_index))
    track_indices = track_indices_by_entry[clip.track_indices]
    order = np.lexsort((clip.frame_indices, track_indices))
    return replace(
        clip,
        track_indices=track_indices[order],
        frame_indices=clip.frame_indices[order],
        keypoints=clip.keypoints[order],
    )


def _build_group(
    requests: Sequence[Clip | ApiError], fps: float, incident_flags: list[bool]
) -> _RequestGroup:
    """Find the windows of all the clips in `requests`, in one pass over their poses."""
    clips = [request for request in requests if isinstance(request, Clip)]
    pose_counts = [len(clip.track_indices) for clip in clips]
    clip_indices = np.arange(len(clips)).repeat(pose_counts)
    pose_bounds = list(accumulate(pose_counts, initial=0))
    track_indices: Indices = np.concatenate(
        [clip_indices[:0], *(clip.track_indices for clip in clips)]
    )
    times = np.concatenate([np.empty(0), *(clip.times[clip.frame_indices] for clip in clips)])
    keypoints = np.concatenate([NO_POSES, *(clip.keypoints for clip in clips)])
    track_keys = track_indices * len(clips) + clip_indices
    links = link_tracks(track_keys, times, keypoints)
    indices = index_all_windows(links, fps)
    image_sizes = np.array([clip.size or (0, 0) for clip in clips], np.float32).reshape(-1, 2)
    camera_keys = np.array([hash_camera(clip.declared_camera) for clip in clips], np.int64)

    # Each clip's `WindowIndices` are relative to that clip's first pose.
    pose_offsets = np.array(pose_bounds)[clip_indices]
    window_offsets = pose_offsets[indices.ends]
    starts, ends = indices.starts - window_offsets, indices.ends - window_offsets
    before = indices.before - window_offsets[:, None]
    after = indices.after - window_offsets[:, None]
    window_ranges = pairwise(indices.ends.searchsorted(pose_bounds).tolist())
    pose_ranges = pairwise(pose_bounds)

    results: list[Windows | ApiError] = []
    for request in requests:
        if isinstance(request, ApiError):
            results.append(request)
            continue
        rows, pose_rows = slice(*next(window_ranges)), slice(*next(pose_ranges))
        relative_indices = WindowIndices(
            starts[rows],
            ends[rows],
            before[rows],
            after[rows],
            indices.blend[rows],
        )
        results.append(Windows(request, links[pose_rows], relative_indices))
    return _RequestGroup(
        results,
        keypoints,
        image_sizes[clip_indices],
        camera_keys[clip_indices],
        indices,
        incident_flags,
    )


def _has_conflicting_poses(clip: Clip) -> bool:
    """Return whether entries give one track ID two different poses in a frame."""
    indices_by_id = {track_id: index for index, track_id in enumerate(clip.track_ids)}
    if len(indices_by_id) == len(clip.track_ids):
        return False
    id_indices = np.array([indices_by_id[track_id] for track_id in clip.track_ids])
    pose_keys = id_indices[clip.track_indices] * len(clip.frame_numbers) + clip.frame_indices
    _, first_indices, inverse_indices = np.unique(pose_keys, return_index=True, return_inverse=True)
    return not np.array_equal(clip.keypoints, clip.keypoints[first_indices[inverse_indices]])


def encode_reply(
    model_id: str,
    windows: Windows,
    scores: list[float],
    incidents: list[TrackedIncident] | None = None,
) -> bytes:
    clip = windows.clip
    rows = zip(
        windows.track_indices.tolist(),
        clip.frame_numbers[windows.first_frame_indices].tolist(),
        clip.frame_numbers[windows.last_frame_indices].tolist(),
        scores,
        strict=True,
    )
    warnings = []
    if NO_ID in clip.track_ids:
        warnings.append("untracked_poses")
    if _has_conflicting_poses(clip):
        warnings.append("repeated_id")
    if estimate_camera_motion_seconds(clip):
        warnings.append("camera_moving")
    reply: dict[str, object] = {
        "model": model_id,
        "windows": [
            {
                "track_id": clip.track_ids[track_index],
                "start_frame": start_frame,
                "end_frame": end_frame,
                "score": score,
            }
            for track_index, start_frame, end_frame, score in rows
        ],
        "frames": [serialize_frame_score(frame) for frame in compute_frame_scores(windows, scores)],
        "warnings": warnings,
    }
    if incidents is not None:
        reply["incidents"] = list(map(ScoredIncident.from_tracked, incidents))
    return to_json(reply, inf_nan_mode="null")


if __name__ == "__main__":
    configure_allocator()
    gc.set_threshold(100_000)  # Parsing makes thousands of short-lived objects.
    gc.freeze()
    serve_parent(lambda _: RequestParser())
