"""Tests each estimator adapter against its real library."""

import io
import json
import os
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace
from unittest.mock import Mock
from zipfile import ZipFile

import av
import numpy as np
import pytest
from PIL import Image

from benchmarks.videos import count_falls, join_images, read_images
from mocodad.errors import MocodadError
from mocodad.poses.readers import read_clips
from mocodad.scoring.detector import Detector
from mocodad_service.video import optional_imports
from mocodad_service.video.estimators import MediaPipe, PoseRequest, load_estimator
from mocodad_service.video.files import iter_poses
from mocodad_service.video.sources import open_video
from mocodad_service.video.weights import PublishedWeights, load_weights
from scripts.stub_estimator import write_network, write_video
from scripts.yolo_weights import write_weights
from tests.datasets import run_cli
from tests.service.harness import find_free_port
from tests.service.video.test_network_sources import run_http_server


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "library"), [("rtmo", "rtmlib"), ("ultralytics", "ultralytics")])
def test_poses_use_frame_coordinates_and_static_view_is_skipped(
    tmp_path, fall, name, library, monkeypatch
):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    pytest.importorskip("onnxruntime")  # The stub network is an ONNX model.
    pytest.importorskip(library)
    weights = write_network(tmp_path / "weights.onnx", fall.poses, name)
    estimator = Mock(wraps=load_estimator(name, weights, "cpu"))
    with open_video(str(fall.video)) as video:
        poses_by_frame = [poses for _, poses in iter_poses(video, estimator)]
    assert [len(poses) for poses in poses_by_frame] == [0] * 10 + [1] * len(fall.poses)
    np.testing.assert_allclose(
        np.concatenate(poses_by_frame), fall.poses * [0.25, 0.25, 1], atol=0.01
    )
    assert estimator.estimate_poses.call_count == 1 + len(fall.poses)


def test_rtmo_thresholds_and_empty_output(tmp_path, fall, rtmo_options, monkeypatch):
    def count_people(scores, min_confidence=None):
        boxes = [
            [100 * index, 0, 100 * index + 50, 100, score] for index, score in enumerate(scores)
        ]
        outputs = [np.reshape(boxes, (1, -1, 5)).astype(float), np.ones((1, len(scores), 17, 3))]
        monkeypatch.setattr(estimator._model, "inference", lambda _: outputs)
        request = PoseRequest(np.zeros((48, 64, 3), np.uint8), min_confidence=min_confidence)
        return len(estimator.estimate_poses([request])[0])

    estimator = load_estimator("rtmo", rtmo_options[1], "cpu")
    assert [count_people([]), count_people([0.2, 0.4]), count_people([0.2, 0.4], 0.1)] == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_rtmo_does_not_fall_back_to_cpu_in_silence(rtmo_options, monkeypatch, caplog):
    import onnxruntime

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(MocodadError, match="cannot load CUDA"):
        load_estimator("rtmo", rtmo_options[1], "cuda")
    load_estimator("rtmo", rtmo_options[1], "auto")
    assert "falling back to the CPU" in caplog.text


def test_truncated_weights_are_replaced_and_downloads_are_verified(tmp_path):
    def load(path):
        return json.loads(path.read_bytes())

    with ZipFile(archive := io.BytesIO(), "w") as package:
        package.writestr("model/weights.json", "[1]")
    (cache_path := tmp_path / "weights.json").write_text("[")
    with run_http_server(lambda handler: handler.send_body(archive.getvalue())) as url:
        published = PublishedWeights([url], cache_path, member="weights.json")
        with pytest.raises(MocodadError, match="its SHA-256 is"):
            load_weights(None, published._replace(sha256="0"), load)
        assert load_weights(None, published, load) == [1]
    assert load_weights(None, published, load) == [1]


def test_estimators_send_no_telemetry(tmp_path, rtmo_options):
    pytest.importorskip("ultralytics")
    script = (
        "import os, sys; from mocodad_service.video.estimators import load_estimator;"
        "load_estimator('rtmo', sys.argv[1], 'cpu'); from ultralytics.utils.events import events;"
        "assert not events.enabled and os.environ['ORT_DISABLE_TELEMETRY'] == '1'"
    )
    variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script, rtmo_options[1]], env=variables, check=True)
    assert not [path for path in tmp_path.rglob("*") if "microsoft" in str(path).lower()]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_ultralytics_finds_fall_beside_another_person(
    tmp_path, datasets_directory, starter, monkeypatch
):
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    pytest.importorskip("ultralytics")
    estimator = load_estimator("ultralytics", write_weights(tmp_path / "yolo.pt"), "cpu")
    clips = (
        read_images(datasets_directory / f"real/videos/coffee-{name}.mp4") for name in ("69", "01")
    )
    assert count_falls(join_images(*clips), estimator, Detector(starter)) == 1


