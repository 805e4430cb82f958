from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from mocodad.checkpoint.contents import Checkpoint
from mocodad.poses.messages import Header
from mocodad.poses.readers import read_clips
from mocodad.poses.simulator import simulate
from mocodad_service.metrics import Metrics
from mocodad_service.protocol.messages import serialize_frame_score
from mocodad_service.streaming import recorder as recorder_module
from mocodad_service.streaming.recorder import Recorder
from tests.datasets import assert_same_scores, make_frame, run_cli
from tests.service.harness import get_final_scores, make_messages, run_server, wait_until

LOBBY_HEADER = Header.from_camera("lobby", 25, None)


@pytest.mark.slow
def test_recording_of_killed_server_reproduces_scores_and_trains(
    tmp_path, small_checkpoint_path, detector
):
    clip = simulate(seed=1, seconds=6, fps=15).clip
    directory, name = tmp_path / "recorded", "../=a b"
    with run_server(
        tmp_path, "--checkpoint", small_checkpoint_path, "--record", directory
    ) as server:
        replies = []
        messages = make_messages(clip, seq=True, flush=True)
        options = {"width": 1280, "height": 720}
        for session in ("first", "second"):
            for start in range(0, len(messages), 20):  # Each connection leaves replies unread.
                with server.connect_camera(name, fps=15, session=session, **options) as camera:
                    replies += camera.request_replies(messages[start : start + 20])
                    for message in messages[start + 20 : start + 30]:
                        camera.send(message)
        wait_until(
            lambda: any(directory.iterdir()) and len(read_clips(directory)[0].frame_numbers) == 180
        )
        server.process.kill()

    [recorded] = read_clips(directory)
    assert (recorded.camera, recorded.fps, recorded.size) == (name, 15, (1280, 720))
    assert_same_scores(
        list(map(serialize_frame_score, detector.score_clip(recorded))), get_final_scores(replies)
    )
    result = run_cli(
        "train", directory, "-o", tmp_path / "model", "--steps", 2, "--distil-steps", 0
    )
    assert result.exit_code == 0
    assert Checkpoint.load(tmp_path / "model").fps == 15


def test_truncated_recording_yields_complete_frames(tmp_path, scene):
    recorder = Recorder(tmp_path, 10**9, Metrics())
    with recorder.run_writer_thread():
        for frame in scene.clip:
            recorder.enqueue_frame(LOBBY_HEADER, frame)
    [path] = tmp_path.iterdir()
    content, pose_counts = path.read_bytes(), []
    for end in np.linspace(5, len(content), 30).astype(int):
        path.write_bytes(content[:end])
        [clip] = read_clips(path)
        pose_counts.append(len(clip.keypoints))
    assert pose_counts == sorted(pose_counts)
    assert pose_counts[15] > 250
    assert pose_counts[-1] == 600
    assert all(count % 3 == 0 for count in pose_counts)


def test_recording_rotates_hourly(tmp_path, monkeypatch):
    recorder = Recorder(tmp_path, 10**9, Metrics())
    for number, (hour, minute) in enumerate([(9, 58), (9, 59), (10, 0)]):
        now = datetime(2027, 1, 2, hour, minute, tzinfo=UTC)
        monkeypatch.setattr(recorder_module, "_get_utc_now", lambda now=now: now)
        recorder.enqueue_frame(LOBBY_HEADER, make_frame(number))
        recorder.flush_queue()
    with recorder.run_writer_thread():
        pass
    assert [clip.frame_numbers.tolist() for clip in read_clips(tmp_path)] == [[0, 1], [2]]


def test_size_limit_deletes_only_oldest_recordings(tmp_path):
    (tmp_path / "unrelated.jsonl.gz").write_bytes(b"")
    recorder = Recorder(tmp_path, 100_000, Metrics())
    with recorder.run_writer_thread():
        pass
    for frame in simulate(seed=0, seconds=60).clip:
        recorder.enqueue_frame(LOBBY_HEADER, frame)
        if frame.number % 5 == 4:
            recorder.flush_queue()
            assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 100_000
    with recorder.run_writer_thread():
        pass
    frame_numbers = np.sort(np.concatenate([clip.frame_numbers for clip in read_clips(tmp_path)]))
    assert frame_numbers.tolist() == list(range(frame_numbers[0], 1500))
    assert 1000 < frame_numbers[0] < 1450
    assert (tmp_path / "unrelated.jsonl.gz").exists()


@pytest.mark.parametrize("fault", ["write_error", "queue_full"])
def test_dropped_frames_are_counted_and_recording_continues(tmp_path, fault, monkeypatch):
    metrics, directory = Metrics(), tmp_path / "recorded"
    recorder = Recorder(directory, 10**9, metrics)
    with monkeypatch.context() as patch:
        if fault == "write_error":
            directory.write_text("not a directory")
        else:
            patch.setattr(recorder_module, "_MAX_QUEUED_POSES", -1)
        recorder.enqueue_frame(LOBBY_HEADER, make_frame(0))
        recorder.flush_queue()
    directory.unlink(missing_ok=True)
    with recorder.run_writer_thread():
        recorder.enqueue_frame(LOBBY_HEADER, make_frame(1))
    assert metrics.registry.get_sample_value("mocodad_unrecorded_frames_total") == 1
    assert read_clips(directory)[0].frame_numbers.tolist() == [1]


def test_many_cameras_write_one_file_each(tmp_path):
    recorder = Recorder(tmp_path, 10**9, Metrics())
    for number in range(3):
        for camera in range(300):
            recorder.enqueue_frame(Header.from_camera(str(camera), 25, None), make_frame(number))
        recorder.flush_queue()
    assert [len(clip.frame_numbers) for clip in read_clips(tmp_path)] == [3] * 300


def test_full_disk_leaves_no_empty_or_corrupt_file(small_disk):
    recorder = Recorder(small_disk, 10**9, Metrics())
    other_header = Header.from_camera("other", 25, None)
    recorder.enqueue_frame(LOBBY_HEADER, make_frame(0))
    recorder.flush_queue()
    with suppress(OSError):
        (small_disk / "filler").write_bytes(bytes(2**22))
    for frame in simulate(seed=0, seconds=2, people=10).clip:
        recorder.enqueue_frame(
            LOBBY_HEADER, replace(frame, number=frame.number + 1, time=frame.time + 0.04)
        )
        recorder.enqueue_frame(other_header, frame)
        if frame.number % 10 == 9:
            recorder.flush_queue()
    (small_disk / "filler").unlink()
    recorder.enqueue_frame(LOBBY_HEADER, make_frame(51))
    recorder.flush_queue()
    assert len(list(small_disk.iterdir())) == 1
    assert read_clips(small_disk)[0].frame_numbers[[0, -1]].tolist() == [0, 51]
