import asyncio
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import numpy as np
import pytest
import redis
from websockets import InvalidStatus

from mocodad.incidents.incident import KINDS
from mocodad.poses.readers import read_clips
from mocodad.poses.simulator import simulate
from mocodad_service import demo
from mocodad_service.cameras.administration import update_settings
from mocodad_service.metrics import Metrics
from mocodad_service.protocol.cameras import CameraSettings
from mocodad_service.protocol.incidents import IncidentFilter, to_utc
from mocodad_service.settings import Settings
from mocodad_service.store.incidents import create_incident_id
from mocodad_service.store.repositories import open_store
from mocodad_service.streaming.clock import CameraClock
from tests.datasets import run_cli
from tests.scenes import make_frames, simulate_fall_and_recovery
from tests.service.harness import (
    SHORT_TIMEOUT,
    get_incident_changes,
    make_messages,
    read_stored_events,
    run_server,
    wait_until,
)
from tests.service.incidents.test_transitions import make_observation


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    variables = {"MOCODAD_OFFLINE_AFTER": "2", "MOCODAD_INCIDENTS_PER_CAMERA": "5"}
    with run_server(tmp_path_factory.mktemp("incidents"), **variables) as server:
        yield server


def stream_clip(server, name, clip, flush=True, **query):
    """Send `clip` as camera `name`, and return the incident changes in the replies."""
    messages = make_messages(clip, seq="session" in query, flush=flush)
    with server.connect_camera(name, **query) as camera:
        return get_incident_changes(camera.request_replies(messages))


def list_incidents(server, camera, **query):
    return server.http.get("/incidents", params={"camera": camera, **query}).json()


def get_camera_info(server, name):
    return next(info for info in server.http.get("/cameras").json() if info["camera"] == name)


def make_timed_messages(clip, start_time):
    """Return the messages of a 25 fps `clip` whose frame 0 has the Unix time `start_time`."""
    return [
        message | {"time": start_time + message["frame"] / 25} for message in make_messages(clip)
    ]


def test_incident_appears_in_replies_list_and_detail(server, runner_clip):
    name = "a/b {c}:é?"
    started, ended = stream_clip(server, name, runner_clip)
    assert (started["id"], started["end_frame"], started["state"]) == (ended["id"], None, "open")
    assert 50 <= ended["start_frame"] <= ended["peak_frame"] <= ended["end_frame"] == 99
    start_time, end_time = (
        datetime.fromisoformat(ended[key]) for key in ("start_time", "end_time")
    )
    assert abs(start_time - datetime.now(UTC)) < timedelta(seconds=30)
    expected_seconds = (99 - ended["start_frame"]) / 25
    assert (end_time - start_time).total_seconds() == pytest.approx(expected_seconds, abs=0.002)
    assert list_incidents(server, name) == [ended]

    detail = server.http.get(f"/incidents/{ended['id']}").json()
    frame_numbers = [frame["frame"] for frame in detail["replay"]]
    assert frame_numbers == list(range(frame_numbers[0], 100))
    assert ended["start_frame"] - frame_numbers[0] >= 49
    actual, expected = (np.array(detail["replay"][20][key]) for key in ("keypoints", "expected"))
    np.testing.assert_allclose(actual, runner_clip.keypoints[frame_numbers[20]], atol=0.01)
    assert np.abs(actual[:, :2] - expected).mean() < 5
    assert detail["joints"][0]["joint"].endswith(("wrist", "ankle"))
    assert sum(joint["share"] for joint in detail["joints"]) == pytest.approx(1, abs=0.01)


def test_fall_updates_open_incident_kind_and_ends_with_reason(tmp_path, webhook_receiver):
    frames = make_frames(simulate_fall_and_recovery(3, onset=18))
    with run_server(tmp_path, **webhook_receiver.variables) as server:
        server.http.patch("/cameras/ward/settings", json={"pinned_threshold": 0.001})
        started, updated, ended, *_ = stream_clip(server, "ward", frames)
        wait_until(lambda: len(webhook_receiver.get_accepted_events()) >= 4)
        events = webhook_receiver.get_accepted_events()[1:4]
        detail = server.http.get(f"/incidents/{started['id']}").json()
        assert get_camera_info(server, "ward")["threshold"] == 0.001
    expected = [("unusual", None), ("fall", None), ("fall", "recovered")]
    for incidents in ([started, updated, ended], [event["incident"] for event in events]):
        assert [(incident["kind"], incident["end_reason"]) for incident in incidents] == expected
    event_types = [event["type"] for event in events]
    assert event_types == ["incident.started", "incident.updated", "incident.ended"]
    replay_frame_numbers = {frame["frame"] for frame in detail["replay"]}
    assert {detail["start_frame"], detail["peak_frame"], *range(440, 475)} <= replay_frame_numbers


