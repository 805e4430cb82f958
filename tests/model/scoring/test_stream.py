from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mocodad.measures.frame_score import FrameScore, compute_frame_scores
from mocodad.poses.timing import DuplicateFrameError
from mocodad.poses.windows import find_windows
from mocodad.scoring.stream import Stream, StreamStep, create_pose_log
from tests.datasets import make_clip, make_frame


def compute_fake_scores(windows):
    """Return pseudo-random scores that depend only on each window's keypoints."""
    return (windows[:].keypoints.sum(axis=(1, 2, 3), dtype=np.float64) % 1).tolist()


POSE_LOG, SLOTS = create_pose_log(), count()


def make_stream(fps):
    POSE_LOG.clear_slot(slot := next(SLOTS))
    return Stream(slot, fps)


def run_step(step):
    results = step.apply_scores(compute_fake_scores(step.build_windows()))
    step.trim_logs()
    return results


def push_frame(stream, frame):
    step = StreamStep(POSE_LOG, 25)
    step.add_frame(stream, frame)
    return run_step(step)[0]


def push_frames(stream, frame_numbers):
    """Return, for each frame number, the numbers of the frames that it finalises."""
    results = [push_frame(stream, make_frame(number)) for number in frame_numbers]
    return [[score.frame for score in result.final_scores] for result in results]


@given(
    st.lists(
        st.tuples(
            st.sampled_from([0.02, 0.04, 0.04, 0.04, 0.0667, 0.1, 0.3, 0.6]),
            st.sampled_from(["abc", "cab", "ab", "abc", "c", ""]),
            st.sampled_from([False, False, True]),
        ),
        min_size=15,
        max_size=60,
    ),
    st.sampled_from([15, 25, 50]),
    st.integers(1, 9),
)
def test_stream_scores_match_clip_scores(frame_specs, fps, frames_per_step):
    frames, time, pose_time = [], 0, 0
    for number, (interval, track_ids, is_repeat) in enumerate(frame_specs):
        time += interval
        pose_time = pose_time if is_repeat else time
        frames.append(replace(make_frame(number, tuple(track_ids), time=pose_time), time=time))
    stream, other_stream, results = make_stream(fps), make_stream(fps), []
    for start in range(0, len(frames), frames_per_step):
        step = StreamStep(POSE_LOG, fps)
        for frame in frames[start : start + frames_per_step]:
            step.add_frame(stream, frame)
            step.add_frame(other_stream, make_frame(frame.number, ("c", "a")))
        results += run_step(step)[::2]
    live_scores = [FrameScore(result.frame.number, result.live_scores) for result in results]
    results.append(push_frame(stream, None))
    final_scores = [
        (score.frame, score.actors) for result in results for score in result.final_scores
    ]

    windows = find_windows(make_clip(frames), fps)
    window_scores = compute_fake_scores(windows)
    assert live_scores == compute_frame_scores(windows, window_scores, is_live=True)
    expected = compute_frame_scores(windows, window_scores)
    assert final_scores == [(score.frame, score.actors) for score in expected]


def test_frame_is_final_after_five_frames():
    assert push_frames(make_stream(25), range(8)) == [[]] * 5 + [[0], [1], [2]]


@pytest.mark.parametrize("number", [0, 1000])
def test_time_discontinuity_finalises_frames_and_restarts_tracks(number):
    stream = make_stream(25)
    push_frames(stream, range(10, 18))
    result = push_frame(stream, make_frame(number))
    assert result.warnings == ["tracks_restarted"]
    assert [score.frame for score in result.final_scores] == [13, 14, 15, 16, 17]
    next_results = [push_frame(stream, make_frame(number + offset)) for offset in range(1, 6)]
    assert [len(result.live_scores) for result in next_results] == [0, 0, 0, 0, 1]


def test_duplicate_frame_leaves_state_unchanged():
    stream = make_stream(25)
    push_frames(stream, range(5))
    with pytest.raises(DuplicateFrameError):
        push_frame(stream, make_frame(4, time=0.17))
    assert len(push_frame(stream, make_frame(5)).live_scores) == 1


def test_buffers_are_bounded_under_track_id_churn():
    stream = make_stream(25)
    for number in range(200):
        push_frame(stream, make_frame(number, (str(number),)))
    assert (len(POSE_LOG.get_rows(stream.slot)[0]), stream.open_count) == (126, 5)
