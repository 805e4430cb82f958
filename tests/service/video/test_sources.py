import io
import socket
import threading
import time
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mocodad_service.video import sources
from mocodad_service.video.clock import CaptureClock
from mocodad_service.video.config import CameraConfig
from mocodad_service.video.errors import SourceError
from mocodad_service.video.feed import VideoFeed
from mocodad_service.video.reader import Timeline
from mocodad_service.video.sources import SourceOptions, open_video
from scripts.stub_estimator import write_video


def compute_times(timestamps):
    timeline = Timeline()
    return [timeline.advance_time(timestamp, 1) for timestamp in timestamps]


@pytest.mark.parametrize(
    ("timestamps", "expected"),
    [
        ([50, 51, 53, 90], [0, 1, 3, 40]),
        ([50, 51, 51, 51, 54, 55], [0, 1, 2, 3, 4, 5]),
        ([50, 51, 7, 53, 54], [0, 1, 2, 3, 4]),
        ([50, 51, 7, 9, 11], [0, 1, 2, 4, 6]),
        ([None, None, 50, 52, None, 55], [0, 1, 2, 4, 5, 7]),
    ],
    ids=["jump", "repeated", "outlier", "clock reset", "missing"],
)
def test_timeline_follows_valid_timestamps(timestamps, expected):
    assert compute_times(timestamps) == expected


@given(st.lists(st.none() | st.integers(-20, 20), min_size=2))
def test_timeline_is_strictly_increasing(timestamps):
    assert (np.diff(compute_times(timestamps)) > 0).all()