def test_260_simultaneous_runners_give_260_incidents(tmp_path, runner_clip):
    offsets = np.float32([(1500 * (n % 20), 1000 * (n // 20), 0) for n in range(260)])[:, None]
    frames = [
        replace(frame, track_ids=tuple(map(str, range(260))), keypoints=frame.keypoints + offsets)
        for frame in list(runner_clip)[30::2]
    ]
    with run_server(tmp_path) as server:
        server.http.patch("/cameras/square/settings", json={"kinds": ["running"]})
        incident_ids = {incident["id"] for incident in stream_clip(server, "square", frames)}
        assert {
            incident["id"] for incident in list_incidents(server, "square", limit=1000)
        } == incident_ids
        assert (len(incident_ids), server.get_metric("mocodad_incidents_lost_total")) == (260, 0)


def test_connected_camera_exports_threshold_metric(server, runner_clip):
    with server.connect_camera("gauged") as camera:
        camera.request_replies(make_messages(runner_clip)[:9])
        threshold = server.get_metric("mocodad_camera_threshold", camera="gauged")
    assert threshold == server.http.get("/model").json()["threshold"] > 0


@pytest.mark.parametrize("name", demo.CAMERA_NAMES)
def test_demo_recordings_raise_each_kind(server, name):
    [clip] = read_clips(demo.RECORDINGS_DIRECTORY / f"{name}.jsonl.gz")
    changes = stream_clip(server, name, clip)
    kinds = [change["kind"] for change in changes if change["state"] == "ended"]
    expected_kinds = ["fall"], ["fight"], ["running", "unusual"]
    assert kinds == dict(zip(demo.CAMERA_NAMES, expected_kinds, strict=True))[name]


def test_single_outlier_pose_raises_no_incident(server):
    clip = simulate(seed=1, seconds=4, people=1).clip
    keypoints = clip.keypoints.copy()
    keypoints[50, :, :2] += np.random.default_rng(0).normal(0, 40, (17, 2))
    assert stream_clip(server, "glitch", replace(clip, keypoints=keypoints)) == []


def test_resumed_or_replayed_session_gives_same_incident(server, runner_clip):
    expected = stream_clip(server, "steady", runner_clip, session="s")
    messages, replies = make_messages(runner_clip, seq=True, flush=True), []
    for batch in (messages[:60], messages[55:85], messages[80:]):
        with server.connect_camera("resumed", session="s") as camera:
            replies = replies[: batch[0]["seq"]] + camera.request_replies(batch)
    keys = ("state", "start_frame", "peak_frame", "end_frame", "peak_score")
    for change, expected_change in zip(get_incident_changes(replies), expected, strict=True):
        expected_values = [expected_change[key] for key in keys]
        assert [change[key] for key in keys] == pytest.approx(expected_values, abs=1e-4)
    assert len(list_incidents(server, "resumed")) == 1

    stream_clip(server, "steady", [], session="other")
    assert stream_clip(server, "steady", runner_clip, session="s")[0]["id"] == expected[0]["id"]
    assert len(list_incidents(server, "steady")) == 1


def test_incidents_are_filtered_paged_and_capped(server, runner_clip):
    with server.connect_camera("busy") as camera:
        camera.request_replies(
            make_messages(simulate(seed=2, seconds=8, people=10).clip, flush=True)
        )
        for minute in range(7):
            messages = make_timed_messages(runner_clip, 1.7e9 + 60 * minute)
            camera.request_replies([*messages, {"flush": True}])
    minutes, page_query = [], "?camera=busy&limit=2"
    while page_query:
        reply = server.http.get(f"/incidents{page_query}")
        minutes += [int(incident["start_time"][14:16]) - 13 for incident in reply.json()]
        page_query = reply.links.get("next", {}).get("url")
    assert minutes == [6, 5, 4, 3, 2]
    time_range = {"since": "2023-11-14T22:16:00Z", "until": "2023-11-14T23:18:00+01:00"}
    assert len(server.http.get("/incidents", params=time_range).json()) == 2
    for extreme_time, counts in (("2500-01-01T00:00Z", [0, 5]), ("0001-01-01T00:00Z", [5, 0])):
        assert [
            len(list_incidents(server, "busy", **{parameter: extreme_time}))
            for parameter in ("since", "until")
        ] == counts


def test_cap_evicts_unacknowledged_falls_and_marks_last(server, runner_clip):
    fall_clip = make_frames(simulate_fall_and_recovery(1))
    first_fall, acknowledged, marked = (stream_clip(server, "full", fall_clip)[-1] for _ in "abc")
    server.http.patch(f"/incidents/{acknowledged['id']}", json={"acknowledged": True})
    server.http.patch(f"/incidents/{marked['id']}", json={"verdict": "abnormal"})
    for _ in range(6):
        stream_clip(server, "full", runner_clip)
    incidents = list_incidents(server, "full")
    falls = {incident["id"] for incident in incidents if incident["kind"] == "fall"}
    assert (len(incidents), falls) == (5, {first_fall["id"], marked["id"]})
    for _ in range(6):
        stream_clip(server, "full", fall_clip)
    assert [incident["kind"] for incident in list_incidents(server, "full")] == ["fall"] * 5


def test_filtered_page_is_full_while_matches_exist(redis_url, monkeypatch):
    monkeypatch.setattr("mocodad_service.store.incidents._FILTER_SCAN_COUNT", 4)

    def add_incidents(camera):
        for index in range(30):
            incident = make_observation("fall" if index in (0, 1, 9) else "unusual").incident
            fields = {
                "id": create_incident_id("lobby", f"{index:018}"),
                "start_time": to_utc(index),
            }
            camera.put_incident(incident.model_copy(update=fields))

    async def list_pages():
        async with open_store(redis_url, 60, Settings().retention, Metrics()) as store:
            await store.cameras.modify_camera("lobby", add_incidents)
            query = IncidentFilter(kind=["fall"], limit=2)
            first, cursor = await store.incidents.list_page(query)
            second, end = await store.incidents.list_page(
                query.model_copy(update={"cursor": cursor})
            )
            return [[int(incident.id[2:]) for incident in page] for page in (first, second)], end

    assert asyncio.run(list_pages()) == ([[9, 1], [0]], None)


@pytest.mark.parametrize(("hour", "expected_count"), [(3, 2), (12, 0)])
def test_schedule_goes_by_capture_time(server, runner_clip, hour, expected_count):
    name, period = f"scheduled-{hour}", {"kinds": list(KINDS), "start": "02:00", "end": "04:00"}
    server.http.patch(f"/cameras/{name}/settings", json={"schedule": [period]}).raise_for_status()
    messages = make_timed_messages(runner_clip, datetime(2026, 5, 1, hour).timestamp())
    with server.connect_camera(name) as camera:
        replies = camera.request_replies([*messages, {"flush": True}])
    assert len(get_incident_changes(replies)) == expected_count


@pytest.mark.slow
def test_backdated_incident_at_cap_is_stored_and_published_once(tmp_path, redis_url, runner_clip):
    with (
        run_server(tmp_path, "--redis-url", redis_url, MOCODAD_INCIDENTS_PER_CAMERA="1") as server,
        server.connect_camera("late") as camera,
    ):
        camera.request_replies(make_messages(runner_clip, flush=True))
        old_messages = make_timed_messages(runner_clip, 1.7e9)
        messages = [*old_messages, {"flush": True}, old_messages[0]]
        _, ended = get_incident_changes([camera.request_reply(message) for message in messages])
        assert list_incidents(server, "late") == [ended]
    assert len(read_stored_events(redis_url, "late", "incident")) == 4


@pytest.mark.parametrize("name", ["一階\u3000廊下", "راه\u200cرو", "hall\u00a01", "a/../b", "..."])
def test_camera_with_valid_name_is_configured_and_deleted(server, name):
    path = f"/cameras/{quote(name, safe='')}"
    assert server.http.patch(f"{path}/settings", json={}).status_code == 200
    assert get_camera_info(server, name)["state"] == "offline"
    assert server.http.delete(path).status_code == 204


@pytest.mark.parametrize("name", [".", "..", "a\tb", "a\u202eb"])
def test_invalid_camera_name_is_rejected(server, name):
    with pytest.raises(InvalidStatus, match="422"), server.connect_camera(name):
        pass


def test_silent_camera_goes_offline_and_incident_ends(server, runner_clip):
    with server.connect_camera("quiet", fps=25, width=1280, height=720) as camera:
        last_reply = camera.request_replies(make_messages(runner_clip))[-1]
        info = get_camera_info(server, "quiet")
        assert (info["state"], info["fps"]) == ("online", 25)
        assert (info["tracks"], info["open_incidents"]) == (1, 1)
        live = server.http.get("/live", params={"camera": "quiet"}).json()["quiet"]
        assert live["frame"] == 99
        assert live["poses"][0]["score"] == pytest.approx(last_reply["score"], abs=1e-3)
        assert server.http.delete("/cameras/quiet").status_code == 409

        wait_until(lambda: server.get_metric("mocodad_camera_offline", camera="quiet") == 1)
        assert get_camera_info(server, "quiet")["state"] == "offline"
        assert list_incidents(server, "quiet")[0]["end_frame"] >= 99 - 25

        # The camera resumes while the track is still running, which reopens the incident.
        camera.request_reply({"frame": 100, "poses": make_messages(runner_clip)[-1]["poses"]})
        assert [incident["state"] for incident in list_incidents(server, "quiet")] == ["open"]
    wait_until(lambda: get_camera_info(server, "quiet")["state"] == "offline")
    assert server.http.delete("/cameras/quiet").status_code == 204
    assert server.http.delete("/cameras/quiet").status_code == 404


@pytest.mark.parametrize("change", [{"oops": 1}, {}], ids=["malformed", "repeated-frame"])
def test_camera_with_only_rejected_messages_goes_offline(server, runner_clip, change):
    name = f"broken-{len(change)}"
    first_message = make_messages(runner_clip)[0]
    with server.connect_camera(name) as camera:
        camera.request_reply(first_message)
        wait_until(
            lambda: (
                camera.request_reply(first_message | change)
                and get_camera_info(server, name)["state"] == "offline"
            )
        )
        camera.request_reply(first_message | change)
        info = get_camera_info(server, name)
        assert (info["state"], info["fps"]) == ("offline", None)


def test_new_session_ends_previous_incidents(server, runner_clip):
    stream_clip(server, "restarted", runner_clip, flush=False)
    stream_clip(server, "restarted", list(runner_clip)[:1], flush=False)
    assert [incident["state"] for incident in list_incidents(server, "restarted")] == ["ended"]


ALL_COVERING_ZONE = [[-1e4, -1e4], [1e4, -1e4], [1e4, 1e4], [-1e4, 1e4]]


@pytest.mark.parametrize(
    ("settings", "muted"),
    [
        ({"sensitivity": 0.1}, [False]),
        ({"kinds": ["fall", "unusual"]}, []),
        ({"ignored_zones": [ALL_COVERING_ZONE]}, []),
        ({"ignored_zones": [[[0, 0], [1280, 0], [0, 200]]]}, [False]),
        ({"muted_until": "2999-01-01T00:00:00Z"}, [True]),
        ({"muted_until": "2001-01-01T00:00:00Z"}, [False]),
    ],
)
def test_settings_control_raised_incidents(server, runner_clip, settings, muted):
    name = f"set-{abs(hash(str(settings)))}"
    assert server.http.patch(f"/cameras/{name}/settings", json=settings).status_code == 200
    stream_clip(server, name, runner_clip)
    assert [incident["muted"] for incident in list_incidents(server, name)] == muted


def test_settings_apply_to_connected_camera(server, runner_clip):
    with server.connect_camera("tuned") as camera:
        camera.request_replies(make_messages(runner_clip)[:5])
        server.http.patch("/cameras/tuned/settings", json={"ignored_zones": [ALL_COVERING_ZONE]})
        server.http.patch("/cameras/tuned/settings", json={"sensitivity": 2})
        replies = [camera.request_reply(message) for message in make_messages(runner_clip)[5:]]
        assert get_incident_changes(replies) == []
    assert get_camera_info(server, "tuned")["settings"]["ignored_zones"] == [ALL_COVERING_ZONE]


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("GET", "/incidents/nothing", None, 404, "no such incident"),
        ("PATCH", f"/incidents/{'f' * 20}", {"verdict": "normal"}, 404, "no such incident"),
        ("GET", "/incidents?since=yesterday", None, 422, "since"),
        ("GET", "/incidents?state=open", None, 422, "state"),
        ("GET", "/incidents?limit=0", None, 422, "limit"),
        ("PATCH", "/cameras/a/settings", {"sensitivity": 0}, 422, "sensitivity"),
        ("PATCH", "/cameras/a/settings", {"ignored_zones": [[[1, 2]]]}, 422, "ignored_zones[0]"),
        ("PATCH", "/cameras/a/settings", {"note": "x" * 70_000}, 413, "at most"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_request_error_names_cause(server, method, path, body, status, cause):
    reply = server.http.request(method, path, json=body)
    assert reply.status_code == status
    assert cause in reply.json()["error"]["message"]


def test_incident_marked_normal_is_exported_for_training(server, runner_clip, tmp_path):
    stream_clip(server, "unmarked", runner_clip)
    incident_id = stream_clip(server, "marked", runner_clip)[0]["id"]
    reply = server.http.patch(f"/incidents/{incident_id}", json={"verdict": "normal"})
    assert reply.json()["verdict"] == "normal"
    assert run_cli("export", "-o", tmp_path, "--url", server.url).exit_code == 0
    [clip] = read_clips(tmp_path)
    assert (clip.camera, clip.fps) == ("marked", 25)
    np.testing.assert_allclose(clip.keypoints[-40:], runner_clip.keypoints[-40:], atol=0.01)
    server.http.patch(f"/incidents/{incident_id}", json={"verdict": "abnormal"})
    assert "Removed 1" in run_cli("export", "-o", tmp_path, "--url", server.url).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_adapted_threshold_survives_restart_but_not_model_change(
    tmp_path, runner_clip, small_checkpoint_path
):
    clip = simulate(seed=2, seconds=2300, people=1, fps=2).clip
    clip.keypoints[:, 7:11, 1] -= 150  # Raise the elbows and wrists, so that every score is high.

    def send_frame_and_get_threshold(server, name):
        stream_clip(server, name, list(runner_clip)[:1])
        return get_camera_info(server, name)["threshold"]

    with run_server(tmp_path) as server:
        server.http.patch("/cameras/noisy/settings", json={"sensitivity": 0.5, "kinds": []})
        initial_threshold = send_frame_and_get_threshold(server, "noisy")
        stream_clip(server, "noisy", clip, fps=2)
        stream_clip(server, "gate", runner_clip)
        adapted_threshold, incidents = (
            get_camera_info(server, "noisy")["threshold"],
            list_incidents(server, "gate"),
        )
        assert adapted_threshold == pytest.approx(1.05 * initial_threshold)
        assert "the threshold has changed" in server.log.read_text()
    with run_server(tmp_path) as server:
        assert send_frame_and_get_threshold(server, "noisy") == adapted_threshold
        assert list_incidents(server, "gate") == incidents
    with run_server(tmp_path, "--checkpoint", small_checkpoint_path) as server:
        assert send_frame_and_get_threshold(server, "noisy") == initial_threshold


def test_incident_raised_during_store_pause_is_written_once(tmp_path, redis_url, runner_clip):
    with (
        run_server(tmp_path, "--redis-url", redis_url, **SHORT_TIMEOUT) as server,
        redis.Redis.from_url(redis_url) as store,
        server.connect_camera("gate") as camera,
    ):
        camera.request_reply(make_messages(runner_clip)[0])
        store.client_pause(60_000, all=False)
        replies = camera.request_replies(make_messages(runner_clip, flush=True)[1:])
        assert "store_unavailable" in replies[-1]["warnings"]
        store.client_unpause()
        wait_until(lambda: "warnings" not in camera.request_reply({"flush": True}))
        assert list_incidents(server, "gate") == get_incident_changes(replies)[1:]
        [events_key] = store.keys("*:events")
        event_types = [fields[b"type"] for _, fields in store.xrange(events_key)]
        assert event_types == [b"camera.online", b"incident.started", b"incident.ended"]


def test_concurrent_settings_updates_are_all_applied(redis_url):
    expected = {"sensitivity": 2, "ignored_zones": [[[0, 0], [9, 0], [9, 9]]]}

    async def update_concurrently():
        async with open_store(redis_url, 60, Settings().retention, Metrics()) as store:
            updates = (CameraSettings(**{name: value}) for name, value in expected.items())
            await asyncio.gather(*(update_settings(store, "gate", update) for update in updates))
            return await store.cameras.list_cameras()

    assert [camera.settings for camera in asyncio.run(update_concurrently())] == [
        CameraSettings(**expected)
    ]


def test_clock_keeps_backlog_times_and_follows_slow_camera():
    clock = CameraClock()
    arrival_times = [
        1000 + (n / 25 if n < 50 or n > 1550 else 62 + n / 10_000) for n in range(1550)
    ]
    assert max(clock.update_origin(n / 25, now) for n, now in enumerate(arrival_times)) < 1001
    clock = CameraClock()
    times = [clock.update_origin(n / 25, 1000 + n / 10) + n / 25 for n in range(1001)]
    assert times[-1] == pytest.approx(1100)


def test_clock_follows_step_of_server_clock():
    clock = CameraClock()
    clock.update_origin(0, 1000)
    assert clock.update_origin(0.04, 8200.04, clock_step=7200) == pytest.approx(8200)
