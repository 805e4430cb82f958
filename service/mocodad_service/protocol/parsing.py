"""Parses JSON into cleaned poses, for streams and `/score`.

Nearly all of a body is coordinates. msgspec extracts each pose as raw JSON, pydantic validates the
other fields, and simdjson parses the poses directly into an array. A pose with an uncommon shape
falls back to pydantic, which accepts it or reports the error.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate, chain, compress, pairwise
from operator import attrgetter
from typing import Annotated, Any, NamedTuple, TypedDict

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct
from pydantic import BaseModel, ValidationError

from mocodad.errors import MocodadError
from mocodad.options import MAX_FRAME_NUMBER, MAX_TIME_SECONDS
from mocodad.poses.cleaning import clean_poses
from mocodad.poses.clip import NO_POSES, Frame
from mocodad.poses.mapping import (
    MAX_JOINTS,
    detect_h36m_poses,
    ensure_confidence,
    to_coco,
    to_pose_array,
)
from mocodad.poses.numbers import extract_structure, parse_numbers
from mocodad.poses.skeleton import JOINT_COUNT, Floats, ImageSize, Mask, PoseError, to_float32
from mocodad_service.protocol.cameras import ReportedProblem
from mocodad_service.protocol.errors import ApiError, FieldLocation
from mocodad_service.protocol.limits import MAX_POSES_PER_FRAME
from mocodad_service.protocol.messages import (
    POSE_ADAPTER,
    ScoreRequest,
    StreamMessage,
    StreamOptions,
    validate_track_id,
)


class _UnparsedPose(TypedDict, total=False):
    track_id: Any
    keypoints: Raw


class _UnparsedEntry(TypedDict, total=False):
    track_id: Any
    start_frame: Any
    keypoints: list[Raw]


_FrameNumber = Annotated[int, Meta(ge=0, le=MAX_FRAME_NUMBER)]


class _CommonPose(Struct, gc=False):
    keypoints: Raw
    track_id: int | str | None = None


class _CommonFrame(Struct, gc=False, forbid_unknown_fields=True):
    """The usual subset of `StreamMessage`, which msgspec validates several times faster."""

    frame: _FrameNumber
    poses: Annotated[list[_CommonPose], Meta(max_length=MAX_POSES_PER_FRAME)]
    seq: _FrameNumber | None = None
    time: Annotated[float, Meta(ge=-MAX_TIME_SECONDS, le=MAX_TIME_SECONDS)] | None = None


_decode_common_frame = msgspec.json.Decoder(_CommonFrame).decode
_get_track_id, _get_keypoints = attrgetter("track_id"), attrgetter("keypoints")
_validate_cached_id = lru_cache(maxsize=2**14)(validate_track_id)


def _create_decoder(model: type[BaseModel], **list_types: object) -> msgspec.json.Decoder[Any]:
    """Create a decoder that accepts only the fields of `model`.

    `list_types` gives the types of the list fields. Every other field may be any scalar.
    """
    scalar_type = int | float | str | bool | None
    fields: Any = [
        (name, list_types.get(name, scalar_type), msgspec.UNSET) for name in model.model_fields
    ]
    return msgspec.json.Decoder(msgspec.defstruct("Body", fields, forbid_unknown_fields=True))


_DECODERS: dict[type[BaseModel], msgspec.json.Decoder[Any]] = {
    StreamMessage: _create_decoder(
        StreamMessage, poses=list[_UnparsedPose] | None, problems=list[str]
    ),
    ScoreRequest: _create_decoder(ScoreRequest, windows=list[_UnparsedEntry]),
}
# Python writes NaN and Infinity, which JSON does not allow. The first branch skips strings.
_NON_FINITE = re.compile(rb'"(?:[^"\\]|\\.)*+"|(NaN|-?Infinity)')
_QUOTED_NON_FINITE = re.compile(rb'"(NaN|-?Infinity)"')
# A pose's structure is its JSON without numbers and whitespace: only brackets and commas.
# `_SHAPE_BY_STRUCTURE` maps it to (joints, values per joint) for the common shapes.
_SHAPE_BY_STRUCTURE = {
    b"[%s]" % b",".join([b"[%s]" % (b"," * (value_count - 1))] * joint_count): (
        joint_count,
        value_count,
    )
    for joint_count in range(JOINT_COUNT, MAX_JOINTS + 1)
    for value_count in (2, 3)
}
_MAX_POSE_BYTES = 2**17


class RawPoses(NamedTuple):
    """A tracker's poses (poses, joints, 3), with the skeleton and image size that were declared."""

    keypoints: Floats
    skeleton: str | None
    size: ImageSize | None


