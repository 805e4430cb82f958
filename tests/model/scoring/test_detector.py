from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from mocodad.checkpoint.contents import Checkpoint
from mocodad.errors import MocodadError
from mocodad.poses.readers import read_clips
from mocodad.poses.simulator import simulate
from mocodad.poses.windows import Batch, find_windows
from mocodad.sampling.fidelity import compute_rank_correlation
from mocodad.scoring.detector import Detector
from mocodad.scoring.devices import has_fast_bfloat16, select_device


@pytest.fixture(scope="module")
def walking_windows():
    return find_windows(simulate(seed=5, seconds=4, people=4).clip, 25)[::10]


@pytest.mark.parametrize("sampler", ["diffusion", "distilled"])
def test_window_score_is_independent_of_batch(starter, walking_windows, sampler):
    detector = Detector(starter, device="cpu", sampler=sampler)
    expected = [
        detector.score_windows(walking_windows[i : i + 1])[0] for i in range(len(walking_windows))
    ]
    assert detector.score_windows(walking_windows) == pytest.approx(expected, abs=1e-5)


def test_threaded_scoring_matches_serial_and_restores_thread_count(starter, scene):
    detector, windows = Detector(starter, device="cpu"), find_windows(scene.clip, 25)
    original_thread_count = torch.get_num_threads()
    scores = []
    try:
        for thread_count in (1, 2):
            torch.set_num_threads(thread_count)
            scores.append(detector.score_windows(windows))
        with ThreadPoolExecutor() as pool:
            assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(original_thread_count)
    assert len(windows) > 512
    assert scores[1] == pytest.approx(scores[0], abs=1e-5)


def test_starter_ranks_runs_and_falls_above_walks(starter, scene):
    abnormal_keys = {
        (episode.track_id, number) for episode in scene.episodes for number in episode.frames
    }
    windows = find_windows(scene.clip, 25)
    track_ids = np.array(scene.clip.track_ids)[windows.track_indices]
    window_keys = zip(track_ids[::3], windows.last_frame_indices[::3], strict=True)
    labels = [key in abnormal_keys for key in window_keys]
    assert roc_auc_score(labels, Detector(starter).score_windows(windows[::3])) > 0.9


def test_id_depends_on_checkpoint(starter, detector):
    assert Detector(starter).id == Detector.load().id != detector.id
    assert Detector(replace(starter, fps=30)).id != Detector(starter).id


def test_explain_attributes_error_to_displaced_joint(starter, walking_windows):
    batch = walking_windows[:1]
    batch = replace(batch, keypoints=batch.keypoints.copy())
    expected = batch.keypoints[0, 3:, :, :2].copy()
    batch.keypoints[0, 3:, 9, 1] -= 60
    detector = Detector(starter)
    explanation = detector.explain(batch)
    assert explanation.joint_errors.argmax() == 9
    assert np.abs(explanation.future[0] - expected).mean() < 5


@pytest.mark.parametrize("device", ["tpu", "cuda:99"])
def test_unavailable_device_is_rejected(starter, device):
    with pytest.raises(MocodadError, match=device):
        Detector(starter, device=device)


def test_auto_sampler_selects_distilled_with_distinct_id(starter, small_checkpoint_path):
    auto = Detector(starter, device="cpu", sampler="auto")
    diffusion = Detector(starter, device="cpu", sampler="diffusion")
    assert (auto.sampler, diffusion.precision) == ("distilled", "float32")
    assert auto.id != diffusion.id
    with pytest.raises(MocodadError, match="no distilled sampler"):
        Detector.load(small_checkpoint_path, sampler="distilled")


def test_fast_samplers_preserve_score_ranks(starter, datasets_directory):
    clips = read_clips(datasets_directory / "walkway", fps=25, split="validation")
    windows = Batch.concatenate_batches([find_windows(clip, 25)[::100] for clip in clips])
    expected = Detector(starter, sampler="diffusion", precision="float32").score_windows(windows)
    distilled = Detector(starter, sampler="distilled")
    assert compute_rank_correlation(distilled.score_windows(windows), expected) > 0.99
    if has_fast_bfloat16(select_device("auto")):
        bfloat16_detector = Detector(starter, sampler="diffusion", precision="bfloat16")
        assert compute_rank_correlation(bfloat16_detector.score_windows(windows), expected) > 0.999


@pytest.mark.skipif(not has_fast_bfloat16(select_device("cpu")), reason="needs bfloat16")
def test_bfloat16_mismatch_with_reference_model_is_rejected(small_checkpoint_path):
    checkpoint = Checkpoint.load(small_checkpoint_path)
    # Two large offsets that cancel in float32, and mask the signal in bfloat16.
    denoiser = checkpoint.network.denoiser
    denoiser.down_17[1].shift.bias.data += 300
    denoiser.shrink_to_12.linear.bias.data -= 300 * denoiser.shrink_to_12.linear.weight.data.sum(1)
    denoiser.grow_to_17.norm.bias.data -= 300
    with pytest.raises(MocodadError, match="differ from the float32 reference model"):
        Detector(checkpoint, device="cpu", precision="bfloat16")


def test_unsupported_bfloat16_is_rejected(small_checkpoint_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    with pytest.raises(MocodadError, match="no bfloat16"):
        Detector.load(small_checkpoint_path, device="cpu", precision="bfloat16")
