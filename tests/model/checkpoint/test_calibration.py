import numpy as np
import pytest

from mocodad.checkpoint.calibration import Calibration
from mocodad.errors import MocodadError
from mocodad.poses.windows import find_windows
from tests.datasets import make_clip, make_frame


def make_calibration(frame_count):
    windows = find_windows(make_clip(make_frame(number) for number in range(frame_count + 5)), 25)
    scores = np.random.default_rng(0).permutation(frame_count) / frame_count
    return Calibration.from_scores([(windows, scores.tolist())])


def test_thresholds_match_score_quantiles():
    calibration = make_calibration(1000)
    assert calibration.threshold(0.1, "live") == pytest.approx(0.9, abs=0.002)
    assert calibration.threshold(0.03, "window") == pytest.approx(0.97, abs=0.006)
    # A final score is the maximum of six window scores.
    assert calibration.threshold(0.2) == pytest.approx(0.8 ** (1 / 6), abs=0.01)


def test_rate_below_calibrated_range_is_rejected():
    assert make_calibration(4) is None
    with pytest.raises(MocodadError, match=r"from 0\.05 to 0\.5"):
        make_calibration(100).threshold(0.01)