class ParsedMessage(NamedTuple):
    """A message whose poses are still JSON. For a flush, `frame_number` is None."""

    seq: int | None
    frame_number: int | None
    time: float
    track_ids: tuple[str, ...]
    pose_texts: list[Raw]
    options: StreamOptions
    problems: Sequence[ReportedProblem]


class CleanedMessage(NamedTuple):
    """A valid message with cleaned poses. For a flush, `frame` is None."""

    seq: int | None
    frame: Frame | None


def _decode_and_validate[M: BaseModel](
    model: type[M], content: bytes, *, should_retry: bool = True
) -> M:
    """Parse `content` as `model`. On invalid JSON, retry once with NaN and Infinity quoted."""
    try:
        fields = msgspec.structs.asdict(_DECODERS[model].decode(content))
        set_fields = {name: value for name, value in fields.items() if value is not msgspec.UNSET}
        return model.model_validate(set_fields)
    except ValidationError as error:
        raise ApiError.from_validation_errors(error.errors(include_input=False), ["body"]) from None
    except msgspec.ValidationError as error:
        raise _convert_msgspec_error(str(error)) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        if not should_retry:
            raise ApiError.from_body_field([], f"Invalid JSON: {error}") from None
    quoted = _NON_FINITE.sub(lambda match: b'"%s"' % match[1] if match[1] else match[0], content)
    return _decode_and_validate(model, quoted, should_retry=False)


def _convert_msgspec_error(message: str) -> ApiError:
    """Convert a msgspec error to an `ApiError`. msgspec gives the location only in `message`."""
    if match := re.fullmatch("Object contains unknown field `(.*)`", message, re.DOTALL):
        return ApiError.from_body_field([match[1]], "unknown field")
    reason, _, path = message.partition(" - at ")
    location = [int(part) if part.isdigit() else part for part in re.findall(r"\w+", path)]
    return ApiError.from_body_field(location, reason)


def parse_score_request(content: bytes) -> ScoreRequest:
    return _decode_and_validate(ScoreRequest, content)


