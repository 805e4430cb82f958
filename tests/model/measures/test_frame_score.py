import math

import pytest

from mocodad.measures.frame_score import FrameScore, compute_frame_scores
from mocodad.poses.windows import find_windows
from tests.datasets import make_clip, make_frame


def test_frame_score_matches_equation_10():
    assert FrameScore(0, {"a": 1, "b": 3, "c": 8}).score == pytest.approx(4 + math.log(9 / 2))
    assert FrameScore(0, {"a": 0.3}).score == pytest.approx(0.3)
    assert FrameScore(0).score is None


def test_final_score_is_max_window_and_live_score_is_latest():
    windows = find_windows(make_clip(make_frame(n) for n in range(9)), 25)
    scores = [1, 5, 2, math.nan]
    final = compute_frame_scores(windows, scores)
    live = compute_frame_scores(windows, scores, is_live=True)
    assert [frame.actors.get("a") for frame in final] == [1, 5, 5, 5, 5, 5, 5, 2, None]
    assert [frame.actors.get("a") for frame in live] == [None] * 5 + [1, 5, 2, None]
