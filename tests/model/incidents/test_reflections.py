import numpy as np
import pytest

from mocodad.poses.sides import swap_sides
from tests.model.incidents.helpers import get_incident_changes
from tests.scenes import make_frames, simulate_lying, simulate_poses


def reflect(poses, *, should_swap_sides):
    """Return a smaller mirror image of `poses`, well to their right."""
    reflected = poses * np.float32([-0.7, 0.7, 1]) + np.float32([3000, 100, 0])
    return swap_sides(reflected, np.full((len(poses), 8), should_swap_sides))


@pytest.mark.parametrize("should_swap_sides", [True, False])
@pytest.mark.parametrize(
    "poses", [simulate_poses(12, "falls"), simulate_lying(12)], ids=["seen", "found"]
)
def test_fall_and_its_reflection_are_one_incident(poses, should_swap_sides):
    frames = make_frames(poses, reflect(poses, should_swap_sides=should_swap_sides))
    assert get_incident_changes(frames) == [("started", "fall")]


def test_two_people_who_fall_in_step_are_two_incidents():
    poses = simulate_poses(12, "falls")
    frames = make_frames(poses, poses + np.float32([0, 400, 0]))
    assert get_incident_changes(frames) == [("started", "fall")] * 2


def test_person_found_later_in_mirrored_pose_is_second_incident():
    poses = simulate_lying(30)
    other_poses = reflect(poses, should_swap_sides=True)
    other_poses[:500] = 0
    assert get_incident_changes(make_frames(poses, other_poses)) == [("started", "fall")] * 2
