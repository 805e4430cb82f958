import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mocodad.poses.association import Associator
from mocodad.poses.simulator import simulate_person
from tests.datasets import make_pose

FRAME_RATES = st.sampled_from([5, 10, 15, 25, 60])


def collect_track_ids(people, fps, rng, miss_probability=0.0):
    """Return the set of IDs assigned to each of `people` (frames, 17, 3), shuffled per frame."""
    associator, id_sets = Associator(), [set() for _ in people]
    for number in range(len(people[0])):
        order = rng.permutation(len(people))
        detected = [person for person in order if number < 3 or rng.random() >= miss_probability]
        poses = np.array([people[person][number] for person in detected], np.float32)
        track_ids = associator.assign_ids(number, number / fps, poses.reshape(-1, 17, 3))
        for person, track_id in zip(detected, track_ids, strict=True):
            id_sets[person].add(track_id)
    return id_sets


@given(FRAME_RATES, st.integers(0, 10**6))
def test_crossing_tracks_keep_ids_despite_missed_detections(fps, seed):
    rng, seconds = np.random.default_rng(seed), np.arange(-2 * fps, 2 * fps) / fps
    people = [np.stack([make_pose(speed * t) for t in seconds]) for speed in (1.6, -1.6)]
    people[1][..., :2] += rng.normal((0, 6), 0.7, people[1][..., :2].shape)
    first_ids, second_ids = collect_track_ids(people, fps, rng, miss_probability=0.1)
    assert (len(first_ids), len(second_ids), first_ids == second_ids) == (1, 1, False)


@given(FRAME_RATES, st.sampled_from(["falls", "runs"]), st.integers(0, 10**6))
def test_id_is_stable_during_fall_or_run(fps, action, seed):
    rng = np.random.default_rng(seed)
    poses = simulate_person(rng, np.arange(3 * fps) / fps, action, onset=1)
    assert collect_track_ids([poses], fps, rng, miss_probability=0.2 * (fps > 5)) == [{"f0p0"}]


def test_distant_pose_does_not_reuse_undetected_id():
    associator = Associator()
    for number in range(5):
        associator.assign_ids(number, number / 25, make_pose(number / 25)[None])
    assert associator.assign_ids(10, 0.4, make_pose(5)[None]) == ["f10p0"]
    assert associator.assign_ids(11, 0.44, make_pose(0.44)[None]) == ["f0p0"]
