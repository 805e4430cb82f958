import pytest
from hypothesis import given
from hypothesis import strategies as st

from mocodad.incidents.session import ModelSpec, replay_frames
from mocodad.incidents.threshold import AdaptiveThreshold, is_high_score, record_frame
from tests.model.incidents.helpers import make_session
from tests.scenes import make_frames, simulate_poses


def adapt_threshold(threshold, score, hours):
    for _ in range(round(60 * hours)):
        record_frame(threshold, is_high_score(threshold, score), 60)
    return threshold.value


def test_threshold_rises_to_double_and_decays():
    threshold = AdaptiveThreshold(1)
    phases = (5, 0.4), (5, 0.6), (5, 24), (0.1, 24)
    values = [adapt_threshold(threshold, score, hours) for score, hours in phases]
    assert values == pytest.approx([1, 1.05**2, 2, 1])


@given(st.lists(st.floats(0, 1e9), max_size=200))
def test_threshold_stays_within_bounds(scores):
    threshold = AdaptiveThreshold(0.1)
    assert all(0.1 <= adapt_threshold(threshold, score, 0.5) <= 0.2 for score in [0, *scores])


def test_threshold_is_frozen_during_open_incident():
    model = ModelSpec("m", 25, 0.1)
    session = make_session(model)
    replay_frames(
        model,
        [
            (session, frame, {"a": 5 * (frame.time > 2)})
            for frame in make_frames(simulate_poses(20))
        ],
    )
    assert len(session.incidents) == 1
    assert 1 < session.threshold.seconds < 2.5
