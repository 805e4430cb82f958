from dataclasses import replace

import numpy as np
import pytest

from mocodad.measures.compiled_motion import compute_jitters
from mocodad.measures.quality import QualityModel, QualityTerm
from mocodad.measures.scene import EMPTY_SCENE_MODEL
from mocodad.poses.faults import inject_faults
from mocodad.poses.simulator import simulate
from mocodad.poses.windows import Batch, find_windows
from mocodad.scoring.detector import Detector
from mocodad.training.pipeline import fit_motion_score
from mocodad.training.run import TrainingRun
from mocodad.training.windows import WindowPool
from tests.corridor import simulate_corridor_clip


def test_quality_model_removes_size_bias(starter):
    heights = np.geomspace(30, 300, 24)
    clips = [
        simulate_corridor_clip(seed, height=height, noise=2) for seed, height in enumerate(heights)
    ]
    checkpoint = fit_motion_score(starter, clips, WindowPool(clips, 25), 0, TrainingRun())
    checkpoint = replace(checkpoint, scenes=EMPTY_SCENE_MODEL)

    def compute_score_quantile(detector, height):
        test_clips = [simulate_corridor_clip(seed, height=height, noise=2) for seed in (50, 51, 52)]
        batch = Batch.concatenate_batches([find_windows(clip, 25)[:] for clip in test_clips])
        return np.quantile(detector.score_windows(batch), 0.9)

    def compute_small_to_large_ratio(checkpoint):
        detector = Detector(checkpoint, device="cpu")
        return compute_score_quantile(detector, 35) / compute_score_quantile(detector, 250)

    assert compute_small_to_large_ratio(replace(checkpoint, quality=None)) > 3
    assert 1 / 1.5 < compute_small_to_large_ratio(checkpoint) < 1.5


def test_unknown_measure_is_ignored_and_outlier_is_clipped():
    constant = QualityTerm(0, 0, 0)
    model = QualityModel(size=QualityTerm(-2, -3, -1, -0.5), joints=constant, jitter=constant)
    measures = np.float32([[np.nan, -2, -3, -30], [1] * 4, [1] * 4])
    assert model.compute_factors(measures) == pytest.approx([1, 1, np.exp(-0.5), np.exp(-0.5)])


def test_jitter_is_residual_from_constant_acceleration():
    noise = np.random.default_rng(0).normal(0, 0.01, (200, 6, 17, 2)).astype(np.float32)
    trajectory = np.float32(0.1 * np.arange(6) + 0.02 * np.arange(6) ** 2)[:, None, None]
    weights = np.ones((200, 17), np.float32)
    assert compute_jitters(0 * noise + trajectory, weights) == pytest.approx(0, abs=1e-6)
    # Three of six degrees of freedom remain, in each of two coordinates.
    assert compute_jitters(noise + trajectory, weights).mean() == pytest.approx(0.01, rel=0.03)


def test_quality_factors_are_bounded_for_small_training_set(starter, scene):
    rng, clip = np.random.default_rng(0), simulate(seed=0, seconds=8).clip
    batch = find_windows(inject_faults(scene.clip, rng), 25)[:]
    pool = WindowPool([clip, inject_faults(clip, rng)], 25)
    checkpoint = fit_motion_score(starter, [clip], pool, 0, TrainingRun())
    factors = checkpoint.compute_score_factors(batch, checkpoint.normaliser.fit_boxes(batch))
    assert factors.quality.max() < 1.5