def encode_video(path, images, codec="libx264", configure_stream=lambda stream: None):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25)
        stream.codec_context.height, stream.codec_context.width = images[0].shape
        configure_stream(stream)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "gray")))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_frames_are_upright_with_square_pixels(tmp_path, degrees):
    def configure_stream(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(degrees)

    stored_pixels = np.zeros((48, 64), np.uint8)
    stored_pixels[:24, :32] = 255
    with open_video(
        str(
            encode_video(tmp_path / "09:30.mp4", [stored_pixels], configure_stream=configure_stream)
        )
    ) as video:
        [frame] = video.iter_frames()
    expected_pixels = np.rot90(stored_pixels.repeat(2, axis=1), degrees // 90)
    assert frame.size == expected_pixels.shape[::-1]
    assert np.mean((frame.to_pixels(1000, "gray") > 128) == (expected_pixels > 128)) > 0.99


@pytest.mark.parametrize(
    ("first_scale", "first_count", "expected_scale"),
    [(4, 30, 4), (4, 2, 6), (1, 30, 6)],
    ids=["established", "brief", "tiny"],
)
def test_feed_keeps_first_real_size(tmp_path, first_scale, first_count, expected_scale):
    parts = [
        encode_video(
            tmp_path / f"{scale}.ts", [np.zeros((48 * scale, 64 * scale), np.uint8)] * count
        )
        for scale, count in ((first_scale, first_count), (6, 5))
    ]
    (joined := tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    frames = []
    VideoFeed("a", CameraConfig(source=str(joined)), threading.Event()).run(
        frames.append, pytest.fail
    )
    assert frames[-1].to_pixels(1000).shape == (48 * expected_scale, 64 * expected_scale, 3)
    assert np.diff([frame.time for frame in frames]) == pytest.approx(0.04, rel=0.002)


@pytest.mark.parametrize("matrix", range(18))
def test_any_colour_matrix_converts(tmp_path, matrix):
    with open_video(
        str(encode_video(tmp_path / "a.mp4", [np.full((48, 64), 128, np.uint8)]))
    ) as video:
        [frame] = video.iter_frames()
    frame.av_frame.colorspace = matrix
    assert frame.to_pixels(32).mean() == pytest.approx(128, abs=10)


def test_rotate_turns_clockwise(tmp_path):
    (pixels := np.zeros((48, 64), np.uint8))[:24, :32] = 255
    with open_video(
        str(encode_video(tmp_path / "a.mp4", [pixels])), SourceOptions(rotate=90)
    ) as video:
        [frame] = video.iter_frames()
    assert (frame.to_pixels(64, "gray") > 128).tolist() == (np.rot90(pixels, -1) > 128).tolist()


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_decoding_recovers_from_corruption(tmp_path, codec):
    def configure_stream(stream):
        stream.codec_context.gop_size = 10

    rng = np.random.default_rng(0)
    images = list(rng.integers(0, 255, (60, 48, 64), np.uint8))
    path = encode_video(tmp_path / "a.ts", images, codec, configure_stream)
    content = np.frombuffer(path.read_bytes(), np.uint8).reshape(-1, 188).copy()
    damaged = content[len(content) // 4 : len(content) // 2, 24:60]
    damaged[:] = rng.integers(0, 255, damaged.shape)
    path.write_bytes(content)
    with open_video(str(path)) as video:
        assert [frame.time for frame in video.iter_frames()][-1] > 2.2


def test_raw_stream_without_timing_needs_fps(tmp_path):
    Image.new("RGB", (64, 48)).save(jpeg := io.BytesIO(), "JPEG")
    (path := tmp_path / "a.mjpeg").write_bytes(jpeg.getvalue() * 30)
    with open_video(str(path)) as video, pytest.raises(SourceError, match="--fps"):
        list(video.iter_frames())
    with open_video(str(path), fps=10) as video:
        assert list(video.iter_frames())[-1].time == pytest.approx(2.9)


def test_feed_limits_frame_rate(tmp_path):
    path = encode_video(tmp_path / "a.mp4", [np.zeros((48, 64), np.uint8)] * 25)
    frames = []
    VideoFeed("a", CameraConfig(source=str(path), fps=10), threading.Event()).run(
        frames.append, pytest.fail
    )
    assert len(frames) in (10, 11)
    assert frames[-1].number > 20
    assert frames[-1].time == pytest.approx(time.time(), abs=60)


@pytest.mark.parametrize(("drift", "step"), [(3e-4, 0), (-3e-4, 0), (0, 7200)])
def test_capture_clock_ignores_jitter_and_follows_drift_and_steps(drift, step):
    video_times, clock = np.arange(0, 20_000, 0.5), CaptureClock()
    true_times = 1.8e9 + video_times * (1 + drift) + step * (video_times > 100)
    arrival_times = true_times + np.random.default_rng(0).uniform(0, 0.3, len(video_times))
    times = np.array(list(map(clock.convert_time, video_times, arrival_times, strict=True)))
    assert np.abs(times - true_times).max() < 0.3
    assert np.sum(np.abs(np.diff(times) - 0.5) > 0.001) == bool(step)


def test_motion_jpeg_uses_arrival_times_and_stall_times_out(monkeypatch):
    Image.new("RGB", (64, 48)).save(jpeg := io.BytesIO(), "JPEG")
    release_event = threading.Event()

    class MotionJpegHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("content-type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            for _ in range(12):
                header = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
                self.wfile.write(header % jpeg.tell() + jpeg.getvalue() + b"\r\n")
                time.sleep(0.2)
            release_event.wait()

    monkeypatch.setattr(sources, "_OPEN_AND_READ_TIMEOUT_SECONDS", (30, 2))
    with ThreadingHTTPServer(("127.0.0.1", 0), MotionJpegHandler) as server:
        threading.Thread(target=server.handle_request).start()
        try:
            with open_video(f"HTTP://a:hunter2@127.0.0.1:{server.server_port}/") as video:
                frames = video.iter_frames()
                *_, last_frame = islice(frames, 11)
                with pytest.raises(SourceError, match=r"^timed out waiting for data$"):
                    list(frames)
        finally:
            release_event.set()
    assert last_frame.time > 0.8  # FFmpeg's synthesised timestamp is 0.4.


def test_connection_error_does_not_quote_url():
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        url = f"rtsp://admin:hunter2@127.0.0.1:{unlistening_socket.getsockname()[1]}/"
        with pytest.raises(SourceError, match=r"^Connection refused$"), open_video(url):
            pass


@pytest.mark.parametrize("suffix", ["mkv", "flv"])
def test_duration_is_read_from_container(tmp_path, suffix):
    with open_video(str(write_video(tmp_path / f"a.{suffix}", [0] * 50))) as video:
        assert video.duration_seconds == pytest.approx(2, abs=0.2)
