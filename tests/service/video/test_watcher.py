import base64
import io
import os
import signal
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
import trustme
from PIL import Image

from mocodad.errors import MocodadError
from mocodad.poses.clip import NO_POSES
from mocodad_service.bench.launch import MOCODAD_COMMAND
from mocodad_service.video import watcher
from mocodad_service.video.camera import ServerEndpoint
from mocodad_service.video.config import validate_config
from mocodad_service.video.estimators import Estimator
from mocodad_service.video.sources import SourceOptions, open_video
from mocodad_service.video.watcher import Watcher
from scripts.stub_estimator import write_video
from tests.datasets import run_cli
from tests.service.harness import (
    find_free_port,
    require_program,
    run_process,
    run_server,
    wait_until,
)


@contextmanager
def run_rtsp_server(video, port, *certificates):
    require_program("gst-inspect-1.0")
    command = [
        "/usr/bin/python3",
        Path(__file__).with_name("rtsp_server.py"),
        video,
        port,
        "hunter2",
        *certificates,
    ]
    with run_process(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"listening\n"
        yield process


def get_fall_ids(webhook_receiver):
    incidents = (
        event["incident"] for event in webhook_receiver.get_accepted_events() if event["incident"]
    )
    return {incident["id"] for incident in incidents if incident["kind"] == "fall"}


def build_standalone_environment(tmp_path, webhook_receiver):
    """Return an environment in which `watch` finds no server, and so starts one."""
    overrides = {"MOCODAD_PORT": str(find_free_port()), "MOCODAD_DATA_DIR": str(tmp_path / "data")}
    return os.environ | webhook_receiver.variables | overrides


def test_rtsp_camera_reconnects_and_detects_again(tmp_path, webhook_receiver, fall, rtmo_options):
    port, variables = (
        find_free_port(),
        build_standalone_environment(tmp_path, webhook_receiver) | {"MOCODAD_OFFLINE_AFTER": "2"},
    )
    source, log_path = f"rtsp://admin:hunter2@127.0.0.1:{port}/stream", tmp_path / "log"
    command = [*MOCODAD_COMMAND, "watch", source, "--camera", "hall", *rtmo_options]
    with log_path.open("w") as output, run_process(command, env=variables, stderr=output) as watch:
        for count in (1, 2):
            with run_rtsp_server(fall.video, port):
                wait_until(lambda count=count: len(get_fall_ids(webhook_receiver)) >= count)
            if count == 1:
                wait_until(
                    lambda: webhook_receiver.get_accepted_events()[-1]["type"] == "camera.offline"
                )
        url = f"http://127.0.0.1:{variables['MOCODAD_PORT']}"
        with httpx.Client(base_url=url, trust_env=False) as http:
            paths = (
                "/cameras/hall/background",
                *(
                    f"/incidents/{incident_id}/snapshot"
                    for incident_id in get_fall_ids(webhook_receiver)
                ),
            )
            assert {http.get(path).status_code for path in paths} == {404}
        watch.terminate()
        assert watch.wait(60) == 0
    assert "the connection was lost" not in log_path.read_text()
    camera_event_types = [
        event["type"]
        for event in webhook_receiver.get_accepted_events()
        if event["type"].startswith("camera")
    ]
    assert camera_event_types[:3] == ["camera.online", "camera.offline", "camera.online"]
    assert "video source unavailable: retrying" in log_path.read_text()
    assert "hunter2" not in log_path.read_text()
    assert "Traceback" not in log_path.read_text()


@pytest.mark.slow
def test_config_file_enables_snapshots_per_camera(tmp_path, webhook_receiver, fall, rtmo_options):
    (tmp_path / "hall.mp4").write_bytes(fall.video.read_bytes())
    (config := tmp_path / "cameras.toml").write_text(
        '\ufeff[cameras."east/wing"]\nsource = "hall.mp4"\nsnapshots = true\n'
        '[cameras.bedroom]\nsource = "hall.mp4"\n'
    )
    variables = {"MOCODAD_NOTIFY_URLS": f"json://127.0.0.1:{webhook_receiver.server_port}"}
    with run_server(tmp_path, MOCODAD_TOKEN="sesame", **variables) as server:
        command = [*MOCODAD_COMMAND, "watch", config, "--url", server.url, "--token", "sesame"]
        stdout = subprocess.check_output([*command, *rtmo_options], text=True)
        assert {"east/wing: fall began", "bedroom: fall began"} < {*stdout.splitlines()}
        wait_until(lambda: len(webhook_receiver.get_accepted_events()) >= 2)
        attachments_by_title = {
            event["title"]: event["attachments"] for event in webhook_receiver.get_accepted_events()
        }
        assert [attachment["filename"] for attachment in attachments_by_title["Fall: bedroom"]] == [
            "motion.png"
        ]
        snapshot = base64.b64decode(attachments_by_title["Fall: east/wing"][0]["base64"])

        path = "/cameras/east%2Fwing/background"
        assert server.http.get(path).status_code == 401
        server.http.headers["authorization"] = "Bearer sesame"
        assert np.array(Image.open(io.BytesIO(server.http.get(path).content))).max() < 8
        [incident] = server.http.get("/incidents?camera=east/wing").json()
        path = f"/incidents/{incident['id']}/snapshot"
        assert server.http.get(path).content == snapshot
        # The image encodes its pose number, which must be later than the fall's onset.
        high_digit, low_digit = (
            np.array(Image.open(io.BytesIO(snapshot)))[90, [80, 240], 0] / 17
        ).round()
        assert 1.4 < (16 * high_digit + low_digit) / 25 < 3.6
        for content, status in ((b"<svg/>", 422), (snapshot + bytes(2**18), 413)):
            assert server.http.put(path, content=content).status_code == status
        assert (
            server.http.put(f"/incidents/{'0' * 20}/snapshot", content=snapshot).status_code == 404
        )


@pytest.mark.slow
def test_frames_are_buffered_until_server_starts_and_unreachable_camera_is_offline(
    tmp_path, webhook_receiver, fall, rtmo_options
):
    port, log_path = find_free_port(), tmp_path / "log"
    (config := tmp_path / "cameras.toml").write_text(
        f'[cameras.hall]\nsource = "{fall.video}"\n'
        f'[cameras.yard]\nsource = "rtsp://127.0.0.1:{find_free_port()}/"\n'
    )
    command = [
        *MOCODAD_COMMAND,
        "watch",
        config,
        "--url",
        f"http://127.0.0.1:{port}",
        *rtmo_options,
    ]
    with log_path.open("w") as output, run_process(command, stdout=output, stderr=output):
        wait_until(lambda: "waiting for the server" in log_path.read_text())
        time.sleep(3)
        with run_server(
            tmp_path, "--port", port, MOCODAD_OFFLINE_AFTER="2", **webhook_receiver.variables
        ):
            wait_until(lambda: get_fall_ids(webhook_receiver))
            wait_until(
                lambda: any(
                    (event["type"], event["camera"]) == ("camera.offline", "yard")
                    for event in webhook_receiver.get_accepted_events()
                )
            )
    assert "hall: fall was still going on when the video ended" in log_path.read_text()
    assert "too slow" not in log_path.read_text()
    events = webhook_receiver.get_accepted_events()
    assert [event["type"] for event in events if event["camera"] == "yard"] == ["camera.offline"]


def test_failing_camera_or_estimator_call_does_not_stop_others(tmp_path, server, caplog):
    class FailingEstimator(Estimator):
        def estimate_poses(self, requests):
            call_counts[camera := requests[0].camera] += 1
            if camera == "broken" or call_counts[camera] == 2:
                raise RuntimeError("bad frame")
            return [NO_POSES]

    call_counts, video = Counter(), write_video(tmp_path / "a.mp4", range(25))
    cameras = validate_config(
        {"cameras": {name: {"source": str(video)} for name in ("broken", "good")}}
    )
    with pytest.raises(MocodadError, match=r"^broken: bad frame$"):
        Watcher(FailingEstimator(), ServerEndpoint(server.url, None), threading.Event()).run(
            cameras
        )
    assert call_counts["good"] > 2
    assert caplog.text.count("skipping a frame") == 2


@pytest.mark.slow
def test_config_changes_apply_without_disturbing_other_cameras(
    tmp_path, webhook_receiver, rtmo_options
):
    def write_config(*names):
        config.write_text("".join(f'[cameras.{name}]\nsource = "a.mp4"\n' for name in names))

    def wait_for_log(text, count=1):
        wait_until(lambda: log_path.read_text().count(text) == count)

    config, log_path = tmp_path / "cameras.toml", tmp_path / "log"
    write_video(tmp_path / "a.mp4", [0] * 900, fps=5)
    write_config("kept", "removed")
    command = [*MOCODAD_COMMAND, "watch", config, *rtmo_options]
    variables = build_standalone_environment(tmp_path, webhook_receiver)
    with log_path.open("w") as output, run_process(command, env=variables, stderr=output) as watch:
        wait_for_log('"watching"', 2)
        config.write_text("[cameras")
        wait_for_log("their file is invalid")
        write_config("kept", "added")
        wait_for_log('"watching"', 3)
        watch.send_signal(signal.SIGHUP)
        wait_for_log("reloaded the cameras", 2)
        watch.terminate()
        assert watch.wait(60) == 0
    assert [log_path.read_text().count(f'"{name}"') for name in ("kept", "removed", "added")] == [
        1,
        3,
        1,
    ]


def test_rtsps_camera_opens_with_its_certificate(tmp_path, fall):
    authority, port = trustme.CA(), find_free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "a.pem"
    )
    url, login = f"rtsps://127.0.0.1:{port}/stream", {"username": "admin", "password": "hunter2"}
    with run_rtsp_server(fall.video, port, tmp_path / "a.pem"):
        with (
            pytest.raises(MocodadError, match="not trusted"),
            open_video(url, SourceOptions(**login)),
        ):
            pass
        for options in ({"ca_file": tmp_path / "ca.pem"}, {"verify_tls": False}):
            with open_video(url, SourceOptions(**login, **options)) as video:
                assert next(video.iter_frames()).size == (320, 180)


