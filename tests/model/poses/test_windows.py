from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mocodad.poses.sides import swap_sides
from mocodad.poses.windows import find_windows
from tests.datasets import make_clip, make_frame, make_pose


def get_window_bounds(frames, fps=25):
    """Return the first and last frame number of each window."""
    clip = make_clip(frames)
    windows = find_windows(clip, fps)
    first_numbers = clip.frame_numbers[windows.first_frame_indices]
    last_numbers = clip.frame_numbers[windows.last_frame_indices]
    return list(zip(first_numbers, last_numbers, strict=True))


def test_window_at_checkpoint_fps_is_not_resampled():
    frames = [make_frame(number) for number in range(100, 108)]
    assert get_window_bounds(frames) == [(100, 105), (101, 106), (102, 107)]
    expected = np.concatenate([frame.keypoints for frame in frames[1:7]])
    assert np.array_equal(find_windows(make_clip(frames), 25)[:].keypoints[1], expected)


def test_short_gap_is_interpolated():
    frames = [make_frame(n, ("a",) if n in (1, 2, 3, 7, 8, 9) else ()) for n in range(1, 10)]
    assert get_window_bounds(frames) == [(2, 7), (3, 8), (7, 9)]
    expected = np.stack([make_pose(n / 25) for n in range(2, 8)])
    np.testing.assert_allclose(find_windows(make_clip(frames), 25)[:].keypoints[0], expected, 1e-5)


def test_long_gap_splits_track():
    frames = [make_frame(n, () if 5 < n < 20 else ("a",)) for n in range(26)]
    assert get_window_bounds(frames) == [(0, 5), (20, 25)]


def test_repeated_images_match_lower_fps_windows():
    unique_frames = [make_frame(n) for n in range(0, 30, 5)]
    repeated_frames = [replace(unique_frames[n // 5], number=n, time=n / 25) for n in range(30)]
    expected = find_windows(make_clip(unique_frames), 25)[:].keypoints.repeat(5, axis=0)
    actual = find_windows(make_clip(repeated_frames), 25)[:].keypoints
    np.testing.assert_allclose(actual, expected, 1e-5)


def test_stationary_person_yields_constant_windows():
    frames = [replace(make_frame(min(n, 10)), number=n, time=n / 25) for n in range(40)]
    windows = find_windows(make_clip(frames), 25)[:].keypoints
    assert (len(windows), np.ptp(windows[-15:], axis=1).max()) == (35, 0)


def test_interpolation_corrects_side_swap():
    frames = [make_frame(n) for n in (0, 2, 4, 6)]
    frames[2].keypoints[:] = swap_sides(frames[2].keypoints, np.ones((1, 8), bool))
    [window] = find_windows(make_clip(frames), 25)[:].keypoints
    np.testing.assert_allclose(abs(window[:, 5, 0] - window[:, 6, 0]), 22, 1e-4)


def test_skipped_frame_numbers_do_not_split_track():
    assert get_window_bounds(make_frame(n) for n in (0, 2, 4, 6, 8)) == [(2, 6), (4, 8)]


def test_window_does_not_span_more_than_max_gap():
    assert get_window_bounds(make_frame(n) for n in (0, 13)) == [(13, 13)]
    assert get_window_bounds(make_frame(n) for n in (0, 14)) == []


def test_window_spans_more_frames_at_higher_fps():
    assert get_window_bounds(make_frame(n, fps=50) for n in range(12)) == [(0, 10), (1, 11)]


@given(st.lists(st.floats(0.01, 0.3), min_size=25, max_size=40), st.sampled_from([10, 25, 30]))
def test_constant_velocity_is_interpolated_exactly(intervals, fps):
    times = np.cumsum(intervals)
    windows = find_windows(make_clip(make_frame(n, time=t) for n, t in enumerate(times)), fps)
    assert len(windows) == (times - times[0] >= 5 / fps - 1e-4).sum()
    for last_index, keypoints in zip(windows.last_frame_indices, windows[:].keypoints, strict=True):
        expected = np.stack([make_pose(times[last_index] - lag / fps) for lag in range(5, -1, -1)])
        np.testing.assert_allclose(keypoints, expected, atol=0.01)


def test_missing_joint_is_not_interpolated():
    frames = [make_frame(n) for n in (0, 2, 4, 6)]
    frames[2].keypoints[0, 9] = 0
    [window] = find_windows(make_clip(frames), 25)[:].keypoints
    assert (window[:, 9] != 0).any(axis=1).tolist() == [True, True, False, False, False, True]
