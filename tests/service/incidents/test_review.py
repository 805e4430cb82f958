"""Verdicts, the marks that they create, and the filters of the incident list."""

from dataclasses import replace

import numpy as np
import pytest

from tests.datasets import run_cli
from tests.scenes import make_frames, simulate_poses
from tests.service.harness import get_incident_changes, make_messages, run_server, wait_until

RUN_POSES = simulate_poses(4, "runs", 1)
# Swaps each left joint with its right counterpart.
MIRRORED_JOINTS = [0, *(joint + 1 if joint % 2 else joint - 1 for joint in range(1, 17))]
# Another track's run: mirrored, scaled by 0.7 and translated.
SIMILAR_RUN_POSES = simulate_poses(4, "runs", 1.3)[:, MIRRORED_JOINTS]
SIMILAR_RUN_POSES = SIMILAR_RUN_POSES * np.float32([-0.7, 0.7, 1]) + np.float32([2500, 90, 0])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_server(tmp_path_factory.mktemp("review")) as server:
        yield server


def stream_tracks(server, name, *tracks):
    """Send `tracks` as camera `name`. Return the ended incidents and the live scores."""
    with server.connect_camera(name) as camera:
        replies = camera.request_replies(make_messages(make_frames(*tracks), flush=True))
    ended = [incident for incident in get_incident_changes(replies) if incident["state"] == "ended"]
    return ended, [score for reply in replies for score in reply.get("actors", {}).values()]


def set_verdict(server, incident, verdict):
    reply = server.http.patch(f"/incidents/{incident['id']}", json={"verdict": verdict})
    assert reply.json()["verdict"] == verdict


def test_mark_suppresses_similar_motion_on_its_camera_until_cleared(tmp_path, starter):
    with run_server(tmp_path) as server:
        [incident], _ = stream_tracks(server, "gym", RUN_POSES)
        [_], scores = stream_tracks(server, "gym", SIMILAR_RUN_POSES)
        set_verdict(server, incident, "normal")
        assert stream_tracks(server, "gym", SIMILAR_RUN_POSES) == (
            [],
            pytest.approx(scores, abs=1e-4),
        )
        assert len(stream_tracks(server, "hall", SIMILAR_RUN_POSES)[0]) == 1
        [fall], _ = stream_tracks(server, "gym", simulate_poses(5, "falls"))
        set_verdict(server, fall, "normal")
        [second_fall], _ = stream_tracks(server, "gym", simulate_poses(5, "falls"))
        assert second_fall["kind"] == "fall"
        run_cli("backup", tmp_path / "backup.zip", "--data-dir", tmp_path / "my data")

    run_cli("restore", tmp_path / "backup.zip", "--data-dir", tmp_path / "new/my data")
    checkpoint_path = tmp_path / "other"
    replace(starter, prototypes=starter.prototypes[::2]).save(checkpoint_path)
    with run_server(tmp_path / "new", "--checkpoint", checkpoint_path) as server:
        assert stream_tracks(server, "gym", SIMILAR_RUN_POSES)[0] == []
        set_verdict(server, incident, None)
        assert len(stream_tracks(server, "gym", SIMILAR_RUN_POSES)[0]) == 1


def test_mark_made_again_after_restore_applies(tmp_path):
    options = tmp_path / "backup.zip", "--data-dir", tmp_path / "my data"
    with run_server(tmp_path) as server:
        [incident], _ = stream_tracks(server, "gym", RUN_POSES)
        set_verdict(server, incident, "normal")
        run_cli("backup", *options)
        set_verdict(server, incident, None)
        run_cli("restore", *options)
        assert len(stream_tracks(server, "gym", SIMILAR_RUN_POSES)[0]) == 1
        set_verdict(server, incident, "normal")
        assert stream_tracks(server, "gym", SIMILAR_RUN_POSES)[0] == []


def test_mark_applies_to_connected_camera(server):
    with server.connect_camera("yard") as camera:
        messages = make_messages(make_frames(RUN_POSES), flush=True)
        set_verdict(server, get_incident_changes(camera.request_replies(messages))[0], "normal")
        wait_until(
            lambda: not get_incident_changes(camera.request_replies(messages)), timeout_seconds=10
        )


def test_escalation_to_fall_clears_verdict_and_acknowledgement(server):
    server.http.patch("/cameras/ward/settings", json={"pinned_threshold": 1e-6})
    messages = make_messages(make_frames(simulate_poses(5, "falls", 3)))
    with server.connect_camera("ward") as camera:
        [started] = get_incident_changes(camera.request_replies(messages[:60]))
        path = f"/incidents/{started['id']}"
        server.http.patch(path, json={"verdict": "abnormal", "acknowledged": True})
        camera.request_replies(messages[60:])
    updated = server.http.get(path, params={"replay": False}).json()
    assert (started["kind"], updated["kind"]) == ("unusual", "fall")
    assert (updated["verdict"], updated["acknowledged_at"], updated["replay"]) == (None, None, [])


def test_filters_and_unreviewed_count_follow_verdicts(tmp_path):
    def list_incident_ids(**query):
        ids, path = [], server.http.build_request("GET", "/incidents", params=query).url
        while path:
            reply = server.http.get(path)
            ids += [incident["id"] for incident in reply.json()]
            path = "next" in reply.links and f"/incidents{reply.links['next']['url']}"
        return ids

    with run_server(tmp_path, MOCODAD_INCIDENTS_PER_CAMERA="4") as server:
        for _ in range(5):
            stream_tracks(server, "a", RUN_POSES)
        [fall], _ = stream_tracks(server, "b", simulate_poses(5, "falls"))
        before, run_ids = (
            server.http.get("/incidents/overview").json(),
            list_incident_ids(camera="a"),
        )
        assert (before["unreviewed"], before["cameras"], len(run_ids)) == (5, ["a", "b"], 4)

        for incident_id in run_ids[1:]:
            set_verdict(server, {"id": incident_id}, "abnormal")
        after = server.http.get("/incidents/overview").json()
        assert (after["unreviewed"], after["revision"] > before["revision"]) == (2, True)
        assert {*list_incident_ids(verdict="unreviewed", limit=1)} == {run_ids[0], fall["id"]}
        assert list_incident_ids(verdict="unreviewed", camera="a") == run_ids[:1]
        assert list_incident_ids(verdict="abnormal", limit=2) == run_ids[1:]
        assert list_incident_ids(kind=["fall", "fight"], limit=1) == [fall["id"]]
