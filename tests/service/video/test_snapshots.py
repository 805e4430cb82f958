import io
import logging

import numpy as np
from PIL import Image

from mocodad_service.video.snapshots import SnapshotUploader
from mocodad_service.video.sources import open_video
from scripts.stub_estimator import write_video
from tests.service.harness import wait_until


def create_uploader(tmp_path, receiver):
    """Return an uploader that has 200 frames with no replies. Frame n encodes the index n."""
    uploader = SnapshotUploader("hall", f"http://127.0.0.1:{receiver.server_port}", None)
    with open_video(str(write_video(tmp_path / "a.mp4", range(200)))) as video:
        for frame in video.iter_frames():
            uploader.add_frame(frame, is_empty=False)
    return uploader


def make_reply(frame_number):
    return {
        "frame": frame_number,
        "incidents": [{"id": frame_number, "kind": "fall", "state": "open"}],
    }


def test_late_reply_gets_snapshot_within_a_second_of_its_frame(tmp_path, webhook_receiver):
    create_uploader(tmp_path, webhook_receiver).handle_reply(make_reply(60))
    _, (_, jpeg, _) = wait_until(
        lambda: len(webhook_receiver.posts) == 2 and webhook_receiver.posts
    )
    high, low = (np.array(Image.open(io.BytesIO(jpeg)))[90, [80, 240], 0] / 17).round()
    assert 60 <= 16 * high + low <= 86


def test_uploads_to_stalled_server_are_bounded(tmp_path, webhook_receiver, caplog):
    webhook_receiver.status = None
    uploader = create_uploader(tmp_path, webhook_receiver)
    wait_until(lambda: webhook_receiver.posts)
    with caplog.at_level(logging.WARNING):
        for frame_number in range(100):
            uploader.handle_reply(make_reply(frame_number))
    assert caplog.text.count("image dropped") == 100 - 16
