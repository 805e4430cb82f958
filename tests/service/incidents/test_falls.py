"""Falls across sessions and mutes, and what a stream stores about named incidents."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from mocodad.poses.readers import read_clips
from mocodad_service.demo import RECORDINGS_DIRECTORY
from tests.scenes import CROSSING_SEED, make_frames, rotate_image, simulate_lying, simulate_poses
from tests.service.harness import (
    get_incident_changes,
    make_messages,
    read_stored_events,
    run_server,
    wait_until,
)

FALL_POSES = simulate_poses(12, "falls", seed=CROSSING_SEED)
LYING_POSES = FALL_POSES[100:]


@pytest.fixture(scope="module")
def server(tmp_path_factory, shared_redis_url):
    directory = tmp_path_factory.mktemp("falls")
    options = "--redis-url", shared_redis_url
    with run_server(directory, *options, MOCODAD_OFFLINE_AFTER="600") as running_server:
        yield running_server


def stream_poses(server, name, poses):
    """Stream `poses` in a new session, and return the last stored incident that they raise."""
    with server.connect_camera(name) as camera:
        changes = get_incident_changes(camera.request_replies(make_messages(make_frames(poses))))
    return server.http.get(f"/incidents/{changes[-1]['id']}").json()


def get_event_types(redis_url, name):
    events = read_stored_events(redis_url, name, "incident")
    return [event["type"].removeprefix("incident.") for event in events]


def test_alert_says_that_person_is_on_floor(tmp_path, webhook_receiver):
    with run_server(tmp_path, **webhook_receiver.variables) as server:
        stream_poses(server, "hall", simulate_lying(8))
        events = wait_until(lambda: webhook_receiver.get_accepted_events()[1:])
        server.http.patch(f"/incidents/{events[0]['incident']['id']}", json={"acknowledged": True})
        wait_until(
            lambda: any(
                event["summary"].startswith("The fall found on camera hall")
                for event in webhook_receiver.get_accepted_events()
            )
        )
    assert events[0]["summary"].startswith("Someone is on the floor on camera hall")
    assert events[0]["incident"]["onset_seen"] is False


def test_unacknowledged_fall_alerts_again_in_new_session(server, shared_redis_url):
    stream_poses(server, "ignored", FALL_POSES)
    incident = stream_poses(server, "ignored", LYING_POSES)
    assert (incident["kind"], incident["state"], incident["onset_seen"]) == ("fall", "open", False)
    assert get_event_types(shared_redis_url, "ignored") == ["started", "ended", "started"]


def test_acknowledged_fall_returns_without_second_alert(server, shared_redis_url):
    first = stream_poses(server, "answered", FALL_POSES)
    first = server.http.patch(f"/incidents/{first['id']}", json={"acknowledged": True}).json()
    for _ in range(2):
        incident = stream_poses(server, "answered", LYING_POSES)
        assert (incident["state"], incident["kind"]) == ("open", "fall")
        assert incident["acknowledged_at"] == first["acknowledged_at"]
    assert get_event_types(shared_redis_url, "answered").count("started") == 1


@pytest.mark.parametrize(
    ("name", "poses"),
    [("elsewhere", LYING_POSES + np.float32([0, 400, 0])), ("falls-again", FALL_POSES)],
)
def test_acknowledgement_does_not_cover_another_fall(server, name, poses):
    first = stream_poses(server, name, FALL_POSES)
    server.http.patch(f"/incidents/{first['id']}", json={"acknowledged": True})
    assert stream_poses(server, name, poses)["acknowledged_at"] is None


@pytest.mark.parametrize(("is_acknowledged", "expected"), [(False, "started"), (True, "updated")])
def test_open_fall_is_announced_when_mute_ends(server, shared_redis_url, is_acknowledged, expected):
    name, messages = f"muted-{expected}", make_messages(make_frames(FALL_POSES))
    muted_until = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    server.http.patch(f"/cameras/{name}/settings", json={"muted_until": muted_until})
    with server.connect_camera(name) as camera:
        incident = get_incident_changes(camera.request_replies(messages[:150]))[-1]
        server.http.patch(f"/incidents/{incident['id']}", json={"acknowledged": is_acknowledged})
        assert get_event_types(shared_redis_url, name) == []
        server.http.patch(f"/cameras/{name}/settings", json={"muted_until": None})
        camera.request_replies(messages[150:])
    assert get_event_types(shared_redis_url, name) == [expected]
    assert server.http.get(f"/incidents/{incident['id']}").json()["muted"] is False


def test_rotated_camera_reports_not_upright(server):
    frames = make_frames(rotate_image(simulate_poses(8, seed=CROSSING_SEED), 2))
    with server.connect_camera("upside-down") as camera:
        assert "not_upright" in camera.request_replies(make_messages(frames))[-1]["warnings"]
        problems = {info["camera"]: info["problems"] for info in server.http.get("/cameras").json()}
    assert problems["upside-down"] == ["not_upright"]


def test_fight_replay_has_both_people(server):
    for path in sorted(RECORDINGS_DIRECTORY.glob("*.jsonl.gz")):
        [clip] = read_clips(path)
        with server.connect_camera(path.name) as camera:
            camera.request_replies(make_messages(clip, flush=True))
    [fight] = server.http.get("/incidents?kind=fight").json()
    replay = server.http.get(f"/incidents/{fight['id']}").json()["replay"]
    assert 0.5 < fight["confidence"] <= 1
    assert np.mean([frame["other_keypoints"] is not None for frame in replay]) > 0.9
    assert all(frame["other_keypoints"] != frame["keypoints"] for frame in replay)
