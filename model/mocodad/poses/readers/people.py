"""Conversion of JSON objects to poses. One decoder hook handles every tracker's schema."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from mocodad.errors import MocodadError
from mocodad.poses.clip import NO_POSES
from mocodad.poses.mapping import (
    drop_depth,
    ensure_confidence,
    infer_values_per_joint,
    to_pose_array,
)
from mocodad.poses.readers import names
from mocodad.poses.skeleton import JOINT_COUNT, Floats
from mocodad.poses.tracking import NO_ID, normalise_track_id

JSON_EXAMPLE = '{"frame": 0, "poses": [{"track_id": 1, "keypoints": [[x, y, confidence], …]}]}'
_NUMBER_TYPES = {float, int, type(None)}
# An object with more keys than this is keyed by frame or by track.
_MAX_KEYS = 200


class ParsedPose(NamedTuple):
    """`pose` is a flat array, an array with one row per joint, or an error message.

    `json_path` is the list indices and the keys that lead to the pose in its document.
    """

    pose: Floats | str | None
    track: str = NO_ID
    frame: Any = None
    time: object = None
    json_path: tuple[int | str | None, ...] = ()


class KeyRoles(NamedTuple):
    """The key of a JSON object that has each role, or None.

    `joints` has the key of each COCO joint, if the object is keyed by joint name. `unknown` has the
    keys with no role. `container` is the key of a pose's joints, or of nested poses. `get_joint`
    returns x, y and confidence, if the object has those and no name.
    """

    joints: list[str | None]
    unknown: list[str]
    x: str | None
    y: str | None
    confidence: str | None
    name: str | None
    container: str | None
    track: str | None
    frame: str | None
    time: str | None
    get_joint: Callable[[dict[str, Any]], tuple[Any, ...]] | None


@lru_cache(maxsize=1024)
def classify_keys(keys: tuple[str, ...]) -> KeyRoles:
    # Numeric keys are frames or tracks, and have no role.
    keys = () if "".join(keys).isdecimal() else keys[:_MAX_KEYS]

    def get_key(index: int | None) -> str | None:
        return None if index is None else keys[index]

    synonym_groups = [("x",), ("y",), names.CONFIDENCE, ("name", "part"), names.CONTAINER_KEYS]
    synonym_groups += [names.TRACK, names.FRAME, names.TIME]
    role_keys = [get_key(names.find_index(keys, synonyms)) for synonyms in synonym_groups]
    joint_keys = [get_key(index) for index in names.find_coco_indices(keys)]
    has_joint_names = 2 * joint_keys.count(None) < JOINT_COUNT
    ignored_names = names.DEPTH + names.LABELS
    unknown_keys = [
        key
        for key in keys
        if key not in role_keys and names.find_index([key], ignored_names) is None
    ]
    x, y, confidence, name, *_ = role_keys
    get_joint = itemgetter(x, y, confidence) if x and y and confidence and not name else None
    return KeyRoles._make(
        [joint_keys if has_joint_names else [], unknown_keys, *role_keys, get_joint]
    )


def _parse_joints(joints: Any, confidences: Any) -> Floats:
    if isinstance(joints, ParsedPose):  # An object keyed by joint name.
        joints = joints.pose
    if isinstance(joints, list) and type(joints[0]) is tuple and len(joints[0]) == 4:
        coco_indices = names.find_coco_indices([str(joint[3]) for joint in joints])
        has_joint_names = 2 * coco_indices.count(None) < JOINT_COUNT
        indices = coco_indices if has_joint_names else range(len(joints))
        joints = [None if index is None else joints[index][:3] for index in indices]
    try:
        pose = np.asarray(joints, np.float32)
    except ValueError:  # The rows differ in length, or some are null.
        pose = to_pose_array([joints])[0]
    if isinstance(confidences, list):
        confidence_column = np.asarray(confidences, np.float32).reshape(-1, 1)
        if pose.size == 2 * len(confidence_column):
            return np.concatenate((pose.reshape(-1, 2), confidence_column), axis=1)
    if pose.ndim == 1:
        return pose
    pose = drop_depth(pose) if pose.ndim == 2 else pose
    if pose.ndim != 2 or pose.shape[1] not in (2, 3):
        raise ValueError
    if isinstance(confidences, list) and len(confidences) == len(pose):
        pose[:, 2] = confidences
    return pose


_parse_numeric_id = lru_cache(maxsize=1024)(normalise_track_id)


def _parse_track_id(value: object) -> str:
    """Parse an ID, which AlphaPose and OpenPose wrap in a list."""
    if not isinstance(value, list):
        return normalise_track_id(value)
    if len(value) == 1 and type(value[0]) in (int, float):
        return _parse_numeric_id(value[0])
    track_ids = {_parse_track_id(item) for item in value}
    return track_ids.pop() if len(track_ids) == 1 else NO_ID


def _parse_pose(joints: Any, fields: dict[Any, Any], keys: KeyRoles) -> ParsedPose:
    get: Any = fields.get
    raw_id, frame, time = get(keys.track), get(keys.frame), get(keys.time)
    try:
        track_id = _parse_track_id(raw_id)
    except ValueError:
        message = f"expected a string or an integer for an ID, got {raw_id!r:.40}"
        return ParsedPose(message, NO_ID, frame, time)
    # Without tracking, AlphaPose writes `"idx": [0.0]` for every pose.
    if track_id == "0" and keys.track == "idx" and isinstance(raw_id, list):
        track_id = NO_ID
    try:
        return ParsedPose(_parse_joints(joints, get(keys.confidence)), track_id, frame, time)
    except ValueError, TypeError, IndexError, OverflowError:
        return ParsedPose(_describe_joints_error(joints), track_id, frame, time)


def _describe_joints_error(joints: Any) -> str:
    if isinstance(joints, ParsedPose) and isinstance(joints.pose, str):
        return joints.pose
    if isinstance(joints, list):
        for joint in joints:
            if type(joint) is tuple and isinstance(joint[2], str):
                return str(names.make_unknown_value_error(joint[2]))
    return "expected x, y and an optional confidence for each joint"


def compact_object(fields: dict[str, Any]) -> object:
    """Convert a decoded pose to a `ParsedPose`, whose array takes a sixth of the memory.

    A joint becomes a tuple, a type that JSON does not produce: (x, y, confidence[, name]). If it
    has no confidence but an unknown numeric field, that field's key replaces the confidence.
    """
    keys = classify_keys(tuple(fields))
    if keys.get_joint and type((joint := keys.get_joint(fields))[0]) is float:
        return joint
    get: Any = fields.get
    if keys.x and keys.y:
        x, y, confidence = fields[keys.x], fields[keys.y], get(keys.confidence)
        if not keys.confidence:
            numeric_keys = (key for key in keys.unknown if type(fields[key]) in (float, int, list))
            confidence = next(numeric_keys, None)
        if type(x) in _NUMBER_TYPES:
            return (x, y, confidence, fields[keys.name]) if keys.name else (x, y, confidence)
        if type(x) is type(y) is list:
            confidences = confidence if type(confidence) is list else [confidence] * len(x)
            rows = list(zip(x, y, confidences, strict=True))
            return _parse_pose(rows, fields, keys._replace(confidence=None))
    if keys.joints:
        rows = [get(key) for key in keys.joints]
        return _parse_pose(rows, fields, keys._replace(confidence=None))
    content = get(keys.container)
    if isinstance(content, ParsedPose) or _is_pose(content):
        return _parse_pose(content, fields, keys)
    confidences = get(keys.confidence)
    if type(content) is type(confidences) is list and len(content) == len(confidences):
        # Parallel lists of poses and of their confidences.
        fields[keys.container or ""] = [
            _parse_pose(item, {keys.confidence: item_confidences}, keys) if _is_pose(item) else item
            for item, item_confidences in zip(content, confidences, strict=True)
        ]
    return fields


def _is_pose(value: object) -> bool:
    """Return whether `value` lists joints: as objects, as rows of numbers, or as flat numbers."""
    if not (type(value) is list and value):
        return False
    first = next(filter(None, value), value[0])
    is_row = type(first) is list and 0 < len(first) <= 4 and type(first[0]) in _NUMBER_TYPES
    return is_row or type(first) in (tuple, float, int)


def parse_bare_pose(value: object) -> object:
    """Convert a bare list of joints to a `ParsedPose`, and return any other value unchanged."""
    return _parse_pose(value, {}, classify_keys(())) if _is_pose(value) else value


def stack_poses(people: Sequence[ParsedPose], frame_numbers: Iterable[int]) -> Floats:
    """Stack the poses as (people, joints, 3). `frame_numbers` are only used in error messages."""
    poses = []
    for person, frame_number in zip(people, frame_numbers, strict=True):
        pose = person.pose
        if not isinstance(pose, np.ndarray):
            raise MocodadError(f"frame {frame_number}: {pose}")
        if pose.ndim == 2 and pose.shape[1] == 2:
            pose = ensure_confidence(pose[None])[0]
        poses.append(pose)
        if pose.shape != poses[0].shape:
            raise MocodadError(
                f"frame {frame_number}: a pose has {pose.size} numbers, "
                f"and the first had {poses[0].size}"
            )
    if not poses:
        return NO_POSES
    stacked = np.array(poses)
    if stacked.ndim == 2:
        stacked = stacked.reshape(len(poses), -1, infer_values_per_joint(stacked.shape[1]))
    return ensure_confidence(stacked)
