import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import spearmanr

from mocodad.sampling.fidelity import Fidelity, compute_rank_correlation


@given(st.lists(st.tuples(st.integers(0, 5), st.floats(0, 1)), max_size=30))
def test_rank_correlation_matches_scipy(pairs):
    first, second = zip(*pairs, (0, 0.5), (5, 0.25), strict=True)
    expected = spearmanr(first, second).statistic
    assert compute_rank_correlation(first, second) == pytest.approx(expected)


def test_degenerate_scores_have_insufficient_fidelity():
    assert compute_rank_correlation([1, 1, 1], [1, 2, 3]) == 0
    assert compute_rank_correlation([1, math.nan], [1, 2]) == 0
    assert not Fidelity(correlation=1, windows=20).is_sufficient
    assert not Fidelity(correlation=0.98, windows=1000).is_sufficient