def test_poses_command_reads_recorder_exports(tmp_path, fall, rtmo_options):
    (videos := tmp_path / "videos").mkdir()
    for suffix in ("h264", "flv", "asf"):
        write_video(videos / f"export.{suffix}", range(1, 25), fps=12)
    (videos / "export.h264").rename(videos / "export.264")
    (videos / "notes.txt").write_text("The hall, on Monday.\n" * 100)
    Image.new("RGB", (64, 48)).save(videos / "cover.jpg")
    result = run_cli("poses", videos, "-o", tmp_path / "poses", *rtmo_options)
    assert "Skipped 2 files with no video: cover.jpg, notes.txt" in result.stderr
    clips = read_clips(tmp_path / "poses")
    assert {clip.name: round(clip.fps) for clip in clips} == dict.fromkeys(
        ["export-264", "export-asf", "export-flv"], 12
    )


def test_rtmo_weights_errors_give_remedy(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    rtmlib = pytest.importorskip("rtmlib")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setitem(
        rtmlib.Body.RTMO_MODE["lightweight"], "pose", f"http://127.0.0.1:{find_free_port()}/a.zip"
    )
    with pytest.raises(MocodadError, match=r"get http.*a\.zip, unzip it, and give it as --weights"):
        load_estimator("rtmo", None, "auto")
    (invalid_weights := tmp_path / "notes.txt").write_text("hello")
    with pytest.raises(MocodadError, match=r"cannot load .*notes\.txt"):
        load_estimator("rtmo", invalid_weights, "auto")


@pytest.mark.parametrize(
    ("python_version", "estimator", "pattern"),
    [
        ((3, 14), "rtmo", r"^onnxruntime is not installed: .* pip install '\.\[video\]'"),
        ((3, 15), "rtmo", r"ONNX Runtime.* no build for Python 3\.15: .*--estimator mediapipe"),
        ((3, 16), "rtmo", r"ONNX Runtime.* no build for Python 3\.16: .*--estimator mediapipe"),
        ((3, 15), "ultralytics", r"^ultralytics is not installed: .*'\.\[ultralytics\]'"),
    ],
)
def test_missing_estimator_error_gives_remedy(monkeypatch, python_version, estimator, pattern):
    monkeypatch.setattr(optional_imports, "sys", SimpleNamespace(version_info=python_version))
    for module_name in ("onnxruntime", "ultralytics"):
        monkeypatch.setitem(sys.modules, module_name, None)
    with pytest.raises(MocodadError, match=pattern):
        load_estimator(estimator, None, "auto")


def test_mediapipe_does_not_cache_failed_download(tmp_path, monkeypatch):
    pytest.importorskip("mediapipe")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setattr(
            MediaPipe, "WEIGHTS_URL", f"http://127.0.0.1:{server.server_port}/a.task"
        )
        try:
            with pytest.raises(MocodadError, match=r"404.*get http.*a\.task, and give it as"):
                load_estimator("mediapipe", None, "auto")
            (tmp_path / "a.task").write_text("a captive portal's login page")
            with pytest.raises(MocodadError, match="give it as --weights"):
                load_estimator("mediapipe", None, "auto")
        finally:
            server.shutdown()
    assert not list(tmp_path.glob("cache/*/*"))


def test_poses_command_writes_readable_files_and_skips_up_to_date(tmp_path, fall, rtmo_options):
    (videos := tmp_path / "videos/east").mkdir(parents=True)
    (videos / "Hall.MP4").write_bytes(fall.video.read_bytes())
    (videos / "truncated.mp4").write_bytes(fall.video.read_bytes()[:2000])
    arguments = "poses", videos.parent, "-o", tmp_path / "poses", *rtmo_options
    result = run_cli(*arguments)
    assert result.exit_code == 1
    assert "truncated.mp4: Invalid data" in result.stderr
    [clip] = read_clips(tmp_path / "poses")
    assert (clip.name, clip.fps, clip.size, len(clip.track_ids)) == ("east-Hall", 25, (320, 180), 1)
    assert (len(clip.frame_numbers), len(clip.keypoints)) == (10 + len(fall.poses), len(fall.poses))
    (videos / "truncated.mp4").unlink()
    assert run_cli(*arguments).stderr.endswith("and skipped 1 done before\n")


def test_poses_command_warns_of_truncated_video(tmp_path, fall, rtmo_options):
    complete_video = tmp_path / "complete.mp4"
    with (
        av.open(fall.video) as source,
        av.open(complete_video, "w", options={"movflags": "faststart"}) as output,
    ):
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            output.mux(packet)
    (tmp_path / "truncated.mp4").write_bytes(
        complete_video.read_bytes()[: complete_video.stat().st_size // 2]
    )
    stderr = run_cli("poses", tmp_path, "-o", tmp_path, *rtmo_options).stderr
    assert "truncated.mp4 is truncated" in stderr
    assert "complete.mp4" not in stderr


def test_bench_reports_frame_cost(fall, rtmo_options):
    assert "320 by 180 takes" in run_cli("bench", "--video", fall.video, *rtmo_options).stdout
