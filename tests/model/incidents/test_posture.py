"""People on the floor: who raises a fall, and what ends it."""

from dataclasses import replace

import numpy as np
import pytest

from mocodad.poses.readers import read_clips
from tests.model.incidents.helpers import HIGH_SCORE, LOW_SCORE, get_incident_changes, run_tracker
from tests.scenes import (
    CROSSING_SEED,
    append_missing_poses,
    make_frames,
    simulate_fall_and_recovery,
    simulate_lying,
    simulate_poses,
)


def shift_to(poses, reference_pose):
    """Move `poses` so that the first has the centre of `reference_pose`."""
    return poses + (reference_pose - poses[0]).mean(axis=0)


@pytest.mark.parametrize("fps", [5, 25])
def test_person_found_on_floor_raises_fall(fps):
    [(raised_at, _, incident)] = run_tracker(make_frames(simulate_lying(20, fps), fps=fps))
    assert (incident.kind, incident.onset_seen) == ("fall", False)
    assert 4 <= raised_at <= 5.5
    assert 0.75 < incident.confidence <= 1


def test_observed_fall_has_onset_and_confidence():
    [(_, _, incident)] = run_tracker(make_frames(simulate_poses(12, "falls")))
    assert (incident.kind, incident.onset_seen, incident.confidence > 0.5) == ("fall", True, True)


def test_brief_time_on_floor_raises_nothing():
    getting_up = simulate_fall_and_recovery(seconds_down=4)[-150:]  # It lies for 2 s at first.
    assert run_tracker(make_frames(getting_up)) == []


def test_slow_descent_raises_fall():
    poses = simulate_poses(
        3, "falls", onset=0.5, fps=250, seed=CROSSING_SEED
    )  # Ten times too slow at 25 fps.
    assert get_incident_changes(make_frames(poses)) == [("started", "fall")]


def test_person_lost_on_floor_is_still_down():
    frames = make_frames(append_missing_poses(simulate_lying(2.5), 5))
    assert get_incident_changes(frames) == [("started", "fall")]


def test_leaving_exempt_zone_on_floor_raises_fall():
    poses = simulate_lying(20)
    poses[250:, :, 1] += np.minimum(np.arange(250), 100)[:, None]
    bottom = float(poses[0, :, 1].max()) + 50
    zone = {
        "corners": [[-1e4, -1e4], [1e4, -1e4], [1e4, bottom], [-1e4, bottom]],
        "exempt": ["fall"],
    }
    [(raised_at, _, incident)] = run_tracker(make_frames(poses), zones=[zone])
    assert (incident.kind, 12 < raised_at < 18) == ("fall", True)


def test_unusual_incident_stays_open_while_person_lies_still():
    poses = simulate_lying(8)
    poses[5:, [9, 10], 1] -= 25  # A still object is never unusual.
    frames = make_frames(poses)
    changes = get_incident_changes(
        frames, lambda frame: HIGH_SCORE if frame.time < 1.2 else LOW_SCORE
    )
    assert changes == [("started", "unusual"), ("updated", "fall")]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("does_carer_take_track_id", [True, False])
def test_carer_who_hides_fallen_person_does_not_end_fall(seed, does_carer_take_track_id):
    poses = simulate_poses(20, "falls", seed=seed)
    poses[100:] = poses[100]  # The simulator's people keep turning slowly on the floor.
    poses[200:260] = shift_to(simulate_poses(1, seed=seed + 9)[:1], poses[200])

    def get_track_id(_, number):
        return "a" if does_carer_take_track_id else str((number >= 200) + (number >= 260))

    assert get_incident_changes(make_frames(poses, get_track_id=get_track_id)) == [
        ("started", "fall")
    ]


def test_person_who_gets_up_after_being_hidden_recovers():
    poses = simulate_fall_and_recovery(seconds_down=15)
    poses[75:440] = poses[440]
    poses[200:260] = shift_to(simulate_poses(1, seed=9)[:1], poses[200])
    assert get_incident_changes(make_frames(poses)) == [("started", "fall"), ("ended", "recovered")]


@pytest.mark.parametrize("name", ["subject1-adl-02", "subject1-adl-03"])
def test_lying_down_on_bed_raises_no_fall_even_after_track_is_lost(datasets_directory, name):
    [clip] = read_clips(datasets_directory / "rooms/gmdcsa24/poses" / f"{name}.jsonl", axes="xy")
    frames = list(clip)
    last_frame = next(frame for frame in reversed(frames) if frame.track_ids)
    for number in range(len(frames), 1000):
        frame = replace(last_frame, number=number, time=number / clip.fps)
        if 300 < number < 700:
            frame = replace(frame, track_ids=(), keypoints=frame.keypoints[:0])
        elif number >= 700:
            frame = replace(frame, track_ids=tuple(f"new-{id_}" for id_ in frame.track_ids))
        frames.append(frame)
    assert get_incident_changes(frames) == []


def test_second_person_who_falls_where_first_was_lost_is_new_incident():
    poses = simulate_poses(4, "falls", seed=CROSSING_SEED)
    frames = make_frames(poses, np.concatenate([np.zeros((150, 17, 3), np.float32), poses]))
    assert get_incident_changes(frames) == [("started", "fall")] * 2
