"""The same poses get the same final scores from the library, the CLI, the stream and `/score`."""

import csv
from dataclasses import replace

import numpy as np
import pytest

from mocodad.poses.readers import read_clips
from mocodad.scoring.detector import Detector
from mocodad_service.protocol.messages import serialize_frame_score
from tests.datasets import assert_same_scores, iter_tracks, run_cli, write_stgnf
from tests.service.harness import get_final_scores, make_messages, run_server


@pytest.fixture
def poses_path(scene, tmp_path):
    """A file of `scene` with a gap of 3 poses, and a missing ankle in every seventh pose."""
    keypoints = scene.clip.keypoints.copy()
    keypoints[40:43] = 0
    keypoints[::7, 15] = 0
    return write_stgnf(tmp_path, replace(scene.clip, keypoints=keypoints))


def iter_score_entries(clip):
    """Yield a `/score` entry for each run of consecutive frames, in tracks that span a window."""
    for track_id, frame_numbers, poses in iter_tracks(clip):
        if frame_numbers[-1] - frame_numbers[0] < 5:
            continue
        run_starts = np.flatnonzero(np.diff(frame_numbers) > 1) + 1
        for indices in np.split(np.arange(len(frame_numbers)), run_starts):
            yield {
                "track_id": track_id,
                "start_frame": int(frame_numbers[indices[0]]),
                "keypoints": poses[indices].tolist(),
            }


def drop_unscored_frames(frames):
    return [frame for frame in frames if frame["actors"]]


def assert_routes_agree(server, detector, checkpoint_options, path, fps, axes):
    """Assert that `score`, `replay`, the stream and `/score` match `detector` on file `path`."""
    [clip] = read_clips(path, fps=fps, axes=axes)
    expected = [serialize_frame_score(frame) for frame in detector.score_clip(clip)]
    assert sum(frame["score"] is not None for frame in expected) > 100

    expected_scores = {frame["frame"]: frame["score"] for frame in expected}
    for command in (
        ["score", *checkpoint_options, "--device", "cpu"],
        ["replay", "--url", server.url, "--fast"],
    ):
        result = run_cli(*command, path, "--fps", fps, "--axes", axes)
        rows = csv.DictReader(result.stdout.splitlines())
        scores = {int(row["frame"]): float(row["score"]) if row["score"] else None for row in rows}
        assert scores == pytest.approx(expected_scores, abs=1e-4)

    with server.connect_camera("routes", fps=fps) as camera:
        replies = camera.request_replies(make_messages(clip, flush=True))
    assert_same_scores(get_final_scores(replies), expected)

    body = {"fps": fps, "windows": list(iter_score_entries(clip))}
    frames = server.http.post("/score", json=body).json()["frames"]
    assert_same_scores(drop_unscored_frames(frames), drop_unscored_frames(expected))


def test_routes_agree_with_default_sampler(poses_path, tmp_path_factory):
    detector = Detector.load(device="cpu")
    with run_server(tmp_path_factory.mktemp("default")) as server:
        assert server.http.get("/model").json()["sampler"] == detector.sampler == "distilled"
        for fps in (25, 12):
            assert_routes_agree(server, detector, [], poses_path, fps, "xy")


@pytest.mark.parametrize("fps", [25, pytest.param(12, marks=pytest.mark.slow)])
def test_routes_agree_with_diffusion_sampler(
    server, detector, small_checkpoint_path, poses_path, fps
):
    options = ["--checkpoint", small_checkpoint_path]
    assert_routes_agree(server, detector, options, poses_path, fps, "xy")


@pytest.mark.slow
def test_routes_agree_on_poselift_clip(server, detector, small_checkpoint_path, datasets_directory):
    paths = (datasets_directory / "poselift/pose/test").iterdir()
    largest_path = max(paths, key=lambda path: path.stat().st_size)
    options = ["--checkpoint", small_checkpoint_path]
    assert_routes_agree(server, detector, options, largest_path, 15, "yx")
