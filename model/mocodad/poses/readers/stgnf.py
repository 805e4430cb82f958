"""Reads STG-NF's `{track: {frame: {"keypoints": [...]}}}` with no Python call for each pose."""

from itertools import batched, chain, islice
from operator import attrgetter

import msgspec
import numpy as np

from mocodad.options import MAX_FRAME_NUMBER
from mocodad.poses.mapping import ensure_confidence
from mocodad.poses.numbers import extract_structure, parse_numbers
from mocodad.poses.readers.detections import Detections
from mocodad.poses.readers.nesting import MAX_SAMPLED_POSES, validate_single_track
from mocodad.poses.readers.people import ParsedPose
from mocodad.poses.skeleton import JOINT_COUNT, Floats, to_float32
from mocodad.poses.tracking import normalise_track_id

_POSES_PER_CHUNK = 4096
_POSE_SEPARATORS = b"[%s]" % (b"," * (3 * JOINT_COUNT - 1))


class _Entry(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    keypoints: msgspec.Raw
    scores: float | None = None


_decode_tracks = msgspec.json.Decoder(dict[str, dict[str, _Entry]]).decode


def read_regular_tracks(content: bytes, *, is_declared: bool) -> Detections | None:
    """Return None for any other document, or an irregular one, which the general reader handles.

    Unless the format `is_declared`, the outer keys must look like tracks, as in `nesting.py`.
    """
    try:
        tracks = _decode_tracks(content)
        frame_keys = list(chain.from_iterable(tracks.values()))
        frames = np.array(list(map(int, frame_keys)), np.int64)
        entries = chain.from_iterable(map(dict.values, tracks.values()))
        chunks = batched(map(attrgetter("keypoints"), entries), _POSES_PER_CHUNK, strict=False)
        poses = np.concatenate(list(map(_parse_poses, chunks)))
    except ValueError, RecursionError, OverflowError:
        return None
    is_regular = (
        all(tracks.values())
        and "".join([*tracks, *frame_keys]).isdecimal()
        and frames.max() <= MAX_FRAME_NUMBER
        and content.count(b'"keypoints"') == len(frames)  # No key is repeated.
    )
    if not (is_regular and (is_declared or len({*frame_keys}) >= len(tracks))):
        return None
    counts = list(map(len, tracks.values()))
    if not is_declared:
        start = sum(counts[: counts.index(max(counts))])
        sample = islice(
            zip(poses[start:], frame_keys[start : start + max(counts)], strict=False),
            MAX_SAMPLED_POSES,
        )
        validate_single_track([ParsedPose(pose, json_path=(key,)) for pose, key in sample])
    track_ids = chain.from_iterable(
        [normalise_track_id(key)] * count for key, count in zip(tracks, counts, strict=True)
    )
    return Detections(frames, list(track_ids), poses, last_frame=int(frames.max()))


def _parse_poses(texts: tuple[msgspec.Raw, ...]) -> Floats:
    joined = b",".join(texts)
    is_regular = extract_structure(joined) == b",".join([_POSE_SEPARATORS] * len(texts))
    if not is_regular or (numbers := parse_numbers(joined)) is None:
        raise ValueError("expected 51 numbers in each pose")
    return ensure_confidence(to_float32(numbers).reshape(-1, JOINT_COUNT, 3))
