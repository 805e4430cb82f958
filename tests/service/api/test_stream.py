import json

import pytest
from websockets import ConnectionClosed, InvalidStatus

from tests.datasets import assert_same_scores, make_frame, make_pose
from tests.service.harness import get_final_scores, make_messages, wait_until

WALKING_FRAMES = [make_frame(index) for index in range(12)]
POSE = {"track_id": "a", "keypoints": make_pose().tolist()}


def test_live_scores_are_immediate_and_final_scores_lag_five_frames(server):
    with server.connect_camera("lobby") as camera:
        replies = [
            camera.request_reply(message)
            for message in make_messages(WALKING_FRAMES[:6], flush=True)
        ]
    assert replies[4] == {
        "frame": 4,
        "score": None,
        "actors": {},
        "final": [],
        "incidents": [],
        "warnings": [],
    }
    score = replies[5]["score"]
    assert replies[5]["actors"] == {"a": score}
    assert replies[5]["final"] == [{"frame": 0, "score": score, "actors": {"a": score}}]
    assert [final_score["frame"] for final_score in replies[6]["final"]] == [1, 2, 3, 4, 5]


def test_message_time_is_equivalent_to_declared_fps(server):
    timed_messages = [
        message | {"time": 1.8e9 + message["frame"] / 10}
        for message in make_messages(WALKING_FRAMES)
    ]
    with (
        server.connect_camera("timed") as first_camera,
        server.connect_camera("declared", fps=10) as second_camera,
    ):
        assert_same_scores(
            get_final_scores(first_camera.request_replies(timed_messages)),
            get_final_scores(second_camera.request_replies(make_messages(WALKING_FRAMES))),
        )


INVALID_MESSAGES = [
    ("{", "Invalid JSON"),
    ("", "Invalid JSON"),
    (b"\xff\x00", "Invalid JSON"),
    ("[1]", "object"),
    ({"poses": []}, "frame: required"),
    ({"frame": 3}, "poses: required"),
    ({"frame": "3", "poses": []}, "frame: "),
    ({"frame": 3, "poses": [], "flush": True}, "not allowed with flush=true"),
    ({"frame": 3, "poses": [], "seq": 0}, "seq: "),
    ({"frame": 3, "poses": [], "time": float("nan")}, "time: "),
    ({"frame": 3, "poses": [POSE | {"keypoints": [[1, 2]]}]}, "poses[0].keypoints: "),
    ({"frame": 3, "poses": [POSE] * 501}, "at most 500"),
]


def test_invalid_messages_get_errors_without_interrupting_stream(server):
    valid_messages = make_messages(WALKING_FRAMES, flush=True)
    with server.connect_camera("clean") as camera:
        expected = get_final_scores(camera.request_replies(valid_messages))
    with server.connect_camera("messy") as camera:
        replies = camera.request_replies(
            [
                *valid_messages[:3],
                valid_messages[2],
                *(message for message, _ in INVALID_MESSAGES),
                *valid_messages[3:],
            ]
        )
    assert replies[3]["error"]["code"] == "duplicate_frame"
    for reply, (_, expected_error) in zip(replies[4:], INVALID_MESSAGES, strict=False):
        assert reply["error"]["code"] == "invalid_message"
        assert expected_error in reply["error"]["message"]
    assert_same_scores(
        get_final_scores(reply for reply in replies if "error" not in reply), expected
    )


def test_binary_json_message_is_accepted(server):
    with server.connect_camera("binary") as camera:
        assert camera.request_reply(json.dumps({"frame": 9, "poses": []}).encode())["frame"] == 9


@pytest.mark.parametrize("query", [{"fps": "fast"}, {"fps": 0}, {"height": 9}, {"token": "x"}])
def test_invalid_query_gets_422(server, query):
    with pytest.raises(InvalidStatus) as error, server.connect_camera("lobby", **query):
        pass
    assert error.value.response.status_code == 422
    assert next(iter(query)).encode() in error.value.response.body


def test_tracks_are_isolated_between_cameras_and_sessionless_connections(server):
    with (
        server.connect_camera("one") as first_camera,
        server.connect_camera("two") as second_camera,
    ):
        first_camera.request_replies(make_messages(WALKING_FRAMES[:5]))
        assert second_camera.request_reply(make_messages(WALKING_FRAMES)[5])["score"] is None
    with server.connect_camera("one") as reconnected_camera:
        assert reconnected_camera.request_reply(make_messages(WALKING_FRAMES)[5])["score"] is None


