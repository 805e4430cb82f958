import pytest

from mocodad.incidents.session import ModelSpec, replay_frames
from tests.model.incidents.helpers import make_session
from tests.scenes import make_frames, simulate_poses


@pytest.mark.parametrize("fps", [5, 25, 60, 240])
@pytest.mark.parametrize("abnormal_score", [1.03, 5])
def test_replay_contains_onset_and_peak_of_long_incident(fps, abnormal_score):
    model = ModelSpec("m", 25, 1)
    session = make_session(model)
    peak_frame = 27 * fps + 1

    def get_score(frame):
        if frame.number == peak_frame:
            return 9
        return abnormal_score if frame.time > 3 else 0.1

    frames = make_frames(simulate_poses(30, fps=fps), fps=fps)
    results = replay_frames(model, [(session, frame, {"a": get_score(frame)}) for frame in frames])
    updates = [update for result in results for update in result.updates]
    segments = {}
    for update in updates:
        segments |= update.replay_segments
    saved_poses = [pose for poses in segments.values() for pose in poses]
    frame_numbers = [pose.frame for pose in saved_poses]

    incident = updates[-1].incident
    assert incident.start.number in frame_numbers
    assert incident.peak.number == peak_frame
    assert peak_frame in frame_numbers
    assert saved_poses[0].time <= incident.start.time - 1.79
    assert len(frame_numbers) <= 510
