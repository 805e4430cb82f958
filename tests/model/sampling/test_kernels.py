import pytest
import torch

from mocodad.poses.windows import find_windows
from mocodad.sampling import kernels
from mocodad.scoring.detector import Detector


def test_scores_match_without_onednn(starter, scene, monkeypatch):
    detector, windows = Detector(starter, device="cpu"), find_windows(scene.clip, 25)
    expected = detector.score_windows(windows)
    monkeypatch.setattr(kernels, "_HAS_ONEDNN", False)
    assert detector.score_windows(windows) == pytest.approx(expected, abs=1e-5)


class _IncompatibleOperator:
    def default(self, x, *_):
        return x


@pytest.mark.parametrize("operator", [None, _IncompatibleOperator()])
def test_probe_rejects_missing_or_incompatible_operator(operator, monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", operator, raising=False)
    assert not kernels._probe_onednn()