def test_repeated_seq_returns_cached_reply(server):
    messages = make_messages([make_frame(index) for index in range(70)], seq=True)
    with server.connect_camera("repeats", session="s") as camera:
        replies = camera.request_replies(messages[:69])
    with server.connect_camera("repeats", session="s") as camera:
        assert camera.request_replies(messages[5:69]) == replies[5:]
        assert camera.request_reply(messages[4])["error"]["code"] == "stale_seq"
        assert camera.request_reply(messages[69])["score"] is not None


def test_session_resumes_only_without_seq_gap(server):
    messages = make_messages(WALKING_FRAMES, seq=True)
    with server.connect_camera("holes", session="s") as camera:
        camera.request_replies([*messages[:6], messages[6] | {"poses": "malformed"}])
    with server.connect_camera("holes", session="s") as camera:
        assert camera.request_reply(messages[7])["score"] is not None
    with server.connect_camera("holes", session="s") as camera:
        reply = camera.request_reply(messages[10])
    assert (reply["score"], reply["warnings"]) == (None, ["session_lost"])


def test_new_session_tolerates_malformed_first_message(server):
    messages = make_messages(WALKING_FRAMES, seq=True)
    for session in ("first", "second"):
        with server.connect_camera("stumbles", session=session) as camera:
            assert camera.request_replies([{"seq": 0}, messages[1]])[1]["warnings"] == []


def receive_close_code(camera):
    with pytest.raises(ConnectionClosed) as error:
        camera.receive()
    return error.value.rcvd.code


def test_new_connection_takes_ownership_on_first_message(server):
    messages = make_messages(WALKING_FRAMES, seq=True)
    with (
        server.connect_camera("gate", session="old") as old_camera,
        server.connect_camera("gate", session="new") as new_camera,
    ):
        old_camera.request_replies(messages[:2])
        new_camera.request_reply(messages[0])
        assert receive_close_code(old_camera) == 4409
        with server.connect_camera("gate", session="old") as resumed_camera:
            resumed_camera.send(messages[2])
            assert receive_close_code(resumed_camera) == 4409
        assert new_camera.request_reply(messages[1])["frame"] == 1


def test_camera_metrics_are_updated_and_removed_on_disconnect(server):
    name = 'an "odd"/{name}'
    wait_until(lambda: server.get_metric("mocodad_connected_cameras") == 0)
    counter_names = ["windows_scored_total", "window_score_count", "frame_latency_seconds_count"]
    counts_before = [server.get_metric(f"mocodad_{counter_name}") for counter_name in counter_names]
    rejection_count = server.get_metric("mocodad_refusals_total", reason="invalid_message")
    with server.connect_camera(name) as camera:
        camera.request_replies(
            [*make_messages(make_frame(index, ("a", "b")) for index in range(7)), "?"]
        )
        assert server.get_metric("mocodad_connected_cameras") == 1
        assert server.get_metric("mocodad_active_tracks", camera=name) == 2
    wait_until(lambda: server.get_metric("mocodad_active_tracks", camera=name) is None)
    counts_after = [server.get_metric(f"mocodad_{counter_name}") for counter_name in counter_names]
    assert [end - start for end, start in zip(counts_after, counts_before, strict=True)] == [
        4,
        4,
        8,
    ]
    assert (
        server.get_metric("mocodad_refusals_total", reason="invalid_message") == rejection_count + 1
    )
    for timer_name in ("queue_wait", "model_duration", "store_latency"):
        assert server.get_metric(f"mocodad_{timer_name}_seconds_count") > 0


def test_fragmented_message_and_ping_are_handled(server):
    with server.connect_camera("fragments") as camera:
        camera.socket.send(['{"frame": 3,', "", ' "poses": []}'])
        assert camera.socket.ping().wait(60)
        assert camera.receive()["frame"] == 3
        assert camera.request_reply("")["error"]["code"] == "invalid_message"
        assert camera.request_reply({"frame": 4, "poses": []})["frame"] == 4
