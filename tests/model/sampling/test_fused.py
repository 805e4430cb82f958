"""The Triton kernels. Without a GPU, they run in Triton's interpreter (see `conftest.py`)."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from mocodad.errors import MocodadError
from mocodad.measures.context import measure_windows
from mocodad.poses.faults import inject_faults
from mocodad.poses.sides import swap_sides
from mocodad.poses.windows import find_windows
from mocodad.sampling.diffusion import DiffusionSampler
from mocodad.sampling.folding import fold_module
from mocodad.scoring.detector import Detector
from mocodad.scoring.runner import ModelRunner

pytest.importorskip("triton")

from mocodad.measures.fused_inputs import FusedNormaliser
from mocodad.sampling.fused import FusedDiffusionSampler

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module")
def faulty_batch(scene):
    """Windows with swapped sides, uncertain joints, and joints that are missing throughout."""
    rng = np.random.default_rng(0)
    windows = find_windows(inject_faults(scene.clip, rng), 25)
    batch = windows[rng.choice(len(windows), 24)]
    keypoints = swap_sides(batch.keypoints, rng.random((len(batch), 6, 8)) < 0.2)
    keypoints[..., 2] *= rng.uniform(0.3, 1.2, keypoints.shape[:-1])
    keypoints[rng.random(keypoints.shape[:-1]) < 0.1] = 0
    keypoints[::3, :, 13:] = 0
    return replace(batch, keypoints=keypoints)


@pytest.mark.parametrize("rows_per_latent", [1, 2])
@torch.inference_mode()
def test_fused_sampler_matches_torch_sampler(starter, rows_per_latent):
    denoiser, noise = starter.network.denoiser, starter.noise[:2]
    latent = torch.randn(2, 16, generator=torch.Generator().manual_seed(0))
    expected = DiffusionSampler(fold_module(denoiser), noise, 5).sample_rows(
        latent, rows_per_latent
    )
    sampler = FusedDiffusionSampler(denoiser, noise, 5).to(DEVICE)
    actual = sampler.sample_rows(latent.to(DEVICE), rows_per_latent).cpu()
    assert (actual - expected).norm() < 0.005 * expected.norm()


def test_fused_normaliser_matches_compiled_loops(starter, faulty_batch):
    boxed = starter.normaliser.fit_boxes(faulty_batch)
    normaliser = FusedNormaliser(starter.normaliser).to(DEVICE)
    inputs, measures = normaliser(torch.from_numpy(faulty_batch.keypoints).to(DEVICE))
    expected_inputs = starter.normaliser.standardise_windows(boxed)
    torch.testing.assert_close(inputs.to("cpu"), expected_inputs, atol=1e-3, rtol=1e-4)
    np.testing.assert_allclose(measures.cpu().T, measure_windows(boxed), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("sampler", "precision"), [("distilled", "float32"), ("diffusion", "float16")]
)
def test_triton_runner_scores_match_cpu(starter, faulty_batch, sampler, precision):
    checkpoint = replace(starter, noise=starter.noise[:1]) if sampler == "diffusion" else starter
    runner = ModelRunner(checkpoint, DEVICE, sampler, precision, uses_triton=True)
    expected = Detector(checkpoint, device="cpu", sampler=sampler).score_windows(faulty_batch[:3])
    [scores] = runner.score_tiles(faulty_batch[:3])
    assert scores == pytest.approx(expected, rel=0.005)


@pytest.mark.slow
def test_kernels_compile_for_ampere_hopper_and_blackwell(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    script_path = Path(__file__).with_name("compile_kernels.py")
    output = subprocess.check_output([sys.executable, script_path, "86", "90", "120"])
    # With more shared memory, fewer programs would run at once.
    assert [int(byte_count) <= 2**15 for byte_count in output.split()] == [True] * 3


def test_kernel_that_does_not_compile_falls_back_with_warning(starter, monkeypatch, caplog):
    def fail_compilation(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr("mocodad.scoring.runner.has_triton_support", lambda _: True)
    monkeypatch.setattr(FusedNormaliser, "__init__", fail_compilation)
    assert Detector(starter, device=str(DEVICE)).sampler == "distilled"
    assert "Failed to find C compiler" in caplog.text


def test_float16_on_cpu_is_rejected(starter):
    with pytest.raises(MocodadError, match="float16 needs Triton and a GPU"):
        Detector(starter, device="cpu", sampler="diffusion", precision="float16")
