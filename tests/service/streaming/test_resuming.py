"""A session that is resumed at any message gives the same results as an uninterrupted one."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import redis
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from mocodad.incidents.session import ModelSpec, SessionStep
from mocodad.poses.messages import to_message
from mocodad_service.metrics import Metrics
from mocodad_service.protocol.messages import StreamOptions
from mocodad_service.protocol.parsing import clean_messages, parse_message
from mocodad_service.settings import Retention
from mocodad_service.store.keys import get_camera_key
from mocodad_service.store.repositories import open_store
from mocodad_service.streaming.connection import Connection
from mocodad_service.streaming.manager import CameraManager
from mocodad_service.streaming.replies import add_message, build_reply
from tests.scenes import make_frames, simulate_fall_and_recovery, simulate_poses
from tests.service.harness import (
    get_incident_changes,
    make_messages,
    read_pose_buffer,
    read_stored_events,
    run_server,
)

MODEL_SPEC = ModelSpec("displacement", 25, 1.0)


def score_by_displacement(windows):
    """Return scores that exceed the threshold for a runner, and differ between windows."""
    displacements = np.abs(windows.keypoints[:, -1] - windows.keypoints[:, 0]).mean(axis=(1, 2))
    return (displacements.astype(float) / 8).round(6).tolist()


async def process_segments(store, segments, options):
    """Process each segment with a new `CameraManager`, in ticks of up to 16 messages."""
    replies = []
    for segment in segments:
        metrics = Metrics()
        cameras = CameraManager(store, metrics)
        connection = Connection(options, metrics, None)
        await cameras.claim_camera(connection, segment[0]["seq"], MODEL_SPEC)
        camera = cameras.states[options.camera]
        for start in range(0, len(segment), 16):
            step = SessionStep(cameras.table, MODEL_SPEC)
            texts = [json.dumps(message).encode() for message in segment[start : start + 16]]
            messages = clean_messages([parse_message(text, options, 25) for text in texts])
            pending = [add_message(camera.session, message, step) for message in messages]
            step.apply_scores(score_by_displacement(step.build_windows()))
            encoded = [
                build_reply(camera, reply, connection.warnings, metrics) for reply in pending
            ]
            await cameras.commit_cameras([camera])
            replies += map(json.loads, encoded)
    return replies


def run_session(redis_url, segments, **options):
    """Return the session's replies, its stored incidents with their replays, and its events."""
    stream_options = StreamOptions(camera="c", session="s", **options)

    async def main():
        async with open_store(redis_url, 60, Retention(3600, 500), Metrics()) as store:
            await store.connection.execute_pipeline([("FLUSHALL",)])
            replies = await process_segments(store, segments, stream_options)
            incident_ids = dict.fromkeys(change["id"] for change in get_incident_changes(replies))
            stored = [
                await store.incidents.get_with_replay(incident_id) for incident_id in incident_ids
            ]
            return replies, [(incident.model_dump(), replay) for incident, replay in stored]

    return *asyncio.run(main()), read_stored_events(redis_url, "c", "incident")


FAULTS = {
    "flush": lambda message, _: [message, {"flush": True}],
    "duplicate": lambda message, _: [message, message],
    "dropped": lambda message, _: [],
    "repeated time": lambda message, _: [message | {"time": message["time"] - 1 / 60}],
    "repeated ID": lambda message, _: [
        message | {"poses": message["poses"] + message["poses"][:1]}
    ],
    "repeated poses": lambda message, previous_frame: [
        message | {"poses": to_message(previous_frame)["poses"]}
    ],
}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=3)
@given(
    st.sampled_from([10, 15]),
    st.booleans(),
    st.dictionaries(st.integers(1, 40), st.sampled_from([*FAULTS]), min_size=3, max_size=8),
)
@example(60, True, {20: "repeated time", 21: "repeated poses"})
def test_resuming_at_every_message_matches_uninterrupted_session(redis_url, fps, associate, faults):
    runner_poses = simulate_poses(3.2, "runs", 1, fps, seed=2) + np.float32([0, 400, 0])
    frames = make_frames(simulate_poses(4.5, "falls", 2.5, fps), runner_poses, fps=fps)
    messages = []
    for index, frame in enumerate(frames):
        message = to_message(frame) | {"time": 1.8e9 + frame.time}
        messages += (
            FAULTS[faults[index]](message, frames[index - 1]) if index in faults else [message]
        )
    messages = [message | {"seq": seq} for seq, message in enumerate([*messages, {"flush": True}])]

    expected = run_session(redis_url, [messages], fps=fps, associate=associate)
    segments = [[message] for message in messages]
    assert run_session(redis_url, segments, fps=fps, associate=associate) == expected
    assert all(map(len, expected))


