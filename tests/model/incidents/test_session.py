import random
from dataclasses import replace
from itertools import batched

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mocodad.incidents.session import ModelSpec, Session, replay_frames
from mocodad.incidents.table import TrackTable
from mocodad.poses.simulator import simulate
from tests.model.incidents.helpers import make_session
from tests.scenes import make_frames, simulate_fall_and_recovery, simulate_poses

MODEL = ModelSpec("first", 25, 0.075)


def get_incident_changes(results):
    updates = [update for result in results for update in result.updates]
    return [
        (update.change_type, update.incident.kind)
        for update in updates
        if update.change_type != "continued"
    ]


def strip_replay_segments(result):
    return [(update.change_type, update.incident) for update in result.updates]


def make_inputs(session, frames):
    """Return inputs for `replay_frames` in which every score is below the threshold."""
    return [(session, frame, dict.fromkeys(frame.track_ids, 0.03)) for frame in frames]


def test_batched_step_matches_separate_steps():
    camera_frames = [
        make_frames(simulate_poses(5, "falls"), simulate_poses(4, "runs", seed=1)),
        make_frames(simulate_poses(1)),
        make_frames(simulate_poses(5, "runs", fps=10), fps=10),
    ]
    expected, batched_inputs, table = [], [], TrackTable()
    for frames in camera_frames:
        expected += replay_frames(MODEL, make_inputs(make_session(MODEL), frames))
        batched_inputs += make_inputs(Session(table, MODEL), frames)
    actual = replay_frames(MODEL, batched_inputs)
    assert list(map(strip_replay_segments, actual)) == list(map(strip_replay_segments, expected))
    assert len(get_incident_changes(actual)) == 3


@pytest.mark.parametrize("fps", [25, 15])
def test_model_change_keeps_fall_open_and_resets_threshold(fps):
    session, frames = make_session(MODEL), make_frames(simulate_fall_and_recovery(3))
    old_results = replay_frames(MODEL, make_inputs(session, frames[:120]))
    new_results = replay_frames(ModelSpec("second", fps, 0.5), make_inputs(session, frames[120:]))
    assert get_incident_changes(old_results) == [("started", "fall")]
    assert get_incident_changes(new_results) == [("ended", "fall")]
    final_scores = new_results[0].stream_result.final_scores
    assert [score.frame for score in final_scores] == list(range(115, 120))
    assert session.threshold.value == 0.5


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.integers(2, 300))
def test_results_do_not_depend_on_step_size(seed, step_size):
    rng, frames = random.Random(seed), []
    for frame in simulate(seed, 12, people=3, abnormal=0.8).clip:
        track_ids = tuple(f"{track_id}-{frame.number // 70}" for track_id in frame.track_ids)
        frames.append(replace(frame, track_ids=track_ids))
    del frames[(start := rng.randrange(300)) : start + rng.choice([0, 20, 150])]
    frames.insert(rng.randrange(len(frames)), None)
    frames += [*frames[:60], None]

    def run_steps(size):
        session, summaries = make_session(MODEL), []
        for chunk in batched(frames, size, strict=False):
            scores = [dict.fromkeys(frame.track_ids if frame else (), 0.1) for frame in chunk]
            inputs = list(zip([session] * len(chunk), chunk, scores, strict=True))
            for scored, updates in replay_frames(MODEL, inputs):
                summaries.append((scored.final_scores, scored.warnings))
                for change_type, incident, segments in updates:
                    numbers = {name: [pose.frame for pose in segments[name]] for name in segments}
                    summaries.append((change_type, incident, numbers))
        return summaries

    assert run_steps(step_size) == run_steps(1)


def test_slot_of_deleted_session_is_reused_without_its_state():
    table, frames = TrackTable(), make_frames(simulate_poses(4, "falls"))
    for _ in range(3):
        results = replay_frames(MODEL, make_inputs(Session(table, MODEL), frames))
        assert get_incident_changes(results) == [("started", "fall")]
    assert len(table.cameras) == 1
