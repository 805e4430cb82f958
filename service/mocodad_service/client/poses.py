"""Copies a tracker's output for one frame into arrays that the tracker cannot overwrite."""

from typing import Any, NamedTuple

import numpy as np

from mocodad.errors import MocodadError
from mocodad.poses.skeleton import Floats, to_float32


class FramePoses(NamedTuple):
    """`keypoints` are (people, joints, 2 or 3)."""

    keypoints: Floats
    track_ids: list[str | float | None]

    def to_json(self) -> list[dict[str, Any]]:
        poses = zip(self.track_ids, self.keypoints.astype(float).round(6).tolist(), strict=True)
        return [{"track_id": track_id, "keypoints": pose} for track_id, pose in poses]


def read_poses(poses: Any, track_ids: Any, *, require_ids: bool) -> FramePoses:
    """Read an array, supervision's `KeyPoints`, or an Ultralytics `Results` or a list of one."""
    if isinstance(poses, list) and len(poses) == 1 and hasattr(poses[0], "boxes"):
        poses = poses[0]
    if hasattr(poses, "boxes"):
        results = poses
        if results.keypoints is None and results.boxes:
            raise MocodadError("the Ultralytics results have no keypoints: use a pose model")
        poses = results.keypoints and results.keypoints.data
        track_ids = results.boxes.id
        require_ids = False  # There are no IDs until a track is confirmed.
    elif hasattr(poses, "xy") and hasattr(poses, "data") and isinstance(poses.data, dict):
        poses, stored_ids = _read_key_points(poses), poses.data.get("tracker_id")
        track_ids = stored_ids if track_ids is None else getattr(track_ids, "tracker_id", track_ids)

    if poses is None or not len(poses):
        poses = []
    keypoints = to_float32(_detach_tensor(poses)).copy()
    if not keypoints.size:
        return FramePoses(np.empty((0, 0, 3), np.float32), [])
    if keypoints.ndim != 3 or keypoints.shape[2] not in (2, 3):
        raise MocodadError(f"expected keypoints of (people, joints, 2 or 3), got {keypoints.shape}")
    if track_ids is None:
        if require_ids:
            raise MocodadError("track_ids is None: pass it, or open the camera with associate=True")
        track_ids = [None] * len(keypoints)
    json_ids = [_to_json_scalar(track_id) for track_id in _detach_tensor(track_ids)]
    if len(json_ids) != len(keypoints):
        raise MocodadError(
            f"expected one ID per pose, got {len(keypoints)} poses and {len(json_ids)} track IDs"
        )
    return FramePoses(keypoints, json_ids)


def _read_key_points(key_points: Any) -> Floats:
    """Return supervision's `KeyPoints` as (people, joints, 3). A joint not `visible` is missing."""
    xy = to_float32(key_points.xy)
    confidence = getattr(key_points, "keypoint_confidence", None)
    if not hasattr(key_points, "keypoint_confidence"):  # Its name in earlier versions.
        confidence = key_points.confidence
    weights = np.ones(xy.shape[:2], np.float32)
    for factor in (confidence, getattr(key_points, "visible", None)):
        weights *= 1 if factor is None else factor
    return np.dstack([xy[..., :2], weights])


def _detach_tensor(array: Any) -> Any:
    """Convert a torch tensor to a NumPy array. Return any other value unchanged."""
    return array.detach().cpu().numpy() if hasattr(array, "detach") else array


def _to_json_scalar(track_id: Any) -> str | float | None:
    if isinstance(track_id, np.generic):
        track_id = track_id.item()
    if track_id is None or isinstance(track_id, str | int | float):
        return track_id
    return str(track_id)
