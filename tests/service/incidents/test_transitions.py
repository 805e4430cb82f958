import pytest
from hypothesis import given
from hypothesis import strategies as st

from mocodad.incidents.incident import KINDS
from mocodad_service.incidents.transitions import (
    AcknowledgementSet,
    Ended,
    EscalationDue,
    Observed,
    ReminderDue,
    TextSet,
    VerdictSet,
    apply_event,
)
from mocodad_service.protocol.incidents import Incident, to_utc
from mocodad_service.store.incident_codec import decode_incident, encode_incident

NOW_MS = 1_800_000_000_123


def make_observation(kind="fall", last_frame=10, *, muted=False, may_reopen=True):
    incident = Incident(
        id="2b91c6d04e7a55f01c3d",
        camera="lobby",
        track_id="7",
        kind=kind,
        state="open",
        start_frame=0,
        peak_frame=0,
        end_frame=None,
        last_frame=last_frame,
        start_time=to_utc(0),
        peak_time=to_utc(0),
        end_time=None,
        last_time=to_utc(last_frame / 25),
        peak_score=1,
        threshold=0.5,
        model="5c0f",
        muted=muted,
    )
    return Observed(incident, may_reopen)


def apply_events(*events):
    """Apply `events` a second apart. Return the final record and the notifications."""
    incident, notifications = None, []
    for index, event in enumerate(events):
        if transition := apply_event(incident, event, NOW_MS + 1000 * index):
            incident = transition.incident
            notifications += filter(None, [transition.notification])
    return incident, [name.removeprefix("incident.") for name in notifications]


def test_more_serious_kind_clears_review():
    review = VerdictSet("normal"), AcknowledgementSet(True)
    incident, notifications = apply_events(make_observation("unusual"), *review, make_observation())
    assert (incident.needs_response, notifications) == (True, ["started", "updated", "updated"])


def test_progress_keeps_review():
    incident, _ = apply_events(
        make_observation(), VerdictSet("abnormal"), make_observation(last_frame=20), Ended("lost")
    )
    assert (incident.verdict, incident.end_frame, incident.end_reason) == ("abnormal", 20, "lost")


def test_stale_observations_are_ignored():
    stale = make_observation(last_frame=5), make_observation("unusual", last_frame=20)
    assert apply_events(make_observation(), *stale) == apply_events(make_observation())


def test_owner_reopens_only_incidents_that_it_has_not_ended():
    observed = make_observation()
    incident, notifications = apply_events(observed, Ended("camera_offline"), observed)
    assert (incident.reopen_count, notifications) == (1, ["started", "ended", "started"])
    incident, notifications = apply_events(observed, Ended("lost", is_final=True), observed)
    assert (incident.state, notifications) == ("ended", ["started", "ended"])


def test_reminders_respect_interval_and_acknowledgement():
    reminder = ReminderDue(2, is_camera_muted=False)
    events = make_observation(), reminder, reminder, reminder, AcknowledgementSet(True), reminder
    assert apply_events(*events)[1] == ["started", "reminder", "updated"]


def list_reminder_minutes(incident, clock_step_minutes=0):
    """Check for a reminder each minute for a day. The clock is set after the third minute."""
    minutes = []
    for minute in range(1, 1441):
        now_ms = NOW_MS + 60_000 * (minute + clock_step_minutes * (minute > 3))
        if transition := apply_event(incident, ReminderDue(120, False), now_ms):
            incident = transition.incident
            minutes += [minute] * bool(transition.notification)
    return minutes


def test_reminders_of_open_fall_are_spaced_out():
    minutes = list_reminder_minutes(apply_events(make_observation())[0])
    assert minutes[:9] == [2, 4, 6, 8, 10, 12, 14, 16, 20]
    assert (len(minutes) < 70, minutes[-1] - minutes[-2]) == (True, 30)


@pytest.mark.parametrize("clock_step_minutes", [0, 120, -120])
def test_ended_fall_has_an_hour_of_reminders_whatever_the_clocks_say(clock_step_minutes):
    incident, _ = apply_events(make_observation(), Ended("lost"))  # Its camera's time is 1970.
    minutes = list_reminder_minutes(incident, clock_step_minutes)
    assert (len(minutes), minutes[-1]) == (15, 56)


def test_fall_is_escalated_once_and_only_if_unacknowledged():
    due, observed = EscalationDue(2, is_camera_muted=False), make_observation()
    assert apply_events(observed, due, due, due)[1] == ["started", "escalated"]
    assert "escalated" not in apply_events(observed, AcknowledgementSet(True), due)[1]
    assert "escalated" not in apply_events(make_observation("fight"), due, due)[1]
    unusual = make_observation("unusual")
    assert "escalated" not in apply_events(unusual, due, due, observed, due)[1]
    assert apply_events(observed, Ended("camera_offline"), observed, due)[1][-1] == "escalated"


EVENTS = st.one_of(
    st.builds(
        make_observation,
        st.sampled_from(KINDS),
        st.integers(0, 5),
        muted=st.booleans(),
        may_reopen=st.booleans(),
    ),
    st.builds(Ended, st.sampled_from(["recovered", "camera_offline"]), st.booleans()),
    st.builds(VerdictSet, st.sampled_from(["normal", "abnormal", None])),
    st.builds(AcknowledgementSet, st.booleans(), st.sampled_from([None, "night desk"])),
    st.just(TextSet({"note": "=1+1"})),
    st.builds(EscalationDue, st.just(3), st.booleans()),
    st.builds(ReminderDue, st.just(2), st.booleans()),
)


@given(st.lists(EVENTS), EVENTS)
def test_repeated_event_changes_nothing(history, event):
    incident, _ = apply_events(make_observation("unusual", 0), *history)
    now_ms = NOW_MS + 1000 * (len(history) + 1)
    if first := apply_event(incident, event, now_ms):
        second = apply_event(first.incident, event, now_ms)
        assert second is None or (second.incident, second.notification) == (first.incident, None)


@given(st.lists(EVENTS))
def test_every_reachable_record_survives_encoding(history):
    incident, _ = apply_events(make_observation("unusual", 0), *history)
    fields = {name: value.encode() for name, value in encode_incident(incident).items()}
    assert decode_incident(fields) == incident
