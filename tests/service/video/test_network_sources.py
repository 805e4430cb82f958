"""Cameras as they are installed, and as they fail, on loopback."""

import io
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, islice

import av
import numpy as np
import pytest
import trustme
from PIL import Image

from mocodad_service.video import feed, reader, sources
from mocodad_service.video.config import CameraConfig
from mocodad_service.video.errors import SourceError
from mocodad_service.video.sources import SourceOptions, open_video
from scripts.stub_estimator import write_video
from tests.service.harness import find_free_port, require_program, run_process, wait_until

PLAYLIST = b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:7\n#EXTINF:2,\na.ts\n"


@contextmanager
def run_http_server(handle_request, certificate=None):
    """Yield the URL of a server that calls `handle_request(handler)` for each request."""

    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            with suppress(OSError, av.FFmpegError):
                super().handle()

        def do_GET(self):
            handle_request(self)

        def send_body(self, body, length=None):
            self.send_response(200)
            if length is not False:
                self.send_header("content-length", length or len(body))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            certificate.configure_cert(
                context := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            )
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http{'s' * bool(certificate)}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def run_feed(source, **options):
    """Yield the lists of a feed's frames and of its disconnections, which grow as it runs."""
    frames, disconnections, stop_event = [], [], threading.Event()
    video_feed = feed.VideoFeed("a", CameraConfig(source=source, **options), stop_event)
    thread = threading.Thread(
        target=video_feed.run, args=[frames.append, lambda: disconnections.append(1)]
    )
    thread.start()
    try:
        yield frames, disconnections
    finally:
        stop_event.set()
        thread.join()


def get_pose_indices(frames):
    halves = [(frame.to_thumbnail()[40, [40, 120]] / 17).round() for frame in frames]
    return [int(16 * high + low) for high, low in halves]


@pytest.fixture(scope="module")
def transport_stream(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("stream") / "a.ts", range(1, 51)).read_bytes()


@pytest.mark.parametrize("name", ["a.ts", "a.m3u8"])
def test_tls_certificate_is_verified_and_failure_is_named(
    tmp_path, transport_stream, monkeypatch, name
):
    def handle_request(handler):
        handler.send_body(
            PLAYLIST + b"#EXT-X-ENDLIST\n" if "m3u8" in handler.path else transport_stream
        )

    def count_frames(url, **options):
        with open_video(f"{url}/{name}", SourceOptions(**options)) as video:
            return len(list(video.iter_frames()))

    authority, ca_path = trustme.CA(), tmp_path / "ca.pem"
    authority.cert_pem.write_to_path(ca_path)
    with run_http_server(handle_request, authority.issue_cert("127.0.0.1")) as url:
        with pytest.raises(SourceError, match=r"certificate is not trusted.*ca_file"):
            count_frames(url)
        assert count_frames(url, ca_file=ca_path) == count_frames(url, verify_tls=False) == 50
        monkeypatch.setenv("SSL_CERT_FILE", str(ca_path))
        assert count_frames(url) == 50


def test_snapshot_address_is_polled_with_credentials_and_repeats_are_dropped():
    shades = (shade for shade in count(0, 20) for _ in range(3))

    def handle_request(handler):
        if handler.headers["authorization"] != "Basic YUBiOnAvQCMrICU=":  # a@b, and the password.
            handler.send_response(401)
            handler.send_header("www-authenticate", 'Basic realm="camera"')
            return handler.end_headers()
        Image.new("L", (64, 48), next(shades) % 256).save(jpeg := io.BytesIO(), "JPEG")
        return handler.send_body(jpeg.getvalue())

    with (
        run_http_server(handle_request) as url,
        run_feed(f"{url}/snapshot.jpg", username="a@b", password="p/@#+ %", rotate=90) as (
            frames,
            disconnections,
        ),
    ):
        wait_until(lambda: len(frames) >= 5 or disconnections)
    assert (
        disconnections,
        frames[0].size,
    ) == ([], (48, 64))
    assert frames[4].number > 4
    assert min(np.diff([frame.time for frame in frames])) > 0.04


@pytest.mark.parametrize(
    ("listener", "container", "options"),
    [
        ("rtmp://{}/live/key", "flv -listen 1", {}),
        (
            "srt://{}?mode=listener&passphrase=hunter2hunter2",
            "mpegts",
            {"password": "hunter2hunter2"},
        ),
    ],
    ids=["rtmp", "srt"],
)
def test_rtmp_and_srt_sources(tmp_path, listener, container, options):
    url, video = (
        listener.format(f"127.0.0.1:{find_free_port()}"),
        write_video(tmp_path / "a.mp4", range(1, 100)),
    )
    command = [require_program("ffmpeg"), "-v", "quiet", "-re", "-stream_loop", "-1", "-i", video]
    with (
        run_process(
            [*command, "-c", "copy", "-f", *container.split(), url], stdin=subprocess.DEVNULL
        ) as process,
        run_feed(url.partition("?")[0], **options) as (frames, _),
    ):
        wait_until(lambda: len(frames) >= 20)
        process.kill()
    assert set(np.diff(get_pose_indices(frames[:20]))) == {1}


def test_recording_that_breaks_off_continues_without_repeats(tmp_path, monkeypatch):
    def handle_request(handler):
        requests.append(handler.path)
        handler.send_body(content[: len(content) * len(requests) // 3], len(content))

    monkeypatch.setattr(feed, "_INITIAL_RETRY_SECONDS", 0.01)
    requests, content = [], write_video(tmp_path / "a.mkv", range(1, 51)).read_bytes()
    with run_http_server(handle_request) as url, run_feed(url) as (frames, _):
        wait_until(lambda: frames and get_pose_indices(frames[-1:]) == [50])
    assert get_pose_indices(frames) == list(range(1, 51))


def test_stalled_playlist_is_not_replayed(transport_stream, monkeypatch):
    monkeypatch.setattr(sources, "_OPEN_AND_READ_TIMEOUT_SECONDS", (5, 0.5))
    with (
        run_http_server(
            lambda handler: handler.send_body(
                PLAYLIST if "m3u8" in handler.path else transport_stream
            )
        ) as url,
        run_feed(f"{url}/a.m3u8") as (frames, disconnections),
    ):
        wait_until(lambda: len(disconnections) >= 2 and frames)
    indices = get_pose_indices(frames)
    assert indices == list(range(1, len(indices) + 1))


def test_stream_whose_video_stops_while_audio_continues_times_out(monkeypatch):
    def handle_request(handler):
        handler.send_body(b"", length=False)
        with av.open(
            handler.wfile,
            "w",
            "mpegts",
            container_options={"flush_packets": "1", "max_interleave_delta": "1"},
        ) as output:
            video = output.add_stream("libx264", 25, {"tune": "zerolatency"}, width=64, height=48)
            audio = output.add_stream("mp2", 32_000, layout="mono")
            for index in range(10_000):
                if index < 200:
                    output.mux(video.encode(av.VideoFrame(64, 48, "yuv420p")))
                else:
                    time.sleep(0.01)
                samples = av.AudioFrame("s16", "mono", 1280)
                samples.sample_rate, samples.pts = 32_000, 1280 * index
                output.mux(audio.encode(samples))

    monkeypatch.setattr(reader, "_FIRST_AND_NEXT_FRAME_TIMEOUT_SECONDS", (15, 0.5))
    with run_http_server(handle_request) as url, open_video(url) as video:
        frames = video.iter_frames()
        assert len(list(islice(frames, 100))) == 100
        with pytest.raises(SourceError, match="no picture can be decoded"):
            list(frames)
