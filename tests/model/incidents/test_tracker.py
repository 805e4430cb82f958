import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mocodad.incidents.threshold import AdaptiveThreshold
from mocodad.poses.simulator import simulate
from tests.datasets import make_pose
from tests.model.incidents.helpers import (
    HIGH_SCORE,
    LOW_SCORE,
    THRESHOLD,
    get_incident_changes,
    make_session,
    run_tracker,
)
from tests.scenes import (
    append_missing_poses,
    make_frames,
    simulate_fall_and_recovery,
    simulate_poses,
)

FULL_IMAGE_POLYGON = [[-1e4, -1e4], [1e4, -1e4], [1e4, 1e4], [-1e4, 1e4]]


def replay_scores(scores, fps=25, **options):
    """Call `run_tracker` on one walking person with `scores`, absent where the score is None."""
    presence = np.float32([bool(score) for score in scores])
    poses = simulate_poses(len(scores) / fps, fps=fps) * presence[:, None, None]
    return run_tracker(make_frames(poses, fps=fps), lambda frame: scores[frame.number], **options)


def test_brief_score_drop_does_not_split_incident():
    scores = [LOW_SCORE] * 50 + [HIGH_SCORE] * 30 + [LOW_SCORE] * 20
    scores += [HIGH_SCORE, 0.9, HIGH_SCORE] * 5 + [LOW_SCORE] * 80
    (raised_at, _, started), (ended_at, _, ended) = replay_scores(scores)
    assert (started.kind, started.start.number) == ("unusual", 50)
    assert raised_at == pytest.approx(2.38, abs=0.03)
    assert (ended.peak_score, ended.end.number, ended.end_reason) == (0.9, 114, "recovered")
    assert ended_at == pytest.approx(6.58, abs=0.03)


def test_weak_anomaly_has_longer_detection_latency():
    [(strong_raised_at, *_)] = replay_scores([LOW_SCORE] * 50 + [HIGH_SCORE] * 60)
    [(weak_raised_at, *_)] = replay_scores([LOW_SCORE] * 50 + [0.09] * 60)
    assert (strong_raised_at, weak_raised_at) == pytest.approx((2.38, 2.86), abs=0.03)


def test_incident_ends_as_lost_when_person_leaves():
    *_, (_, _, incident) = replay_scores([HIGH_SCORE] * 30 + [None] * 60)
    assert (incident.end.number, incident.end_reason) == (29, "lost")


def test_evidence_persists_across_missing_detections():
    intermittent_scores = ([HIGH_SCORE] * 3 + [None] * 3) * 4
    assert len(replay_scores([LOW_SCORE] * 25 + intermittent_scores)) == 1


@given(st.sampled_from([2, 5, 10, 15, 25, 60]), st.floats(1, 1e9), st.booleans())
def test_single_outlier_frame_raises_no_incident(fps, score, is_first_frame):
    outlier_scores = [score] * (math.ceil(0.2 * fps) + 1)
    scores = [0.07] * (0 if is_first_frame else 30) + outlier_scores + [0.07] * 30
    assert replay_scores(scores, fps, kinds=["unusual"]) == []


def test_sensitivity_and_pinned_threshold_are_applied():
    rule_sets = {}, {"sensitivity": 2}, {"pinned_threshold": 0.03}
    assert [len(replay_scores([0.06] * 50, **rules)) for rules in rule_sets] == [0, 1, 1]


