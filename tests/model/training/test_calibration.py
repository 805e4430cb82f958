from dataclasses import replace

import numpy as np
import pytest

from mocodad.poses.windows import find_windows
from mocodad.training.calibration import find_incident_threshold
from mocodad.training.run import TrainingRun
from tests.datasets import make_clip
from tests.scenes import make_frames, simulate_poses


@pytest.mark.parametrize(
    ("high_windows", "high_score", "expected"),
    [
        pytest.param(slice(0, None, 10), 0.55, 0.1, id="isolated outliers give min_threshold"),
        pytest.param(slice(20, 80), 0.55, 0.6, id="sustained score raises threshold"),
        pytest.param(slice(20, 80), 50, 1.0, id="real event gives max_threshold"),
    ],
)
def test_threshold_is_lowest_without_incidents(high_windows, high_score, expected):
    windows = find_windows(make_clip(make_frames(simulate_poses(4))), 25)
    scores = np.full(len(windows), 0.05)
    scores[high_windows] = high_score
    scored_clips = [(windows, scores.tolist())]
    threshold = find_incident_threshold(scored_clips, 25, 0.1, 1.0, run=TrainingRun())
    assert threshold == pytest.approx(expected)


def test_threshold_search_accepts_repeated_frame_number():
    clip = make_clip(make_frames(simulate_poses(4)))
    is_restarted = np.arange(len(clip.frame_numbers)) >= 50
    clip = replace(
        clip, frame_numbers=clip.frame_numbers - is_restarted, times=clip.times + is_restarted
    )
    windows = find_windows(clip, 25)
    scored_clips = [(windows, [0.05] * len(windows))]
    assert find_incident_threshold(scored_clips, 25, 0.1, 1.0, run=TrainingRun()) == 0.1
