"""Traversal of nested JSON, which assigns a frame and a track to each pose.

A pose inherits the frame number and the time of its enclosing objects. Where none is declared,
they are derived from its JSON path: the list indices and the keys that lead to it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat, zip_longest
from typing import Any

import numpy as np

from mocodad.errors import MocodadError
from mocodad.formatting import format_names
from mocodad.poses.geometry import compute_centres_and_heights, compute_step_distances
from mocodad.poses.readers import names
from mocodad.poses.readers.detections import Detections
from mocodad.poses.readers.people import (
    JSON_EXAMPLE,
    ParsedPose,
    classify_keys,
    parse_bare_pose,
    stack_poses,
)
from mocodad.poses.readers.times import parse_timestamp
from mocodad.poses.skeleton import Mask
from mocodad.poses.tracking import NO_ID, normalise_track_id
from mocodad.poses.windows import WINDOW_LENGTH

_ROOT_CONTEXT = ParsedPose(None)
_MAX_DEPTH = 10
# More than a walking person moves between two frames at the minimum frame rate.
_MAX_STEP_BODY_LENGTHS = 0.5
MAX_SAMPLED_POSES = 100


def iter_poses(
    value: Any, context: ParsedPose = _ROOT_CONTEXT, depth: int = 0
) -> Iterator[ParsedPose]:
    """Yield every pose under `value`, with the fields that it inherits from `context`.

    An empty list or object yields one `ParsedPose` with `pose=None`, which marks an empty frame.
    """
    _, track, frame, time, json_path = context
    value = parse_bare_pose(value)
    if isinstance(value, ParsedPose):
        yield _inherit_fields(value, context, json_path)
    elif not value:
        yield context
    elif depth > _MAX_DEPTH or not isinstance(value, list | dict):
        prefix = _format_error_prefix(json_path)
        raise MocodadError(f"{prefix}expected keypoints, got {value!r:.40}")
    elif isinstance(value, dict) and (keys := classify_keys(tuple(value))).container:
        children, get = value[keys.container], value.get
        if type(get(keys.track)) in (int, str):
            track = normalise_track_id(get(keys.track))
        context = ParsedPose(None, track, get(keys.frame, frame), get(keys.time, time), json_path)
        if keys.container.lower() in names.PEOPLE and isinstance(children, list) and children:
            # An index in a list of people is neither a frame nor a track.
            yield from _iter_children(zip(repeat(None), children), context, depth)
        else:
            yield from iter_poses(children, context, depth + 1)
    elif isinstance(value, dict) and not all(map(_can_contain_poses, value.values())):
        raise MocodadError(
            f"{_format_error_prefix(json_path)}found the keys {format_names(list(value)):.100}: "
            f"expected keypoints, as in {JSON_EXAMPLE}"
        )
    else:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        yield from _iter_children(items, context, depth)


def _iter_children(
    items: Iterable[tuple[Any, object]], context: ParsedPose, depth: int
) -> Iterator[ParsedPose]:
    for key, child in items:
        json_path = *context.json_path, key
        if isinstance(child, ParsedPose):
            yield _inherit_fields(child, context, json_path)
        else:
            yield from iter_poses(child, context._replace(json_path=json_path), depth + 1)


def _inherit_fields(
    person: ParsedPose, context: ParsedPose, json_path: tuple[Any, ...]
) -> ParsedPose:
    (pose, track, frame, time, _), (_, outer_track, outer_frame, outer_time, _) = person, context
    is_in_track = outer_frame is None and outer_time is None and (frame, time) != (None, None)
    return ParsedPose(
        pose,
        track or (outer_track if is_in_track else NO_ID),
        outer_frame if frame is None else frame,
        outer_time if time is None else time,
        json_path,
    )


def _can_contain_poses(value: object) -> bool:
    return isinstance(value, ParsedPose | list | dict | None)


def _format_error_prefix(json_path: Sequence[object]) -> str:
    location = "/".join(str(key) for key in json_path if key is not None)
    return f"item {location:.60}: " if json_path else ""


def assign_frames_and_tracks(people: Sequence[ParsedPose], *, is_stgnf: bool = False) -> Detections:
    """Convert the poses of one document to the detections of one clip.

    `is_stgnf` declares that nested objects are `{track: {frame: pose}}`.
    """
    outer_keys, inner_keys = _find_levels(people)
    is_declared_track_major = is_stgnf and _has_object_keys(inner_keys)
    if is_declared_track_major or _is_track_major(people, outer_keys, inner_keys):
        track_keys, frame_keys = outer_keys, inner_keys
    else:
        frame_keys, track_keys = outer_keys, inner_keys

    frames: Sequence[object] = [person.frame for person in people]
    # The JSON paths override a frame value that all poses share, such as a `frame_count`.
    if len({*frame_keys}) > 1 and all(frame == frames[0] for frame in frames):
        frames = frame_keys
    elif all(frame is None for frame in frames):  # A single frame, or one per timestamp.
        times = [parse_timestamp(person.time) for person in people]
        frames = np.unique(times, return_inverse=True)[1].tolist()
    assigned_people = []
    for person, frame, track_key in zip(people, frames, track_keys, strict=True):
        if frame is not None or person.pose is not None:
            try:
                frame_number = names.parse_frame_number(frame)
            except MocodadError as error:
                raise MocodadError(f"{_format_error_prefix(person.json_path)}{error}") from None
            track = normalise_track_id(track_key) if isinstance(track_key, str) else person.track
            assigned_people.append(ParsedPose(person.pose, track, frame_number, person.time))
    return build_detections(assigned_people)


def _find_levels(people: Sequence[ParsedPose]) -> list[tuple[Any, ...]]:
    """Return each pose's key at the outer and at the inner nesting level, padded with None."""
    levels = list(zip_longest(*(person.json_path for person in people)))
    while len(levels) > 2:
        level = min(levels, key=_count_distinct_keys)
        if _count_distinct_keys(level) > 1:
            raise MocodadError(
                f"expected at most 2 nesting levels (frames and people), got {len(levels)}: "
                "if the file has several clips, use one file per clip"
            )
        levels.remove(level)
    return [(None,) * len(people)] * (2 - len(levels)) + levels


