import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from mocodad.evaluation.metrics import compute_roc_metrics, compute_timelines
from mocodad.poses.windows import find_windows
from tests.datasets import make_clip, make_frame


def test_final_scores_include_later_windows():
    windows = find_windows(make_clip(make_frame(n) for n in range(12)), 25)
    labels = np.arange(14) >= 6
    labels[12:] = False
    timelines = compute_timelines([(windows, [1, 1, 1, 1, 1, 1, 9])], [labels])
    assert compute_roc_metrics(timelines["final"], [labels]).auc == 1
    # In live scores, five abnormal frames tie with one of the eight normal ones.
    assert compute_roc_metrics(timelines["live"], [labels]).auc == pytest.approx(1 - 2.5 / 48)


def test_roc_metrics_match_hand_computed_values():
    metrics = compute_roc_metrics([np.arange(8.0)], [np.array([0, 0, 0, 1, 0, 1, 1, 1], bool)])
    assert metrics.auc == 15 / 16
    assert metrics.average_precision == pytest.approx((3 + 4 / 5) / 4)
    assert metrics.equal_error_rate == 0.25
    assert metrics.auc_interval is None


def test_auc_interval_matches_reference_bootstrap():
    rng = np.random.default_rng(0)
    labels = rng.random((12, 300)) < 0.3
    scores = (rng.normal(size=labels.shape) + labels * rng.uniform(0, 3, (12, 1))).clip(min=0)
    reference_aucs = [
        roc_auc_score(labels[clip_indices].ravel(), scores[clip_indices].ravel())
        for clip_indices in rng.integers(12, size=(500, 12))
    ]
    interval = compute_roc_metrics(list(scores), list(labels)).auc_interval
    assert interval == pytest.approx(np.percentile(reference_aucs, (2.5, 97.5)), abs=0.015)