def get_replay_poses(incident):
    return [(frame["frame"], frame["keypoints"]) for frame in incident["replay"]]


def test_fall_replay_is_complete_across_replica_changes(tmp_path, redis_url):
    frames = [
        replace(frame, time=1.8e9 + frame.time)
        for frame in make_frames(simulate_fall_and_recovery(1))
    ]
    messages = [
        message | {"time": frame.time}
        for message, frame in zip(make_messages(frames, seq=True), frames, strict=True)
    ]
    with (
        run_server(tmp_path, "--redis-url", redis_url) as first_server,
        run_server(tmp_path, "--redis-url", redis_url) as second_server,
    ):
        incidents = []
        for name, segment_length in (("continuous", len(messages)), ("segmented", 17)):
            replies = []
            for segment_index, start in enumerate(range(0, len(messages), segment_length)):
                server = second_server if segment_index % 3 == 2 else first_server
                with server.connect_camera(name, session="s") as camera:
                    replies += camera.request_replies(messages[start : start + segment_length])
            started, ended = get_incident_changes(replies)
            incidents.append(first_server.http.get(f"/incidents/{started['id']}").json())
            assert (ended["kind"], ended["end_reason"]) == ("fall", "recovered")
    expected, actual = incidents
    assert get_replay_poses(actual) == get_replay_poses(expected)
    frame_numbers = [frame["frame"] for frame in expected["replay"]]
    assert frame_numbers == list(range(frame_numbers[0], frame_numbers[-1] + 1))
    assert actual["peak_score"] == pytest.approx(expected["peak_score"], abs=1e-4)


def test_pose_buffer_is_readable_by_track_with_bounded_size_and_ttl(tmp_path, redis_url):
    frames = make_frames(simulate_poses(8), simulate_poses(8, seed=1))
    with (
        run_server(tmp_path, "--redis-url", redis_url) as server,
        redis.from_url(redis_url) as store,
    ):
        with server.connect_camera("gate", session="s") as camera:
            camera.request_replies(make_messages(frames, seq=True))
        [key] = store.keys("*:session:gate")
        buffer = read_pose_buffer(store, "gate", "b")
        assert [pose["frame"] for pose in buffer][-126:] == list(range(74, 200))
        np.testing.assert_allclose(buffer[-1]["keypoints"], frames[-1].keypoints[1], atol=1e-3)
        assert store.hlen(key) < 6 * 25 + 2 + 64 + 10
        assert 0 < store.ttl(key) <= 300


def test_undecodable_stored_session_starts_new_session(redis_url):
    messages = make_messages(make_frames(simulate_poses(1)), seq=True)
    options = StreamOptions(camera="c", session="s")

    async def main():
        async with open_store(redis_url, 60, Retention(3600, 500), Metrics()) as store:
            await process_segments(store, [messages[:9]], options)
            await store.connection.execute_pipeline(
                [("HSET", get_camera_key("session", "c"), "snapshot", "unknown format")]
            )
            return await process_segments(store, [messages[9:]], options)

    replies = asyncio.run(main())
    assert replies[0]["warnings"] == ["session_lost"]
    assert replies[-1]["score"] > 0
