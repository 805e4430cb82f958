import weakref
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mocodad.poses.clip import Clip
from mocodad.poses.simulator import simulate
from mocodad.poses.windows import Batch, find_windows
from mocodad.training.dataset import build_dataset
from mocodad.training.subsampling import subsample_clips
from mocodad.training.windows import WindowPool, split_clips
from tests.datasets import make_pose


def make_static_clip(name, frame_count, fps=25):
    """Return a clip of one person, whose nose has x equal to the frame number plus 1."""
    frame_numbers = np.arange(frame_count)
    poses = np.repeat(make_pose()[None], frame_count, axis=0)
    poses[:, 0, 0] = frame_numbers + 1
    return Clip.from_tracks(name, [("a", frame_numbers, poses)], frame_numbers, fps)


def get_nose_x(clip, fps=25):
    """Return the nose's x (windows, 6) in each window of `clip`."""
    return find_windows(clip, fps)[:].keypoints[:, :, 0, 0]


def test_pool_matches_clip_windows():
    clips = [simulate(seed, seconds=3, fps=fps).clip for seed, fps in enumerate((25, 10, 30))]
    expected = Batch.concatenate_batches([find_windows(clip, 25)[:] for clip in clips])
    actual = WindowPool(clips, 25).sample_windows(10**9)
    np.testing.assert_array_equal(actual.keypoints, expected.keypoints)


@given(st.lists(st.sampled_from([True] * 7 + [False]), min_size=60, max_size=60))
def test_windows_exclude_filtered_poses(mask):
    clip, mask = make_static_clip("a", 60), np.array(mask)
    clip.keypoints[~mask, 0, 0] = 99
    assert get_nose_x(clip.filter_poses(mask)).max(initial=0) <= 60


@pytest.mark.parametrize("seed", range(5))
def test_split_holds_out_whole_clips_of_multi_clip_cameras(seed):
    names = ["door", "till", *(f"yard-{index}" for index in range(18))]
    clips = [make_static_clip(name, 105) for name in names]
    train_clips, held_out_clips, is_split_by_clip = split_clips(clips, 25, seed)
    assert is_split_by_clip
    assert [clip.camera for clip in held_out_clips] == ["yard", "yard"]
    assert {*train_clips, *held_out_clips} == {*clips}
    assert len(train_clips) == 18


@pytest.mark.parametrize("hour_count", [1, 3])
def test_split_trains_on_all_declared_cameras_and_false_alarms(hour_count):
    names = [f"{camera}-{hour}" for camera in "abcdefghij" for hour in range(hour_count)]
    clips = [replace(make_static_clip(name, 205), declared_camera=name[0]) for name in names]
    false_alarms = [
        replace(make_static_clip(f"incident-{index}f", 50), declared_camera="a")
        for index in range(20)
    ]
    train_clips, held_out_clips, is_split_by_clip = split_clips(clips + false_alarms, 25, seed=0)
    assert {clip.camera for clip in train_clips if clip not in false_alarms} == {*"abcdefghij"}
    assert {*false_alarms} <= {*train_clips}
    assert is_split_by_clip == (hour_count > 1)
    assert held_out_clips


def test_split_holds_out_end_of_single_clip():
    clip = make_static_clip("a", 1005)
    [train_clip], [held_out_clip], is_split_by_clip = split_clips([clip], 25, seed=0)
    assert not is_split_by_clip
    assert len(get_nose_x(held_out_clip)) == 100
    assert get_nose_x(train_clip).max() < get_nose_x(held_out_clip).min()


def test_subsampling_is_even_across_cameras_and_hours():
    frames_per_hour = 3600 * 2
    clips = [
        make_static_clip("busy-1", 3 * frames_per_hour, fps=2),
        *(make_static_clip(f"hourly-{index}", frames_per_hour, fps=2) for index in range(6)),
        make_static_clip("quiet-1", 400, fps=2),
    ]
    sampled_clips = subsample_clips(iter(clips), 2800, seed=0)
    pose_counts = Counter(
        (clip.name, time // 3600)
        for clip in sampled_clips
        for time in clip.times[clip.frame_indices].tolist()
    )
    assert sorted(pose_counts.values()) == [200] * 6 + [400] * 4
    assert sum(len(get_nose_x(clip, 2)) for clip in sampled_clips) > 0.7 * 2800


def test_subsampling_releases_input_clips():
    live_arrays, live_counts = weakref.WeakValueDictionary(), []

    def generate_clips():
        for index in range(200):
            clip = make_static_clip(f"lobby-{index}", 1000)
            live_arrays[index] = clip.keypoints
            live_counts.append(len(live_arrays))
            yield clip

    sampled_clips = subsample_clips(generate_clips(), 3000, seed=0)
    assert sum(len(clip.keypoints) for clip in sampled_clips) == 3000
    assert max(live_counts) <= 8


def test_summary_lists_every_skip_reason():
    clips = [
        replace(make_static_clip("long", 1000), unusable_count=7),
        make_static_clip("short", 4),
    ]
    dataset = build_dataset(
        clips, get_abnormal_mask=lambda clip: clip.frame_numbers >= 900, max_poses=500
    )
    assert list(dataset.format_summary()) == [
        "Read 2 clips at 25 fps: 2 tracks and 1,011 poses",
        "Skipped 7 poses with under 5 joints, or all at one point",
        "Skipped 100 poses in labelled intervals",
        "Skipped 4 poses in track segments shorter than 0.2 s",
        "Skipped 400 poses over --max-poses, evenly across cameras and hours",
        "Skipped 1 clip with no window: short",
    ]
    assert get_nose_x(dataset.clips[0]).max() <= 900
