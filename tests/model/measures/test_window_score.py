from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mocodad.measures.motion import (
    MotionExtractor,
    expand_prototypes,
    find_nearest_distances,
    find_nearest_indices,
)
from mocodad.poses.faults import inject_faults
from mocodad.poses.simulator import simulate
from mocodad.poses.windows import Batch, find_windows
from mocodad.scoring.detector import Detector
from mocodad.scoring.model import CompiledMotionModel, ScoringModel


@pytest.fixture(scope="module")
def distilled_detector(starter):
    return Detector(starter, device="cpu")


@pytest.fixture(scope="module")
def walking_batch():
    return find_windows(simulate(seed=5, seconds=8, people=4).clip, 25)[::7]


def compute_flagged_fraction(detector, batch):
    threshold = detector.checkpoint.calibration.threshold(0.01, "window")
    return np.mean(np.array(detector.score_windows(batch)) > threshold)


def test_pace_scales_with_square_root_of_speed():
    def compute_pace(speed):
        window = torch.tensor([[[[speed * t, 0.0]] for t in range(6)]])
        return MotionExtractor(torch.ones(1, 2)).compute_actual_motions(window)[0, 1, 0].tolist()

    assert compute_pace(0) == [0, 0]
    assert compute_pace(0.16) == pytest.approx([2 * compute_pace(0.04)[0], 0], rel=0.02)


def test_nearest_prototype_minimises_weighted_distance():
    motions, prototypes = torch.rand(2, 5, 2, 17, 2, generator=torch.manual_seed(0))
    weights, terms = torch.rand(5, 17), expand_prototypes(prototypes)
    distances = ((motions[:, None] - prototypes).square().sum(dim=(2, 4)) * weights[:, None]).sum(2)
    torch.testing.assert_close(find_nearest_distances(motions, weights, terms), distances.amin(1))
    assert find_nearest_indices(motions, weights, terms).equal(distances.argmin(1))


@pytest.mark.parametrize("batch_size", [1, 7, 100])
@torch.inference_mode()
def test_compiled_model_matches_torch_model(starter, scene, batch_size):
    batch = find_windows(inject_faults(scene.clip, np.random.default_rng(0)), 25)[::5][:batch_size]
    inputs = starter.normalise_batch(batch)
    expected = ScoringModel(starter, starter.network, "distilled")(*inputs)
    torch.testing.assert_close(CompiledMotionModel(starter, starter.network)(*inputs), expected)


@pytest.mark.parametrize("is_motion_score", [True, False])
def test_joint_errors_sum_to_score(starter, walking_batch, is_motion_score):
    checkpoint = starter if is_motion_score else replace(starter, prototypes=None)
    detector = Detector(checkpoint, device="cpu")
    total = detector.explain(walking_batch).joint_errors.sum(axis=1)
    assert total == pytest.approx(detector.score_windows(walking_batch), abs=1e-5)


@pytest.mark.parametrize("pose_slice", [slice(0, 1), slice(5, 6), slice(2, 5), slice(0, 6)])
@pytest.mark.parametrize("confidence", [0, 0.06, 0.2, 0.35])
def test_missing_or_low_confidence_joint_is_not_anomalous(
    distilled_detector, walking_batch, pose_slice, confidence
):
    clean_scores = np.array(distilled_detector.score_windows(walking_batch))
    for joint in range(17):
        keypoints = walking_batch.keypoints.copy()
        keypoints[:, pose_slice, joint] += (300, -200, 0)
        keypoints[:, pose_slice, joint, 2] = confidence
        corrupted_batch = replace(walking_batch, keypoints=keypoints * (keypoints[..., 2:] > 0))
        assert np.median(distilled_detector.score_windows(corrupted_batch) / clean_scores) < 1.3
        assert compute_flagged_fraction(distilled_detector, corrupted_batch) == 0


def test_occluded_legs_preserve_anomaly_separation(distilled_detector, walking_batch, scene):
    def mask_legs(batch):
        return replace(batch, keypoints=batch.keypoints * (np.arange(17) < 13)[:, None])

    assert compute_flagged_fraction(distilled_detector, mask_legs(walking_batch)) == 0
    scene_batch = find_windows(scene.clip, 25)[:]
    unmasked_scores = np.array(distilled_detector.score_windows(scene_batch))
    abnormal_batch = scene_batch[unmasked_scores > np.quantile(unmasked_scores, 0.9)]
    masked_scores = distilled_detector.score_windows(mask_legs(abnormal_batch))
    assert np.median(masked_scores) > max(distilled_detector.score_windows(walking_batch))


@given(
    arrays(np.float32, (1, 6, 17, 2), elements=st.floats(-1e6, 1e6, width=32)),
    arrays(np.float32, (1, 6, 17, 1), elements=st.sampled_from([0, 0.0625, 0.5, 1, 2.0**100])),
)
def test_score_is_finite_and_non_negative(distilled_detector, xy, confidence):
    keypoints = np.concatenate([xy * (confidence > 0), confidence], axis=3)
    [score] = distilled_detector.score_windows(Batch.from_camera(keypoints))
    assert 0 <= score < np.inf
