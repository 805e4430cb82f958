import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mocodad.poses.cleaning import clean_poses
from mocodad.poses.skeleton import PoseError
from tests.datasets import make_pose

NAN = float("nan")


@pytest.mark.parametrize(
    "joint", [(0, 0, 0.45), (-1, -1, 0.9), (NAN, 5, 1), (5, NAN, 1), (310, 320, 0.01)]
)
def test_missing_joint_is_zeroed(joint):
    raw_pose = make_pose()
    raw_pose[3] = joint
    [keypoints], [is_usable] = clean_poses(raw_pose[None], None)
    assert is_usable
    assert keypoints[3].tolist() == [0, 0, 0]
    assert np.array_equal(np.delete(keypoints, 3, 0), np.delete(raw_pose, 3, 0))


@pytest.mark.parametrize(
    ("joint", "expected"),
    [((-20, 9000, 1.11), (-20, 9000, 1.11)), ((0, 30, 1), (0, 30, 1)), ((9, 9, NAN), (9, 9, 1))],
)
def test_out_of_range_joint_is_kept(joint, expected):
    raw_pose = make_pose()
    raw_pose[3] = joint
    assert clean_poses(raw_pose[None], None)[0][0, 3] == pytest.approx(expected)


def test_sparse_or_degenerate_pose_is_unusable():
    sparse, degenerate, legless = make_pose(), make_pose(), make_pose()
    sparse[4:], degenerate[:, :2], legless[11:] = 0, 250, 0
    assert clean_poses(np.stack([sparse, degenerate, legless, 0 * sparse]), None)[1].tolist() == [
        0,
        0,
        1,
        0,
    ]


def test_normalised_coordinates_require_image_size():
    raw_poses = np.stack([make_pose(), make_pose() / np.float32([1280, 720, 1])])
    assert clean_poses(raw_poses, (1280, 720))[0][1] == pytest.approx(make_pose())
    with pytest.raises(PoseError, match="width and height") as error:
        clean_poses(raw_poses, None)
    assert error.value.index == 1


@pytest.mark.parametrize("value", [1e7, -np.inf])
def test_huge_coordinate_is_rejected(value):
    raw_pose = make_pose()
    raw_pose[0, 0] = value
    with pytest.raises(PoseError, match="within"):
        clean_poses(raw_pose[None], None)


@pytest.mark.parametrize("size", [None, (1280, 370)])
@pytest.mark.parametrize(("axis", "sign", "border"), [(1, 1, 370), (1, -1, 315), (0, 1, 308)])
def test_joints_clamped_to_border_are_missing(size, axis, sign, border):
    clamped, expected = make_pose(), make_pose()
    is_outside = sign * clamped[:, axis] > sign * border
    clamped[is_outside, axis], clamped[is_outside, 2], expected[is_outside] = border, 0.55, 0
    assert np.array_equal(clean_poses(clamped[None], size)[0][0], expected)


def test_low_confidence_joint_on_declared_border_is_missing():
    raw_pose = make_pose()
    raw_pose[15] = 304, 720, 0.55
    assert [clean_poses(raw_pose[None], size)[0][0, 15, 2] > 0 for size in ((1280, 720), None)] == [
        0,
        1,
    ]


@given(st.integers(0, 10**6))
def test_clean_poses_is_idempotent(seed):
    rng = np.random.default_rng(seed)
    raw_poses = (rng.integers(0, 7, (20, 17, 3)) * [10, 10, 0.15]).astype(np.float32)
    cleaned, is_usable = clean_poses(raw_poses, (60, 60))
    assert np.array_equal(clean_poses(cleaned[is_usable], (60, 60))[0], cleaned[is_usable])
