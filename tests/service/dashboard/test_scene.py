"""A camera's scene model through the server: the stream, `/score`, the incident and its dialog."""

import pytest
from playwright.sync_api import expect

from mocodad.scoring.detector import Detector
from mocodad_service.protocol.messages import serialize_frame_score
from tests.corridor import IMAGE_SIZE, simulate_corridor_clip
from tests.datasets import assert_same_scores
from tests.service.harness import get_final_scores, get_incident_changes, make_messages, run_server

REVERSED_CLIP = simulate_corridor_clip(100, direction=-1)
SIZE_FIELDS = dict(zip(("width", "height"), IMAGE_SIZE, strict=True))


@pytest.fixture(scope="module")
def server(tmp_path_factory, corridor_checkpoint):
    directory = tmp_path_factory.mktemp("scene")
    checkpoint_path = directory / "model"
    corridor_checkpoint.save(checkpoint_path)
    with run_server(directory, "--checkpoint", checkpoint_path) as running_server:
        yield running_server


def stream_clip(server, camera_name, clip):
    with server.connect_camera(camera_name, **SIZE_FIELDS) as camera:
        return camera.request_replies(make_messages(clip, flush=True))


@pytest.mark.parametrize("camera", ["corridor", "lobby"])
def test_stream_and_score_route_match_detector(server, corridor_checkpoint, camera):
    detector = Detector(corridor_checkpoint, device="cpu")
    frames = detector.score_poses(REVERSED_CLIP.keypoints[:, None], size=IMAGE_SIZE, camera=camera)
    expected = [
        serialize_frame_score(frame) | {"actors": {"1": frame.actors["0"]}} for frame in frames
    ]
    assert_same_scores(get_final_scores(stream_clip(server, camera, REVERSED_CLIP)), expected)

    window = {"track_id": 1, "start_frame": 0, "keypoints": REVERSED_CLIP.keypoints.tolist()}
    response = server.http.post(
        "/score", json={"camera": camera, "windows": [window], **SIZE_FIELDS}
    )
    assert_same_scores(response.json()["frames"], expected)
    assert server.http.get("/model").json()["scenes"] == ["corridor"]


def test_reversed_direction_raises_incident_with_scene_cause(server, page):
    assert not get_incident_changes(stream_clip(server, "corridor", simulate_corridor_clip(100)))
    assert not get_incident_changes(stream_clip(server, "lobby", REVERSED_CLIP))
    assert "has no scene model" in server.log.read_text()
    incident = get_incident_changes(stream_clip(server, "corridor", REVERSED_CLIP))[-1]
    incident_detail = server.http.get(f"/incidents/{incident['id']}").json()
    assert (incident_detail["kind"], incident_detail["cause"]) == ("unusual", "scene")

    page.goto(server.url)
    page.locator("#incidents li").first.click()
    expect(page.locator("#replay")).to_contain_text("unusual for this camera")
