"""Fuzzed input must give a result or a specific error, never a 500, a hang or a traceback."""

import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mocodad.checkpoint.contents import Checkpoint
from mocodad.checkpoint.file import compute_checksum
from mocodad.errors import MocodadError
from mocodad.evaluation.intervals import LabelIntervals
from mocodad.poses.readers import read_clips
from mocodad.scoring.detector import Detector
from tests.datasets import make_pose
from tests.service.harness import run_server

SCALARS = st.one_of(
    st.sampled_from(
        [None, True, 0, -1, 7, 2**40, 2**64, 10**400, 1e308, 1e-320, "", "7", "\x00", "\ud800"]
    ),
    st.floats(),
    st.text(max_size=5),
)
JSON_VALUES = st.recursive(
    SCALARS,
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=2), children, max_size=2)
    ),
    max_leaves=5,
)
POSE = make_pose().tolist()
MESSAGE = {"frame": 3, "time": 0.12, "poses": [{"track_id": 1, "keypoints": POSE}] * 2}


@st.composite
def mutate_document(draw, document):
    """Return `document` with one value, at any depth, deleted or replaced by arbitrary JSON."""
    if not (document and isinstance(document, dict | list)) or draw(st.integers(0, 5)) == 0:
        return draw(JSON_VALUES)
    mutated = document.copy()
    key = draw(st.sampled_from(list(mutated) if isinstance(mutated, dict) else range(len(mutated))))
    if draw(st.integers(0, 7)) == 0:
        del mutated[key]
    else:
        mutated[key] = draw(mutate_document(mutated[key]))
    return mutated


