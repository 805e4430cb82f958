"""Small pose datasets for tests, in memory and in the trajectories and STG-NF file layouts."""

import json
from itertools import compress

import numpy as np
import pytest
from typer.testing import CliRunner

from mocodad.poses.cleaning import clean_poses
from mocodad.poses.clip import NO_POSES, Clip, Frame
from mocodad.poses.skeleton import STANDING_POSE
from mocodad_service.cli import app

# Each skeleton's joint count, and the indices of COCO's joints in it.
SKELETONS = {
    "coco": (17, range(17)),
    "openpose18": (18, [0, 15, 14, 17, 16, 5, 2, 6, 3, 7, 4, 11, 8, 12, 9, 13, 10]),
    "body25": (25, [0, 16, 15, 18, 17, 5, 2, 6, 3, 7, 4, 12, 9, 13, 10, 14, 11]),
    "body25b": (25, range(17)),
    "halpe": (26, range(17)),
    "mediapipe": (33, [0, 2, 5, 7, 8, 11, 12, 13, 14, 15, 16, 23, 24, 25, 26, 27, 28]),
    "wholebody": (133, range(17)),
}
# Root, right leg, left leg, spine to head, left arm, right arm.
H36M_POSE = np.column_stack(
    [
        [300, 294, 295, 296, 306, 305, 304, 300, 300, 300, 300, 311, 313, 313, 289, 287, 287],
        [348, 348, 372, 396, 348, 372, 396, 333, 318, 312, 304, 318, 336, 351, 318, 336, 351],
    ]
)


def convert_to_skeleton(poses, skeleton):
    joint_count, coco_indices = SKELETONS[skeleton]
    converted = np.full((*poses.shape[:-2], joint_count, 3), 50, np.float32)
    converted[..., coco_indices, :] = poses
    return converted


def make_pose(seconds=0.0):
    """Return a rigid pose, 100 pixels tall, that moves right at 50 pixels per second."""
    xy = STANDING_POSE * 100 + (300 + 50 * seconds, 400)
    return np.column_stack([xy, np.full(17, 0.9)]).astype(np.float32)


def make_clean_frame(number, time, track_ids, poses):
    """Build a frame from raw `poses`, dropping those that cannot be scored."""
    keypoints, is_usable = clean_poses(poses, None)
    return Frame(number, time, tuple(compress(track_ids, is_usable)), keypoints[is_usable])


def make_frame(number, track_ids=("a",), fps=25, time=None):
    time = number / fps if time is None else time
    poses = np.array([make_pose(time)] * len(track_ids), np.float32).reshape(-1, 17, 3)
    return make_clean_frame(number, time, track_ids, poses)


def make_clip(frames):
    frames = list(frames)
    pose_track_ids = [track_id for frame in frames for track_id in frame.track_ids]
    track_ids = tuple(dict.fromkeys(pose_track_ids))
    track_indices = np.array([track_ids.index(track_id) for track_id in pose_track_ids], np.int64)
    frame_indices = np.arange(len(frames)).repeat([len(frame.track_ids) for frame in frames])
    order = track_indices.argsort(kind="stable")
    return Clip(
        "clip",
        None,
        frame_numbers=np.array([frame.number for frame in frames], np.int64),
        times=np.array([frame.time for frame in frames]),
        track_ids=track_ids,
        track_indices=track_indices[order],
        frame_indices=frame_indices[order],
        keypoints=np.concatenate([NO_POSES, *(frame.keypoints for frame in frames)])[order],
    )


def iter_tracks(clip):
    for index, track_id in enumerate(clip.track_ids):
        mask = clip.track_indices == index
        yield track_id, clip.frame_numbers[clip.frame_indices[mask]], clip.keypoints[mask]


def write_trajectories(directory, clip, first_frame=1):
    """Write `clip` in the paper's layout: one CSV file per track."""
    directory.mkdir(parents=True)
    for track_id, frame_numbers, poses in iter_tracks(clip):
        rows = np.column_stack([frame_numbers + first_frame, poses[..., :2].reshape(-1, 34)])
        np.savetxt(directory / f"{track_id}.csv", rows, fmt="%.9g", delimiter=",")
    return directory


def write_stgnf(directory, clip, name="01_0001", order=(0, 1, 2)):
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{name}_alphapose_tracked_person.json"
    tracks = {
        track_id: {
            f"{number:04}": {"keypoints": keypoints[:, order].ravel().tolist(), "scores": None}
            for number, keypoints in zip(frame_numbers, poses, strict=True)
        }
        for track_id, frame_numbers, poses in iter_tracks(clip)
    }
    path.write_text(json.dumps(tracks))
    return path


def write_labels(directory, scene, name="01_0001"):
    mask = np.zeros(len(scene.clip.frame_numbers), np.int8)
    for episode in scene.episodes:
        mask[episode.frames] = 1
    directory.mkdir(parents=True, exist_ok=True)
    np.save(directory / f"{name}.npy", mask)


def run_cli(*args):
    """Run the `mocodad` CLI in this process. An unhandled exception fails the test."""
    return CliRunner().invoke(app, list(map(str, args)), catch_exceptions=False)


def assert_same_scores(actual, expected):
    """Assert that two lists of frame scores, in the service's JSON format, match within 1e-4."""
    assert [frame["frame"] for frame in actual] == [frame["frame"] for frame in expected]
    for actual_frame, expected_frame in zip(actual, expected, strict=True):
        assert actual_frame["actors"] == pytest.approx(expected_frame["actors"], abs=1e-4)
        assert actual_frame["score"] == pytest.approx(expected_frame["score"], abs=1e-4)
