"""Tests that require a CUDA device."""

import pytest
import torch

from mocodad.checkpoint.recipe import Recipe
from mocodad.errors import MocodadError
from mocodad.poses.simulator import simulate
from mocodad.poses.windows import find_windows
from mocodad.sampling.fidelity import compute_rank_correlation
from mocodad.scoring.detector import Detector
from mocodad.training.pipeline import train_checkpoint

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def windows():
    return find_windows(simulate(seed=2, seconds=12, abnormal=1).clip, 25)[:600]


@pytest.mark.parametrize("sampler", ["diffusion", "distilled"])
def test_cuda_graphs_match_cpu_scores_at_all_batch_sizes(starter, windows, sampler):
    expected = Detector(starter, device="cpu", sampler=sampler).score_windows(windows)
    detector = Detector(starter, device="cuda", sampler=sampler, precision="float32")
    for batch_size in (600, 1, 3, 16, 100):
        assert detector.score_windows(windows[:batch_size]) == pytest.approx(
            expected[:batch_size], abs=1e-4
        )


def test_default_gpu_model_id_matches_cpu(starter):
    detector = Detector(starter)
    assert (detector.device.type, detector.id) == ("cuda", Detector(starter, device="cpu").id)


def test_auto_precision_preserves_diffusion_ranks(starter, windows):
    auto_scores, float32_scores = (
        Detector(starter, sampler="diffusion", precision=precision).score_windows(windows)
        for precision in ("auto", "float32")
    )
    assert compute_rank_correlation(auto_scores, float32_scores) >= 0.999


def test_gpu_out_of_memory_raises_mocodad_error(starter):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-4)
    try:
        with pytest.raises(MocodadError, match="out of memory"):
            Detector(starter, device="cuda", sampler="diffusion")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_gpu_trained_checkpoint_runs_on_cpu(scene, windows):
    checkpoint = train_checkpoint(
        [scene.clip], Recipe(steps=20), fps=25, distil_steps=3000, device="cuda"
    )
    assert min(Detector(checkpoint, device="cpu", sampler="distilled").score_windows(windows)) > 0
