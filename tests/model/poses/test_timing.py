import json

import pytest

from mocodad.poses.messages import to_message
from mocodad.poses.readers import read_clips
from mocodad.poses.timing import FrameClock
from tests.datasets import make_frame, run_cli


def compute_timings(times, fps=25):
    clock = FrameClock()
    return [clock.advance_frame(number, time, fps) for number, time in enumerate(times)]


def test_stuck_time_is_extrapolated_from_frame_numbers():
    timings = compute_timings([0, 0.1, 0.1, 0.1, 0.4], fps=10)
    assert [timing.time for timing in timings] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])
    assert [timing.fault for timing in timings] == [None, None, "time_stuck", "time_stuck", None]
    assert not any(timing.is_restarted for timing in timings)


def test_integer_second_clock_does_not_restart_tracks():
    timings = compute_timings([n // 25 for n in range(100)])
    assert not any(timing.is_restarted for timing in timings)


@pytest.mark.parametrize(
    ("interval", "fault"),
    [(0.505, None), (1, "frames_too_far_apart"), (40, "time_in_milliseconds")],
)
def test_repeated_pauses_report_fault(interval, fault):
    timings = compute_timings([n * interval for n in range(4)])
    assert [timing.fault for timing in timings] == [None, None, fault, fault]


def write_frames(path, times):
    lines = (json.dumps(to_message(make_frame(n)) | {"time": time}) for n, time in enumerate(times))
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize(("interval", "cause"), [(1, "frames are 1 s apart"), (40, "milliseconds")])
def test_unscorable_file_reports_cause(tmp_path, small_checkpoint_path, interval, cause):
    path = write_frames(tmp_path / "a.jsonl", [n * interval for n in range(9)])
    assert cause in run_cli("score", path, "--checkpoint", small_checkpoint_path).stderr


def test_file_with_stuck_time_keeps_all_frames(tmp_path, caplog):
    [clip] = read_clips(write_frames(tmp_path / "a.jsonl", [7] * 9))
    assert clip.times == pytest.approx([7 + n / 25 for n in range(9)])
    assert "the time is stuck in 8 frames" in caplog.text