def test_static_object_affects_neither_incidents_nor_threshold():
    session, rng = make_session(), np.random.default_rng(0)
    poses = (make_pose() + rng.normal(0, (1.5, 1.5, 0), (600, 17, 3))).astype(np.float32)
    poses[np.arange(600) // 75 % 2 == 1] = 0
    frames = make_frames(poses, get_track_id=lambda person, number: str(number // 150))
    assert run_tracker(frames, lambda frame: 20, session) == []
    assert session.threshold == AdaptiveThreshold(THRESHOLD)


def test_camera_pan_is_detected_and_raises_no_incident():
    session = make_session()
    people = [simulate_poses(6, seed=seed) for seed in (1, 2)]
    for poses in people:
        poses[..., 0] += 8 * np.clip(np.arange(150) - 75, 0, 25)[:, None]
    motion_flags = []

    def get_score(frame):
        motion_flags.append(session.camera.is_moving)
        return HIGH_SCORE if 77 <= frame.number < 103 else LOW_SCORE

    assert run_tracker(make_frames(*people), get_score, session) == []
    assert not any(motion_flags[:75])
    assert all(motion_flags[88:100])
    assert not any(motion_flags[120:])


def test_camera_shake_attenuates_scores():
    poses = simulate_poses(6)
    jitter = np.random.default_rng(0).normal(0, (3, 3, 0), (150, 1, 3)).astype(np.float32)

    def get_score(frame):
        return 1.15 * THRESHOLD

    assert get_incident_changes(make_frames(poses), get_score) == [("started", "unusual")]
    assert get_incident_changes(make_frames(poses + jitter), get_score) == []


def test_running_crowd_is_not_camera_motion():
    crowd = [simulate_poses(4, "runs") + np.float32([0, 250 * person, 0]) for person in range(2)]
    assert get_incident_changes(make_frames(*crowd)) == [("started", "running")] * 2


def test_track_id_switch_raises_no_incident():
    poses = simulate_poses(6)
    poses[75:] += np.float32([400, 400, 0])
    assert run_tracker(make_frames(poses)) == []


@pytest.mark.parametrize("fps", [5, 10, 15, 25, 60])
@pytest.mark.parametrize(("action", "kind"), [("falls", "fall"), ("runs", "running")])
def test_action_kind_is_raised_regardless_of_score(fps, action, kind):
    frames = make_frames(simulate_poses(5, action, fps=fps), fps=fps)
    [(raised_at, _, incident)] = run_tracker(frames, lambda _: 0)
    assert incident.kind == kind
    assert 1.2 < incident.start.time <= 2.4 < raised_at < 3.6


def test_fall_upgrades_open_unusual_incident():
    frames = make_frames(simulate_poses(8, "falls", onset=5))
    changes = run_tracker(frames, lambda frame: HIGH_SCORE)
    assert [(change_type, incident.kind) for _, change_type, incident in changes] == [
        ("started", "unusual"),
        ("updated", "fall"),
    ]
    updated_at, *_ = changes[1]
    assert updated_at < 6.3


def test_fall_stays_open_until_recovery():
    frames = make_frames(simulate_fall_and_recovery(seconds_down=20))
    (_, _, started), (ended_at, _, ended) = run_tracker(frames)
    assert (started.kind, ended.end_reason) == ("fall", "recovered")
    assert 23.5 < ended_at < 27


def test_fall_with_lost_track_stays_open_until_timeout():
    frames = make_frames(append_missing_poses(simulate_poses(2.5, "falls"), 40))
    (_, _, started), (ended_at, _, ended) = run_tracker(frames)
    assert (started.kind, ended.end_reason) == ("fall", "lost")
    assert 32.5 < ended_at < 40


@pytest.mark.parametrize("new_track_frames", [(55,), (60, 70), (80, 500)])
def test_fragmented_track_raises_one_fall(new_track_frames):
    poses = simulate_poses(25, "falls")
    for number in new_track_frames:
        gap_length = 203 if number > 200 else 3
        poses[number - gap_length : number] = 0

    def get_track_id(person, number):
        return str(sum(number >= start for start in new_track_frames))

    frames = make_frames(poses, get_track_id=get_track_id)
    changes = get_incident_changes(frames, lambda frame: HIGH_SCORE * (frame.number > 75))
    assert changes == [("started", "fall")]


def test_separate_falls_raise_separate_incidents():
    repeated_fall = np.concatenate([simulate_fall_and_recovery(3), simulate_poses(5, "falls")])
    assert get_incident_changes(make_frames(repeated_fall)) == [
        ("started", "fall"),
        ("ended", "recovered"),
        ("started", "fall"),
    ]
    second_person = simulate_poses(9, "falls", onset=6, seed=7)
    frames = make_frames(simulate_poses(9, "falls"), second_person)
    assert get_incident_changes(frames) == [("started", "fall")] * 2


@pytest.mark.parametrize(("action", "kind"), [("falls", "fall"), ("runs", "running")])
def test_exempt_kind_is_not_raised_as_unusual(action, kind):
    frames = make_frames(simulate_poses(6, action))
    other_kinds = [other for other in ("fall", "fight", "running", "unusual") if other != kind]

    def get_score(frame):
        return HIGH_SCORE if frame.time > 2.1 else LOW_SCORE

    exempt_zone = {"corners": FULL_IMAGE_POLYGON, "exempt": [kind]}
    other_zone = {"corners": FULL_IMAGE_POLYGON, "exempt": other_kinds}
    assert get_incident_changes(frames, get_score, kinds=other_kinds) == []
    assert get_incident_changes(frames, get_score, zones=[exempt_zone]) == []
    assert get_incident_changes(frames, get_score, ignored_zones=[FULL_IMAGE_POLYGON]) == []
    assert get_incident_changes(frames, get_score, zones=[other_zone]) == [("started", kind)]


@pytest.mark.parametrize("seed", range(6))
def test_normal_crowd_raises_no_incident(seed):
    assert run_tracker(simulate(seed, 20, people=10).clip) == []


def test_new_track_does_not_end_occluded_fall():
    falling_poses = simulate_poses(4, "falls", seed=1)
    walking_poses = np.concatenate([np.zeros((110, 17, 3), np.float32), simulate_poses(4)])
    walking_poses[110:] += falling_poses[-1].mean(axis=0) - walking_poses[110].mean(axis=0)
    assert get_incident_changes(make_frames(falling_poses, walking_poses)) == [("started", "fall")]


@pytest.mark.parametrize(
    ("action", "expected"), [("falls", []), ("runs", [("ended", "restarted")])]
)
def test_stream_pause_ends_all_incidents_except_falls(action, expected):
    frames = make_frames(simulate_poses(9, action))
    assert get_incident_changes(frames[:110] + frames[200:205])[1:] == expected


def test_restart_ends_all_incidents():
    session = make_session()
    run_tracker(make_frames(simulate_poses(4, "falls")), session=session)
    [(change_type, incident, _)] = session.restart_people()
    assert (change_type, incident.end_reason) == ("ended", "restarted")


def test_tracker_state_is_bounded_under_track_id_churn():
    session, poses = make_session(), simulate_poses(20)
    poses[..., 0] += 500 * np.arange(500)[:, None]
    frames = make_frames(poses, get_track_id=lambda _, number: str(number))
    assert run_tracker(frames, session=session) == []
    assert len(session.table.people.get_rows(session.slot)[0]) <= 51
    assert len(session.table.poses.get_rows(session.slot)[0]) <= 126
    assert len(session.stream.track_keys) <= 126 + 25


def test_sensitivity_moves_named_kinds():
    frames = make_frames(simulate_poses(6, "runs"))
    raised_times = [
        min((time for time, *_ in run_tracker(frames, lambda _: 0, sensitivity=value)), default=99)
        for value in (0.1, 1, 4)
    ]
    assert raised_times == sorted(raised_times, reverse=True)
    assert raised_times[0] > raised_times[2]