@pytest.mark.slow
def test_api_conforms_to_openapi_schema(tmp_path):
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance,ignored_auth"
    with run_server(tmp_path, MOCODAD_TOKEN="sesame") as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        options = ["-H", "Authorization: Bearer sesame", "--checks", checks, "--max-examples", "25"]
        result = subprocess.run(
            [*command, *options, "--generation-deterministic", "--suppress-health-check=all"],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr


@pytest.mark.parametrize("associate", [False, True])
@pytest.mark.slow
def test_fuzzed_message_gets_one_reply(server, associate):
    with server.connect_camera(
        f"fuzzed-{associate}", associate=associate, width=640, height=360
    ) as camera:

        @settings(max_examples=250)
        @given(mutate_document(MESSAGE) | st.binary(max_size=20))
        def check_reply(message):
            preceding_messages = [
                MESSAGE | {"frame": n, "time": n / 25 - 0.4} for n in range(7, 13)
            ]
            if isinstance(message, dict) and message.get("frame") == 3:
                message = message | {"frame": 13}
            content = message if isinstance(message, bytes) else json.dumps(message)
            reply = camera.request_replies([{"flush": True}, *preceding_messages, content])[-1]
            assert "error" in reply or "model_failed" not in reply["warnings"]

        check_reply()


@pytest.mark.parametrize("text", ["[" * 100_000, '{"poses": ' * 20_000, "1" * 500_000], ids=len)
def test_deeply_nested_or_oversized_json_is_rejected(server, text):
    with server.connect_camera("deep") as camera:
        assert camera.request_reply(text)["error"]["code"] == "invalid_message"
    assert server.http.post("/score", content=text).status_code == 422
    headers = {"content-type": "application/json"}
    assert server.http.patch(
        "/cameras/a/settings", content=text[:60_000], headers=headers
    ).is_client_error


FLAT_POSE = make_pose().ravel().tolist()
DOCUMENTS = [
    [{"image_id": f"{n}.jpg", "idx": [0.0], "keypoints": FLAT_POSE} for n in range(3)],
    {"7": {"0": {"keypoints": FLAT_POSE}, "1": {"keypoints": FLAT_POSE}}},
    {"version": 1, "people": [{"person_id": [-1], "pose_keypoints_2d": FLAT_POSE + FLAT_POSE[:3]}]},
    {
        "meta_info": {"dataset_name": "coco"},
        "instance_info": [
            {"frame_id": 1, "instances": [{"keypoints": POSE, "keypoint_scores": [1] * 17}]}
        ],
    },
    [[{"box": {}, "track_id": 1, "keypoints": {"x": FLAT_POSE[::3], "y": FLAT_POSE[1::3]}}]],
    [{"frame": 0, "landmarks": [{"x": 0.1, "y": n / 33, "visibility": 1} for n in range(33)]}],
    [{"camera": "a", "fps": 25, "width": 9, "height": 9}, MESSAGE, {"flush": True}, MESSAGE],
]


@settings(max_examples=500)
@given(st.sampled_from(DOCUMENTS).flatmap(mutate_document), st.booleans())
@example([MESSAGE, {"frame": 1, "poses": [{}, [1e308]]}], True)
def test_mutated_pose_file_is_scored_or_rejected(tmp_path_factory, detector, document, as_lines):
    path = tmp_path_factory.getbasetemp() / "mutated.json"
    lines = document if as_lines and isinstance(document, list) else [document]
    path.write_text("\n".join(map(json.dumps, lines)))
    try:
        is_expected_outcome = all(
            len(detector.score_clip(clip)) for clip in read_clips(path, size=(640, 360))
        )
    except MocodadError as error:
        is_expected_outcome = "mutated.json" in str(error) or "sideways" in str(error)
    assert is_expected_outcome


@settings(max_examples=200)
@given(
    st.lists(
        st.lists(SCALARS.map(str) | st.sampled_from(["a", "1:05", "1e99", "1,5"]), max_size=4),
        max_size=3,
    )
)
def test_fuzzed_labels_are_parsed_or_rejected(tmp_path_factory, scene, rows):
    path = tmp_path_factory.getbasetemp() / "labels.csv"
    text = "\n".join(["clip,start,end", *(",".join(["scene-3", *row]) for row in rows)])
    path.write_text(text, errors="replace")
    try:
        is_expected_outcome = (
            len(LabelIntervals.from_file(path, ["scene-3"]).build_mask(scene.clip)) == 200
        )
    except MocodadError as error:
        is_expected_outcome = "labels.csv" in str(error)
    assert is_expected_outcome


@settings(max_examples=120)
@given(st.data())
@pytest.mark.slow
def test_mutated_checkpoint_with_valid_checksum_loads_or_is_rejected(
    tmp_path_factory, small_checkpoint_path, scene, data
):
    header, tensors = Checkpoint.load(small_checkpoint_path)._build_contents()
    if data.draw(st.booleans()):
        header = data.draw(mutate_document(header))
    else:
        name = data.draw(
            st.sampled_from([key for key in tensors if "network" not in key] + [min(tensors)])
        )
        mutations = [
            lambda tensor: tensor[:0],
            torch.flatten,
            lambda tensor: tensor * torch.nan,
            torch.zeros_like,
            lambda tensor: tensor.long(),
        ]
        tensors[name] = data.draw(st.sampled_from(mutations))(tensors[name])
    version = data.draw(st.sampled_from([2, 2, 2, 3, None, []]))
    metadata = {"format": version, "checksum": compute_checksum(header, tensors), "header": header}
    path = tmp_path_factory.getbasetemp() / "mutated.safetensors"
    safetensors.torch.save_file(tensors, path, {"mocodad": json.dumps(metadata)})
    try:
        detector = Detector.load(path, device="cpu")
        assert detector.threshold > 0
        is_expected_outcome = (
            len(detector.score_clip(scene.clip.filter_poses(scene.clip.frame_indices < 7))) > 0
        )
    except MocodadError as error:
        is_expected_outcome = "mutated" in str(error)
    assert is_expected_outcome


def test_all_data_routes_require_token(tmp_path):
    with run_server(tmp_path, MOCODAD_TOKEN="sesame") as server:
        paths = server.http.get("/openapi.json", headers={"authorization": "Bearer sesame"}).json()[
            "paths"
        ]
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        routes += [
            ("get", "/docs"),
            ("get", "/openapi.json"),
            ("get", "/session"),
            ("post", "/session"),
        ]
        unauthenticated_paths = {
            path
            for method, path in routes
            if server.http.request(method, f"{path}?token=sesame").status_code != 401
        }
        assert unauthenticated_paths == {"/healthz", "/readyz"}
        assert server.http.get("/dashboard/..%2Fapp.py").status_code == 404
    assert "sesame" not in server.log.read_text()