def test_usage_error_does_not_quote_url():
    url = "rtsp://admin:hunter2@127.0.0.1/"
    for arguments in (("bench", "--video"), ("poses", "-o", "x"), ("watch", url)):
        result = run_cli(*arguments, url)
        assert result.exit_code == 2
        assert "hunter2" not in result.output


def test_slow_estimator_lowers_rates_equally_and_logs(tmp_path, server, monkeypatch, caplog):
    class SlowEstimator(Estimator):
        def estimate_poses(self, requests):
            call_counts[requests[0].camera] += 1
            time.sleep(0.05)
            return [NO_POSES]

    monkeypatch.setattr(watcher, "_REPORT_INTERVAL_SECONDS", 1)
    call_counts, video = Counter(), write_video(tmp_path / "busy.mp4", range(75))
    cameras = validate_config({"cameras": {name: {"source": str(video)} for name in "abc"}})
    Watcher(SlowEstimator(), ServerEndpoint(server.url, None), threading.Event()).run(cameras)
    assert max(call_counts.values()) - min(call_counts.values()) <= 2
    assert sum(call_counts.values()) < 75
    assert {record.camera for record in caplog.records if "estimator" in record.message} == {*"abc"}


@pytest.mark.parametrize(
    ("source", "text", "cause"),
    [
        ("rtsp://admin:hunter2@127.0.0.1/", None, "--camera is required"),
        ("admin:hunter2@127.0.0.1/stream", None, "there is no file:"),
        ("rtp://127.0.0.1/live/hunter2", None, "unsupported scheme rtp://"),
        ("rtmp:/127.0.0.1/live/hunter2", None, "there is no file:"),
        ("c.toml", '[cameras.a]\nsource = "0"\npassword = "hunter2"\nca_file = "x"', "ca_file"),
        ("lobby.mp4", None, "there is no file lobby.mp4"),
        ("c.toml", '[lobby]\nsource = "rtsp://a:hunter2@127.0.0.1"', "expected [cameras.NAME]"),
        ("c.toml", "[cameras.lobby]\nsource = rtsp://a:hunter2@127.0.0.1", "line 2"),
        ("c.toml", '[cameras.lobby]\nurl = "rtsp://a:hunter2@127.0.0.1"', "cameras.lobby.source"),
        ("c.toml", '[cameras."rtsp://a:hunter2@127.0.0.1"]', "expected a name"),
    ],
)
def test_config_error_names_cause_without_password(tmp_path, monkeypatch, source, text, cause):
    monkeypatch.chdir(tmp_path)
    if text:
        Path(source).write_text(text)
    result = run_cli("watch", source)
    assert result.exit_code == 1
    assert cause in result.stderr
    assert "hunter2" not in result.output


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_real_falls_reach_webhook_through_mediapipe(tmp_path, webhook_receiver, datasets_directory):
    pytest.importorskip("mediapipe")
    from scripts.mediapipe_weights import write_weights

    options = "--estimator", "mediapipe", "--weights", write_weights(tmp_path / "pose.task")
    for video in sorted((datasets_directory / "real/videos").glob("*.mp4")):
        command = [*MOCODAD_COMMAND, "watch", video, *options]
        subprocess.run(
            command, env=build_standalone_environment(tmp_path, webhook_receiver), check=True
        )
    incidents = [
        event["incident"] for event in webhook_receiver.get_accepted_events() if event["incident"]
    ]
    cameras_with_falls = {
        incident["camera"] for incident in incidents if incident["kind"] == "fall"
    }
    assert len(cameras_with_falls) >= 5
    assert "coffee-69" not in {incident["camera"] for incident in incidents}
