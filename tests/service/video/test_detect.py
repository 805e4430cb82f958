"""`mocodad detect`, and `POST /score` with incidents, against a stream of the same poses."""

import csv
import json
import shutil

import av
import numpy as np
import pytest

from mocodad.poses.readers import read_clips
from mocodad_service.demo import RECORDINGS_DIRECTORY
from tests.datasets import run_cli
from tests.service.harness import get_incident_changes, make_messages, run_server

INCIDENT_FIELDS = "kind", "track_id", "start_frame", "end_frame", "confidence"


def parse_rows(text):
    return list(csv.DictReader(text.splitlines()))


def measure_red_fractions(path):
    with av.open(path) as container:
        images = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    return [np.mean(image[..., 0] > image[..., 1].astype(int) + 60) for image in images]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("detect")) as running_server:
        yield running_server


@pytest.mark.parametrize("path", sorted(RECORDINGS_DIRECTORY.glob("*.gz")), ids=lambda p: p.name)
def test_stream_score_route_and_command_agree(server, path):
    [clip] = read_clips(path)
    declaration = {"fps": clip.fps, "width": clip.size[0], "height": clip.size[1]}
    with server.connect_camera(clip.name, **declaration) as camera:
        changes = get_incident_changes(camera.request_replies(make_messages(clip, flush=True)))
    ended = [incident for incident in changes if incident["state"] == "ended"]
    expected = sorted(tuple(incident[field] for field in INCIDENT_FIELDS) for incident in ended)
    assert expected

    windows = [
        {"track_id": track_id, "start_frame": frame.number, "keypoints": [pose.tolist()]}
        for frame in clip
        for track_id, pose in zip(frame.track_ids, frame.keypoints, strict=True)
    ]
    body = declaration | {"windows": windows, "incidents": True}
    incidents = server.http.post("/score", json=body).json()["incidents"]
    assert sorted(tuple(item[field] for field in INCIDENT_FIELDS) for item in incidents) == expected

    rows = parse_rows(run_cli("detect", path).stdout)
    actual = [(row["kind"], row["track"], int(row["start"]), int(row["end"])) for row in rows]
    assert sorted(actual) == [values[:4] for values in expected]


def test_rows_of_pose_file_are_labels_and_clips_are_drawn(tmp_path):
    path, output = RECORDINGS_DIRECTORY / "demo-platform.jsonl.gz", tmp_path / "incidents.csv"
    run_cli("detect", path, "-o", output, "--annotate", tmp_path / "clips")
    rows = parse_rows(output.read_text())
    metrics = json.loads(run_cli("evaluate", path, "--labels", output, "--json").stdout)
    assert (metrics["incidents"]["labelled"], metrics["incidents"]["false"]) == (len(rows), 0)
    clip_paths = list((tmp_path / "clips").iterdir())
    assert len(clip_paths) == len(rows)
    assert max(measure_red_fractions(clip_paths[0])) > 0


def test_videos_give_rows_and_clips_despite_unreadable_one(tmp_path, fall, rtmo_options):
    shutil.copy(fall.video, tmp_path / "=hall.mp4")
    (tmp_path / "broken.mp4").write_text("not a video")
    (tmp_path / "labels.csv").write_text("clip,start,end")
    result = run_cli("detect", tmp_path, "--annotate", tmp_path / "clips", *rtmo_options)
    assert result.exit_code == 1
    assert "broken.mp4" in result.stderr
    [row] = parse_rows(result.stdout)
    assert (row["clip"], row["kind"]) == ("'=hall", "fall")
    assert float(row["start_seconds"]) == pytest.approx(int(row["start"]) / 25)
    red_fractions = measure_red_fractions(tmp_path / "clips/=hall-1-fall.mp4")
    assert red_fractions[-1] > red_fractions[0]


def test_score_on_video_points_to_detect(fall):
    for path in (fall.video, fall.video.parent):
        assert "mocodad detect" in run_cli("score", path).stderr
