import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from mocodad_service.protocol.limits import MAX_BODY_BYTES
from mocodad_service.protocol.messages import ScoreResponse
from tests.datasets import assert_same_scores, make_pose
from tests.service.harness import run_server, wait_until

POSES = [make_pose(index / 25).tolist() for index in range(8)]


def make_entry(**overrides):
    return {"track_id": 7, "start_frame": 120, "keypoints": POSES[:6], **overrides}


def post_score(server, *entries, **fields):
    return server.http.post("/score", content=json.dumps({"windows": entries, **fields}))


def test_all_windows_of_entry_are_scored(server):
    reply = ScoreResponse.model_validate(post_score(server, make_entry(keypoints=POSES)).json())
    assert reply.model == server.http.get("/model").json()["id"]
    assert [(window.track_id, window.start_frame) for window in reply.windows] == [
        ("7", index) for index in (120, 121, 122)
    ]
    assert [frame.frame for frame in reply.frames] == list(range(120, 128))
    assert reply.frames[3].actors == {"7": max(window.score for window in reply.windows)}


def test_overlapping_entries_merge_into_one_track(server):
    sliding_entries = [
        make_entry(track_id=name, start_frame=120 + index, keypoints=POSES[index : index + 6])
        for index, name in enumerate((7, 7.0, "7"))
    ]
    expected_frames = post_score(server, make_entry(keypoints=POSES)).json()["frames"]
    assert_same_scores(post_score(server, *sliding_entries).json()["frames"], expected_frames)


def test_gap_between_distant_entries_has_no_frames(server):
    assert (
        len(post_score(server, make_entry(), make_entry(start_frame=10**12)).json()["frames"]) == 12
    )


def test_empty_request_returns_no_frames(server):
    assert post_score(server).json()["frames"] == []


def test_missing_joint_encodings_score_equally(server):
    missing_joints = [None, [0, 0], [0, 0, 0.45], [None, None], [float("nan"), 3, 1], [9, 9, 0]]
    entries = [
        make_entry(keypoints=[*POSES[:5], [joint, *POSES[5][1:]]]) for joint in missing_joints
    ]
    scores = [window["score"] for window in post_score(server, *entries).json()["windows"]]
    assert scores == pytest.approx([scores[0]] * 6, abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "field", "expected"),
    [
        ({"keypoints": POSES[:5]}, "keypoints", "at least 6"),
        ({"keypoints": [POSES[0][:16]] * 6}, "keypoints[0]", "at least 17"),
        ({"keypoints": [[[1, 2, 3, 4]] * 17] * 6}, "keypoints[0][0]", "at most 3"),
        ({"keypoints": [[["1", 2]] * 17] * 6}, "keypoints[0][0][0]", "valid number"),
        ({"keypoints": [[[1e300, 2]] * 17] * 6}, "keypoints", "within"),
        ({"track_id": True}, "track_id", "a string or an integer"),
        ({"track_id": "x" * 129}, "track_id", "1 to 128"),
        ({"start_frame": -1}, "start_frame", "greater than or equal to 0"),
    ],
)
def test_malformed_entry_gets_422_with_field_path(server, overrides, field, expected):
    response = post_score(server, make_entry(), make_entry(**overrides))
    message = response.json()["error"]["message"]
    assert response.status_code == 422
    assert message.startswith(f"windows[1].{field}: ")
    assert expected in message
    assert response.json()["detail"][0]["loc"][:3] == ["body", "windows", 1]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"fps": 0}, "fps"),
        ({"fps": float("nan")}, "fps"),
        ({"fps": 50}, "at least 11 poses"),
        ({"FPS": 15}, "FPS"),
        ({"width": 640}, "both width and height"),
    ],
)
def test_invalid_camera_declaration_gets_422(server, fields, expected):
    response = post_score(server, make_entry(), **fields)
    assert response.status_code == 422
    assert expected in response.json()["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 10_000])
def test_non_object_body_gets_422(server, body):
    assert server.http.post("/score", content=body).status_code == 422


def test_query_string_gets_422(server):
    assert server.http.post("/score?fps=15", json={"windows": [make_entry()]}).status_code == 422


def test_oversized_body_gets_413(server):
    chunks = (b" " * 2**20 for _ in range(MAX_BODY_BYTES // 2**20 + 1))
    assert server.http.post("/score", content=chunks).status_code == 413


def test_model_route_reports_distilled_sampler_fidelity(tmp_path, starter):
    with run_server(tmp_path) as server:
        model = server.http.get("/model").json()
        assert post_score(server, make_entry()).json()["windows"][0]["score"] > 0
    assert (model["sampler"], model["fidelity"]) == ("distilled", starter.fidelity.model_dump())


@pytest.mark.slow
def test_request_exceeding_shutdown_timeout_gets_503(tmp_path):
    with run_server(tmp_path, "--sampler", "diffusion") as server, ThreadPoolExecutor() as executor:
        response = executor.submit(post_score, server, make_entry(keypoints=POSES * 2000))
        wait_until(lambda: server.get_metric("mocodad_queue_depth_windows"))
        server.process.terminate()
        assert response.result().status_code == 503
        assert server.process.wait() == 0


def test_openapi_examples_are_scored(server):
    assert server.http.get("/docs").status_code == 200
    operation = server.http.get("/openapi.json").json()["paths"]["/score"]["post"]
    examples = operation["requestBody"]["content"]["application/json"]["examples"]
    scores = {
        name: server.http.post("/score", json=example["value"]).json()["windows"][0]["score"]
        for name, example in examples.items()
    }
    assert scores["running"] > scores["walking"] > 0
