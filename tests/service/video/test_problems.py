"""Cameras that give frames but cannot see."""

import numpy as np
import pytest

from mocodad_service.video.enhancement import enhance_image
from mocodad_service.video.frames import has_motion
from mocodad_service.video.problems import ImageMonitor, RateMonitor
from mocodad_service.video.sources import open_video
from tests.service.harness import run_server, wait_until
from tests.service.video.test_sources import encode_video

RNG = np.random.default_rng(0)
ROOM = RNG.uniform(20, 220, (6, 8)).repeat(20, axis=0).repeat(20, axis=1)


def add_noise(image, level):
    return RNG.normal(image, level).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("make_image", "expected"),
    [
        (lambda: add_noise(ROOM, 2), []),
        (lambda: add_noise(ROOM / 8, 4), []),
        (lambda: add_noise(ROOM, 0), ["frozen"]),
        (lambda: add_noise(0 * ROOM + 10, 2), ["black"]),
    ],
    ids=["still room", "dim room", "frozen", "black"],
)
def test_image_problems(tmp_path, make_image, expected):
    def configure_stream(stream):
        stream.codec_context.gop_size = 50

    images = [make_image() for _ in range(500)]
    monitor, problems = ImageMonitor(), []
    with open_video(
        str(encode_video(tmp_path / "a.mp4", images, configure_stream=configure_stream))
    ) as video:
        for frame in video.iter_frames():
            monitor.add_frame(frame)
            problems.append(monitor.problems)
    assert problems[350:] == [expected] * 150


@pytest.mark.parametrize(
    ("fps", "max_fps", "expected"),
    [(1, 30, ["low_fps"]), (3, 30, ["low_fps"]), (3, 3, []), (5, 30, [])],
)
def test_low_frame_rate(fps, max_fps, expected):
    monitor = RateMonitor(max_fps)
    assert [monitor.add_time(index / fps) for index in range(20)][-1] == expected


def test_motion_gate_wakes_in_dim_image():
    reference = add_noise(ROOM / 8, 0)
    (with_person := reference.copy())[30:90, 70:90] += 6
    assert (has_motion(with_person, reference), has_motion(reference + 1, reference)) == (
        True,
        False,
    )


def test_only_noisy_or_dim_images_are_enhanced():
    pytest.importorskip("cv2")
    daylight, night = (
        np.dstack([image] * 3) for image in (add_noise(ROOM, 1), add_noise(ROOM / 4, 5))
    )
    assert enhance_image(daylight) is daylight
    assert np.corrcoef(enhance_image(night)[..., 0].ravel(), ROOM.ravel())[0, 1] > 0.97
    assert np.ptp(enhance_image(night)) > 200


def test_lasting_problem_reaches_api_metrics_and_phones(tmp_path, webhook_receiver):
    def send_seconds(start, end, problems):
        for second in range(start, end):
            camera.request_reply(
                {"frame": second, "time": second, "poses": [], "problems": problems}
            )
        return server.http.get("/cameras").json()[0]["problems"]

    url = f"json://127.0.0.1:{webhook_receiver.server_port}"
    with (
        run_server(tmp_path, MOCODAD_NOTIFY_URLS=url, MOCODAD_NOTIFY_ON="offline") as server,
        server.connect_camera("hall") as camera,
    ):
        assert send_seconds(0, 15, ["black"]) == send_seconds(15, 17, []) == []
        assert send_seconds(17, 40, ["frozen"]) == ["frozen"]
        assert server.get_metric("mocodad_camera_problem", camera="hall", problem="frozen") == 1
        assert send_seconds(40, 63, []) == []
        assert server.get_metric("mocodad_camera_problem", camera="hall", problem="frozen") is None
        [notification] = wait_until(webhook_receiver.get_accepted_events)
    assert notification["title"] == "Impaired: hall"
    assert notification["message"].splitlines()[0].endswith(": the picture is frozen.")
