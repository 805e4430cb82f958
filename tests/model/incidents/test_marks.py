import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.marks import ScoredClip, replay_clip
from mocodad.incidents.marks import Mark
from mocodad.incidents.replay import ReplayPose
from mocodad.incidents.rules import Rules
from mocodad.incidents.session import ModelSpec, replay_frames
from mocodad.poses.readers import read_clips
from tests.model.incidents.helpers import make_session
from tests.scenes import make_frames, simulate_poses


def make_marks(kind, poses):
    replay = [ReplayPose(number, number / 25, None, pose) for number, pose in enumerate(poses)]
    return Mark.from_replay(kind, replay, 10, len(poses))


def detect_kinds(poses, marks, score=0.0):
    model = ModelSpec("", 25, 1)
    session = make_session(model)
    session.marks = marks
    results = replay_frames(model, [(session, frame, {"a": score}) for frame in make_frames(poses)])
    updates = [update for result in results for update in result.updates]
    return [
        update.incident.kind for update in updates if update.change_type in ("started", "updated")
    ]


def test_mark_suppresses_only_matching_kind_and_motion():
    running, walking = simulate_poses(6, "runs", 0)[50:], simulate_poses(4)
    assert detect_kinds(running, make_marks("running", running), score=9) == []
    assert detect_kinds(running, make_marks("unusual", running)) == ["running"]
    assert detect_kinds(running, make_marks("running", walking)) == ["running"]
    assert detect_kinds(walking, make_marks("running", running), score=9) == ["unusual"]


@settings(max_examples=8)
@given(st.integers(0, 100), st.sampled_from(["fall", "fight", "running", "unusual"]))
def test_mark_never_suppresses_fall(seed, kind):
    poses = simulate_poses(4, "falls", seed=seed)
    assert detect_kinds(poses, make_marks(kind, poses)) == detect_kinds(poses, []) == ["fall"]


def test_mark_is_invariant_to_scale_and_translation():
    poses = simulate_poses(4, "runs", 0)
    transformed = poses * np.float32([3, 3, 1]) + np.float32([500, 70, 0])
    assert detect_kinds(transformed, make_marks("running", poses)) == []


@pytest.mark.parametrize("name", ["kick-01-01", "kick-02-09", "kick-03-13"])
def test_fight_mark_suppresses_both_people(datasets_directory, name):
    [clip] = read_clips(datasets_directory / f"real/fights/poses/{name}.jsonl")
    case, model = ScoredClip(clip, [], [{}] * len(clip.frame_numbers)), ModelSpec("", 25, 1)
    incidents, marks = replay_clip(model, case, Rules(), [])
    assert [incident.kind for incident in incidents] == ["fight"]
    remaining_incidents, _ = replay_clip(model, case, Rules(), marks)
    assert remaining_incidents == []
