from dataclasses import replace

import numpy as np
import pytest

from mocodad.checkpoint.contents import Checkpoint
from mocodad.poses.simulator import simulate
from mocodad.poses.windows import Batch, find_windows
from mocodad.sampling.diffusion import draw_noise
from mocodad.sampling.fidelity import compute_rank_correlation
from mocodad.scoring.detector import Detector
from mocodad.training.distillation import _split_windows, distil_checkpoint
from tests.datasets import run_cli, write_stgnf


@pytest.mark.parametrize("should_disable_bfloat16", [False, True])
@pytest.mark.slow
def test_student_scores_correlate_with_teacher(
    small_checkpoint_path, detector, scene, should_disable_bfloat16, monkeypatch
):
    if should_disable_bfloat16:
        monkeypatch.setattr("torch.cpu.get_capabilities", dict)
    teacher = Checkpoint.load(small_checkpoint_path)
    student = distil_checkpoint(teacher, [simulate(seed=7, seconds=20).clip], steps=400)
    windows = find_windows(scene.clip, 25)
    scores = Detector(student, sampler="distilled").score_windows(windows)
    assert compute_rank_correlation(scores, detector.score_windows(windows)) > 0.9
    assert student.fidelity.correlation > 0.8
    assert student.fidelity.windows >= 100


@pytest.mark.parametrize("window_count", [32, 33, 399, 2500, 50_000])
def test_held_out_windows_are_disjoint_from_training_windows(window_count):
    batch = Batch.from_camera(np.arange(window_count, dtype=np.float32))
    train_batch, held_out_batch = _split_windows(batch, seed=0)
    train_ids, held_out_ids = set(train_batch.keypoints), set(held_out_batch.keypoints)
    assert not train_ids & held_out_ids
    assert len(train_ids) >= 0.45 * window_count
    assert min(window_count // 3, 150) <= len(held_out_ids) <= 1000


def test_distil_enables_clamp_recalibrates_and_skips_low_fidelity_sampler(
    small_checkpoint_path, scene, tmp_path
):
    checkpoint, path = Checkpoint.load(small_checkpoint_path), tmp_path / "model.safetensors"
    replace(checkpoint, recipe=checkpoint.recipe.model_copy(update={"clamp": 0.0})).save(path)
    data_path = write_stgnf(tmp_path, scene.clip)
    result = run_cli("distil", data_path, "--checkpoint", path, "-o", path, "--steps", 2)
    assert "Turning on the clamp" in result.stderr
    assert "slow sampler" in result.stderr
    assert Checkpoint.load(path).recipe.clamp == 5
    assert Checkpoint.load(path).calibration not in (None, checkpoint.calibration)
    assert "Calibrated on" in result.stderr
    assert Detector.load(path).sampler == "diffusion"
    assert Detector.load(path, sampler="distilled").sampler == "distilled"


def test_low_fidelity_sampler_does_not_overwrite_sufficient_one(starter, tmp_path):
    path = tmp_path / "model"
    starter.save(path)
    data_path = write_stgnf(tmp_path, simulate(seed=0, seconds=1).clip)
    result = run_cli("distil", data_path, "--checkpoint", path, "-o", path, "--steps", 2)
    assert (result.exit_code, Checkpoint.load(path).checksum) == (1, starter.checksum)
    assert "more footage" in result.stderr


@pytest.mark.slow
def test_train_retries_distillation_on_low_fidelity(tmp_path, monkeypatch):
    monkeypatch.setattr("mocodad.training.pipeline.draw_noise", lambda seed: draw_noise(seed, 2))
    monkeypatch.setattr("mocodad.training.distillation.DISTILLATION_STEPS", 300)
    # The prototypes alone give about 0.99 for a barely trained network, and 300 steps give 0.9996.
    monkeypatch.setattr("mocodad.sampling.fidelity.MIN_CORRELATION", 0.998)
    data_path, path = write_stgnf(tmp_path, simulate(seed=0, seconds=8).clip), tmp_path / "model"
    result = run_cli("train", data_path, "-o", path, "--steps", 2, "--distil-steps", 1)
    assert "retrying distillation with 300 steps" in result.stderr
    assert Checkpoint.load(path).has_fast_sampler


def test_diffusion_scoring_prints_warning_and_progress(
    small_checkpoint_path, scene, tmp_path, monkeypatch
):
    monkeypatch.setattr("mocodad.cli.terminal._PROGRESS_INTERVAL_SECONDS", 0)
    data_path = write_stgnf(tmp_path, scene.clip)
    result = run_cli("evaluate", data_path, "--checkpoint", small_checkpoint_path)
    assert "only the slow sampler" in result.stderr
    assert "Scoring windows: 4 of " in result.stderr