def parse_regular_poses(texts: Sequence[Raw]) -> Floats | None:
    """Return the poses (poses, joints, 3) if all are plain numbers in one common shape."""
    if not texts:
        return NO_POSES
    joined = b",".join(texts)
    structure = extract_structure(joined)
    first_structure = structure[: len(structure) // len(texts)]
    shape = _SHAPE_BY_STRUCTURE.get(first_structure)
    is_regular = structure == b",".join([first_structure] * len(texts))
    if shape and is_regular and (numbers := parse_numbers(joined)) is not None:
        return ensure_confidence(to_float32(numbers).reshape(-1, *shape))
    return None


def parse_poses(texts: Sequence[Raw], get_location: Callable[[int], FieldLocation]) -> Floats:
    """Parse `texts` into an array (poses, joints, 3).

    `get_location(index)` returns the location of `texts[index]` in the body, for error messages.
    """
    if (keypoints := parse_regular_poses(texts)) is not None:
        return keypoints
    poses = [_parse_pose(text, partial(get_location, index)) for index, text in enumerate(texts)]
    for index, pose in enumerate(poses):
        if pose.shape != poses[0].shape:
            reason = f"expected one skeleton, got {poses[0].shape[1]} joints and {pose.shape[1]}"
            raise ApiError.from_body_field(get_location(index), reason)
    return np.concatenate(poses)


def _parse_pose(text: Raw, get_location: Callable[[], FieldLocation]) -> Floats:
    if len(text) > _MAX_POSE_BYTES:
        raise ApiError.from_body_field(
            get_location(),
            f"expected a pose of at most {_MAX_POSE_BYTES:,} bytes, got {len(text):,}",
        )
    try:
        return to_pose_array(
            [POSE_ADAPTER.validate_json(_QUOTED_NON_FINITE.sub(rb"\1", bytes(text)))]
        )
    except ValidationError as error:
        raise ApiError.from_validation_errors(error.errors(), ["body", *get_location()]) from None


def clean_pose_groups(groups: Sequence[RawPoses]) -> list[tuple[Floats, Mask] | MocodadError]:
    """Return (keypoints, usable mask) or an error for each group.

    All groups go through one call of `clean_poses`. If that fails, each is cleaned separately, so
    that an error affects only its group.
    """
    pose_counts = [len(group.keypoints) for group in groups]
    try:
        coco_groups = [
            raw_keypoints
            if (raw_keypoints.shape[1], skeleton) == (JOINT_COUNT, None)
            else to_coco(raw_keypoints, skeleton)
            for raw_keypoints, skeleton, _ in groups
        ]
        raw_keypoints = np.concatenate([NO_POSES, *coco_groups])
        if detect_h36m_poses(raw_keypoints).any():
            return list(map(_clean_pose_group, groups))
        sizes = np.array([group.size or (0, 0) for group in groups], np.float32).reshape(-1, 2)
        keypoints, is_usable = clean_poses(raw_keypoints, sizes.repeat(pose_counts, axis=0))
    except MocodadError:
        return list(map(_clean_pose_group, groups))
    bounds = pairwise(accumulate(pose_counts, initial=0))
    return [(keypoints[start:stop], is_usable[start:stop]) for start, stop in bounds]


def _clean_pose_group(group: RawPoses) -> tuple[Floats, Mask] | MocodadError:
    try:
        return clean_poses(to_coco(group.keypoints, group.skeleton), group.size)
    except MocodadError as error:
        return error


def parse_message(content: bytes, options: StreamOptions, fps: float) -> ParsedMessage | ApiError:
    """Parse one websocket message. `fps` is the default for `options.fps`."""
    try:
        seq, number, time, track_ids, pose_texts, problems = _decode_message(content)
        if (seq is None) != (options.session is None):
            raise ApiError.from_body_field(
                ["seq"], "expected if, and only if, the URL has a `session` parameter"
            )
    except ApiError as error:
        return ApiError("invalid_message", str(error))
    if time is None:
        time = (number or 0) / (options.fps or fps)
    return ParsedMessage(seq, number, time, track_ids, pose_texts, options, problems)


def _decode_message(
    content: bytes,
) -> tuple[
    int | None, int | None, float | None, tuple[str, ...], list[Raw], Sequence[ReportedProblem]
]:
    """Return a message's `seq`, `frame`, `time`, track IDs, poses and `problems`."""
    try:
        frame = _decode_common_frame(content)
        track_ids = tuple(map(_validate_cached_id, map(_get_track_id, frame.poses)))
        return (
            frame.seq,
            frame.frame,
            frame.time,
            track_ids,
            list(map(_get_keypoints, frame.poses)),
            (),
        )
    except ValueError, RecursionError:  # The full schema accepts it, or explains the error.
        message = _decode_and_validate(StreamMessage, content)
    poses = message.poses or []
    track_ids, texts = (
        tuple(pose["track_id"] for pose in poses),
        [pose["keypoints"] for pose in poses],
    )
    return message.seq, message.frame, message.time, track_ids, texts, tuple(message.problems)


def clean_messages(messages: Sequence[ParsedMessage | ApiError]) -> list[CleanedMessage | ApiError]:
    """Parse and clean the poses of all `messages` in one batch. An `ApiError` is passed through."""
    results: list[Any] = list(messages)
    # The messages of a group probably have one skeleton, so their poses form one array.
    groups = defaultdict(list)
    for index, message in enumerate(messages):
        if isinstance(message, ParsedMessage):
            comma_count = bytes(message.pose_texts[0]).count(b",") if message.pose_texts else 0
            groups[comma_count].append(index)
    for indices in groups.values():
        for index, result in zip(indices, _clean_group([results[i] for i in indices]), strict=True):
            results[index] = result
    return results


def _clean_group(messages: list[ParsedMessage]) -> list[CleanedMessage | ApiError]:
    texts = list(chain.from_iterable(message.pose_texts for message in messages))
    try:
        keypoints = parse_poses(texts, lambda index: ["poses", index, "keypoints"])
    except ApiError as error:
        if len(messages) == 1:
            return [ApiError("invalid_message", str(error))]
        return [result for message in messages for result in _clean_group([message])]
    groups, start = [], 0
    for message in messages:
        end = start + len(message.pose_texts)
        groups.append(
            RawPoses(keypoints[start:end], message.options.skeleton, message.options.size)
        )
        start = end
    return list(map(_build_cleaned_message, messages, clean_pose_groups(groups), strict=True))


def _build_cleaned_message(
    message: ParsedMessage, cleaned: tuple[Floats, Mask] | MocodadError
) -> CleanedMessage | ApiError:
    if isinstance(cleaned, MocodadError):
        field = f"poses[{cleaned.index}]" if isinstance(cleaned, PoseError) else "poses: keypoints"
        return ApiError("invalid_message", f"{field}: {cleaned}")
    seq, number, time, track_ids, *_ = message
    if number is None:
        return CleanedMessage(seq, None)
    keypoints, is_usable = cleaned
    if not all(flags := is_usable.tolist()):
        track_ids, keypoints = tuple(compress(track_ids, flags)), keypoints[is_usable]
    return CleanedMessage(seq, Frame(number, time, track_ids, keypoints))
