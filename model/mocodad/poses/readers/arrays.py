"""The reader of NumPy files: `.npy`, or `.npz` with named arrays. It never unpickles."""

from contextlib import suppress
from pathlib import Path
from typing import Any
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np
from numpy.typing import NDArray

from mocodad.errors import MocodadError, prefix_errors
from mocodad.poses.mapping import JOINT_COUNTS, drop_depth, ensure_confidence
from mocodad.poses.messages import Header
from mocodad.poses.readers import names
from mocodad.poses.readers.detections import Detections
from mocodad.poses.skeleton import to_float32
from mocodad.poses.tracking import normalise_track_id

_EXPECTED_SHAPES = "(frames, joints, 2 or 3) or (frames, people, joints, 2 or 3)"


def load_arrays(path: Path) -> dict[str, NDArray[Any]]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"keypoints": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        return {name: np.asarray(array) for name, array in arrays.items()}
    except ValueError, EOFError, MemoryError, BadZipFile, ZlibError:
        raise MocodadError(
            f"{path} is corrupt, or contains Python objects, which are never loaded: "
            f"save a numeric array of shape {_EXPECTED_SHAPES}, with NaN for absent people"
        ) from None


def has_poses(path: Path) -> bool:
    """Return whether the file has an array of over two dimensions, which excludes label masks."""
    with suppress(MocodadError):
        return any(array.ndim > 2 for array in load_arrays(path).values())
    return False


def read_arrays(path: Path) -> Detections:
    """Read the keypoint array, and any arrays of confidences, frame numbers, track IDs or times.

    Axis 0 is always the frames, as in `Detector.score_poses`.
    """
    arrays = load_arrays(path)
    keys = [key for key, array in arrays.items() if array.dtype.kind in "fiu"]
    key_index = 0 if len(keys) == 1 else names.find_index(keys, names.CONTAINER_KEYS)
    keypoints = np.empty(0) if key_index is None else arrays[keys.pop(key_index)]
    shape = keypoints.shape
    if len(shape) not in (3, 4) or shape[-2] not in JOINT_COUNTS or shape[-1] not in (2, 3, 4):
        actual = ", ".join(f"{key} {array.shape}" for key, array in arrays.items())
        raise MocodadError(f"{path} has {actual:.200}: expected keypoints as {_EXPECTED_SHAPES}")
    pose_shape, joint_count = shape[:-2], shape[-2]

    def broadcast_array(
        synonyms: tuple[str, ...], target_shape: tuple[int, ...]
    ) -> NDArray[Any] | None:
        """Broadcast the array named by `synonyms` along trailing axes, and flatten it."""
        if (index := names.find_index(keys, synonyms)) is None:
            return None
        array = arrays[keys[index]]
        if array.shape != target_shape[: array.ndim]:
            raise MocodadError(
                f"{path}: {keys[index]} has shape {array.shape}, "
                f"which does not match the keypoints' shape {shape}"
            )
        return np.broadcast_to(array.T, target_shape[::-1]).T.ravel()

    poses = drop_depth(to_float32(keypoints)).reshape(-1, joint_count, min(shape[-1], 3))
    poses = ensure_confidence(poses)
    if shape[-1] == 2:
        confidences = broadcast_array(names.CONFIDENCE, shape[:-1])
        if confidences is not None:
            poses[..., 2] = confidences.reshape(-1, joint_count)

    warnings = []
    if len(shape) == 4 and shape[1] > shape[0]:
        warnings.append(
            f"the shape {shape} is read as (frames, people, joints, values), with more people than "
            "frames: if axis 0 is the people, save array.swapaxes(0, 1)"
        )
    frame_indices, *person_indices = np.indices(pose_shape)
    frame_numbers = broadcast_array(names.FRAME, pose_shape)
    track_ids = broadcast_array(names.TRACK, pose_shape)
    timestamps = broadcast_array(names.TIME, pose_shape)
    frames = frame_indices.ravel() if frame_numbers is None else frame_numbers.astype(np.int64)
    if track_ids is None:
        track_ids = person_indices[0].ravel() if person_indices else np.zeros_like(frames)
    scalars = {key: array.item() for key, array in arrays.items() if not array.ndim}
    with prefix_errors(path):
        header = Header.from_fields(scalars)
    is_present = np.nan_to_num(poses[..., :2]).any(axis=(1, 2))
    return Detections(
        frames[is_present],
        [*map(normalise_track_id, track_ids[is_present].round().tolist())],
        poses[is_present],
        last_frame=int(frames.max(initial=0)),
        timestamps=None if timestamps is None else timestamps[is_present].astype(float),
        header=header,
        warnings=warnings,
    )
