"""Runs a session on frames with chosen scores."""

from mocodad.incidents.rules import Rules
from mocodad.incidents.session import ModelSpec, Session, replay_frames
from mocodad.incidents.table import TrackTable

THRESHOLD = 0.075
LOW_SCORE = 0.03
HIGH_SCORE = 0.3
MODEL = ModelSpec("model", 25, THRESHOLD)


def make_session(model=MODEL):
    return Session(TrackTable(), model)


def run_tracker(frames, get_score=lambda frame: LOW_SCORE, session=None, **rule_fields):
    """Return each change as (frame time, change type, incident)."""
    session, changes = session or make_session(), []
    session.set_rules(Rules(**rule_fields))
    for frame in frames:
        scores = dict.fromkeys(frame.track_ids, get_score(frame))
        [result] = replay_frames(MODEL, [(session, frame, scores)])
        changes += [
            (frame.time, change_type, incident)
            for change_type, incident, _ in result.updates
            if change_type != "continued"
        ]
    return changes


def get_incident_changes(*args, **options):
    """Call `run_tracker`, and return each change as (change type, end reason or kind)."""
    return [
        (change_type, incident.end_reason or incident.kind)
        for _, change_type, incident in run_tracker(*args, **options)
    ]
