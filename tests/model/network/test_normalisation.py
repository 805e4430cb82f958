import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mocodad.network.normalisation import Normaliser
from mocodad.poses.windows import Batch, find_windows
from tests.datasets import make_pose

UNSCALED_NORMALISER = Normaliser(
    "window", np.zeros((17, 2), np.float32), np.ones((17, 2), np.float32)
)


def normalise_keypoints(keypoints, normaliser=UNSCALED_NORMALISER):
    return normaliser.normalise_batch(Batch.from_camera(np.float32(keypoints)[None]))


def make_moving_poses(speed=1):
    return np.stack([make_pose(speed * index / 25) for index in range(6)])


@given(st.floats(0.2, 8), st.floats(-500, 2000))
def test_normalisation_is_invariant_to_shift_and_scale(scale, shift):
    transformed = make_moving_poses() * (scale, scale, 1) + (shift, shift, 0)
    actual, _ = normalise_keypoints(transformed)
    expected, _ = normalise_keypoints(make_moving_poses())
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_only_window_normalisation_preserves_displacement():
    def measure_displacement(normaliser):
        [window], _ = normalise_keypoints(make_moving_poses(speed=5), normaliser)
        return (window[-1] - window[0])[:, 0].mean().item()

    assert measure_displacement(UNSCALED_NORMALISER) == pytest.approx(0.5, abs=1e-3)
    frame_normaliser = Normaliser("frame", UNSCALED_NORMALISER.centre, UNSCALED_NORMALISER.spread)
    assert measure_displacement(frame_normaliser) == pytest.approx(0, abs=1e-3)


def test_missing_joint_is_imputed_with_zero_weight():
    keypoints_with_gaps = make_moving_poses()
    keypoints_with_gaps[[1, 4], 15] = 0
    windows, [weights] = normalise_keypoints(keypoints_with_gaps)
    np.testing.assert_allclose(windows, normalise_keypoints(make_moving_poses()).windows, atol=1e-4)
    assert torch.argwhere(weights[..., 0] == 0).tolist() == [[1, 15], [4, 15]]


def test_occluded_legs_do_not_shift_other_joints():
    occluded_keypoints = make_moving_poses()
    occluded_keypoints[:, 13:] = 0
    actual, _ = normalise_keypoints(occluded_keypoints)
    expected, _ = normalise_keypoints(make_moving_poses())
    np.testing.assert_allclose(actual[0, :, :13], expected[0, :, :13], atol=1e-4)


@pytest.mark.parametrize("kind", ["window", "frame"])
def test_fitted_normaliser_standardises_and_round_trips(kind, scene):
    batch = find_windows(scene.clip, 25)[:]
    normaliser = Normaliser.from_batch(kind, batch)
    windows, _ = normaliser.normalise_batch(batch)
    low, median, high = np.percentile(windows.numpy(), (10, 50, 90), axis=(0, 1))
    assert (median, high - low) == (pytest.approx(0, abs=0.01), pytest.approx(1, abs=0.01))
    pixels = normaliser.to_pixels(windows, normaliser.fit_boxes(batch))
    assert np.isclose(pixels, batch.keypoints[..., :2], atol=0.01).mean() > 0.995