def _count_distinct_keys(level: Sequence[object]) -> int:
    return len({*level} - {None})


def _has_object_keys(level: Sequence[object]) -> bool:
    return any(isinstance(key, str) for key in level)


def _is_track_major(
    people: Sequence[ParsedPose], outer_keys: Sequence[Any], inner_keys: Sequence[Any]
) -> bool:
    """Return whether each innermost list or object is one track, as opposed to one frame.

    There are two criteria: the inner level has at least as many keys as the outer one, and
    consecutive poses are close. An object needs either, and a list both. An object that meets the
    first and contradicts the second raises an error, unless its poses declare their frames.
    """
    is_inner_longer = _count_distinct_keys(inner_keys) >= len({*outer_keys})
    is_inner_keyed = _has_object_keys(inner_keys)
    if not is_inner_longer and not is_inner_keyed:
        return False
    group_size, sample = _sample_largest_group(people, outer_keys)
    if is_inner_longer and is_inner_keyed:
        if all(person.frame == people[0].frame for person in people):
            validate_single_track(sample)
        return True
    has_several_tracks = len({person.track for person in sample}) > 1
    if group_size <= WINDOW_LENGTH or not any(inner_keys) or has_several_tracks:
        return False
    is_far, _ = _compare_consecutive_poses(sample)
    return bool(2 * is_far.sum() <= len(is_far))


def validate_single_track(people: Sequence[ParsedPose]) -> None:
    """Raise if most poses are far from their predecessor, as the people of one frame are."""
    try:
        is_far, is_comparable = _compare_consecutive_poses(people)
    except MocodadError:
        return  # `build_detections` reports a malformed pose, with its frame number.
    if 2 * (is_far & is_comparable).sum() > is_comparable.sum():
        keys = format_names([str(person.json_path[-1]) for person in people])
        raise MocodadError(
            f"the keys {keys:.100} could be frame numbers or track IDs: pass --format stg-nf for "
            "{track: {frame: pose}}, or otherwise list the poses with a frame and a track_id each"
        )


def _sample_largest_group(
    people: Sequence[ParsedPose], outer_keys: Sequence[Any]
) -> tuple[int, list[ParsedPose]]:
    """Return the size of the largest innermost list or object, and its first valid poses."""
    largest_key, group_size = Counter(outer_keys).most_common(1)[0]
    group = [
        person
        for person, key in zip(people, outer_keys, strict=True)
        if key == largest_key and isinstance(person.pose, np.ndarray)
    ]
    return group_size, group[:MAX_SAMPLED_POSES]


@np.errstate(all="ignore")
def _compare_consecutive_poses(people: Sequence[ParsedPose]) -> tuple[Mask, Mask]:
    """Return whether each pose is far from its predecessor, and whether the two share a joint."""
    poses = np.nan_to_num(stack_poses(people, range(len(people))))
    _, heights = compute_centres_and_heights(poses[1:])
    distances = compute_step_distances(poses)
    return distances > _MAX_STEP_BODY_LENGTHS * heights, np.isfinite(distances)


def build_detections(people: Sequence[ParsedPose]) -> Detections:
    """Stack poses whose `frame` is an integer. An entry with `pose=None` marks an empty frame."""
    last_frame = max((person.frame for person in people), default=0)
    people = [person for person in people if person.pose is not None]
    frames = [person.frame for person in people]
    timestamps = None
    if any(person.time is not None for person in people):
        timestamps = np.array([parse_timestamp(person.time) for person in people])
    return Detections(
        np.array(frames, np.int64),
        [person.track for person in people],
        stack_poses(people, frames),
        last_frame=last_frame,
        timestamps=timestamps,
    )
