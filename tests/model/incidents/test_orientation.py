import numpy as np
import pytest

from tests.model.incidents.helpers import (
    HIGH_SCORE,
    get_incident_changes,
    make_session,
    run_tracker,
)
from tests.scenes import CROSSING_SEED, make_frames, rotate_image, simulate_lying, simulate_poses


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_rotated_camera_is_detected_and_then_raises_only_real_falls(quarter_turns):
    session = make_session()
    frames = make_frames(
        rotate_image(simulate_poses(24, "falls", onset=20, seed=CROSSING_SEED), quarter_turns)
    )
    run_tracker(frames[:200], session=session)
    assert session.camera.quarter_turns == quarter_turns
    [(raised_at, _, incident)] = run_tracker(frames[200:], lambda _: HIGH_SCORE, session)
    assert (incident.kind, raised_at > 20) == ("fall", True)


def test_camera_that_is_turned_back_is_upright_again():
    session, poses = make_session(), simulate_poses(60, seed=CROSSING_SEED)
    poses[:250] = rotate_image(poses[:250], 1)
    run_tracker(make_frames(poses), session=session)
    assert session.camera.quarter_turns == 0


@pytest.mark.parametrize("axis", [0, 1])
def test_person_who_is_dragged_does_not_rotate_camera(axis):
    session, poses = make_session(), simulate_lying(20)
    poses[..., axis] += 2 * np.arange(500)[:, None]
    assert get_incident_changes(make_frames(poses), session=session) == [("started", "fall")]
    assert session.camera.quarter_turns == 0
