import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mocodad.poses.sides import match_sides, swap_sides
from tests.datasets import make_pose

WINDOW = np.stack([make_pose(n / 25) for n in range(6)])[None]
PAIRS_BY_PART = {
    "all": range(8),
    "arms": (2, 3, 4),
    "forearms": (3, 4),
    "legs": (5, 6, 7),
    "shins": (6, 7),
}


@given(st.sets(st.integers(0, 5), max_size=2), st.sampled_from(list(PAIRS_BY_PART)))
def test_minority_swaps_are_corrected(pose_indices, part):
    pairs = np.isin(range(6), list(pose_indices))[:, None] & np.isin(range(8), PAIRS_BY_PART[part])
    assert np.array_equal(match_sides(swap_sides(WINDOW, pairs[None])), WINDOW)


def test_crossed_legs_are_unchanged_when_limbs_may_cross():
    pairs = np.zeros((1, 2, 8), bool)
    pairs[0, 1, PAIRS_BY_PART["shins"]] = True
    crossed = swap_sides(WINDOW[:, :2], pairs)
    assert np.array_equal(match_sides(crossed, limbs_may_cross=True), crossed)


def test_unreliable_joint_causes_no_swap():
    window = WINDOW.copy()
    window[0, 2, 5] = 0, 300, 0.2
    assert np.array_equal(match_sides(window), window)
