"""The state machine of an incident. `apply_event` is pure, and defines every transition."""

import math
from datetime import datetime
from typing import NamedTuple

from mocodad.incidents.incident import KINDS, EndReason
from mocodad_service.protocol.incidents import Incident, Verdict, to_utc
from mocodad_service.protocol.limits import MAX_CLOCK_SKEW_MS
from mocodad_service.protocol.summaries import EventType

ACKNOWLEDGEMENT_SUFFIX = "acknowledged"

_MAX_REMINDER_SECONDS_AFTER_END = 3600
_MAX_REMINDER_SPACING_SECONDS = 1800
_FIELDS_NOT_OBSERVED = (
    "verdict",
    "acknowledged_at",
    "acknowledged_by",
    "note",
    "escalated_at",
    "reopen_count",
    "notified_at_ms",
    "interval_counts",
    "raised_at_ms",
)


class Observed(NamedTuple):
    """The camera's owner reports the incident. If `may_reopen`, an ended incident opens again.

    If it is a new fall that continues an acknowledged one, `acknowledged_at` is that one's.
    `age_ms` is how long the report has waited for the store, which counts towards its timers.
    """

    incident: Incident
    may_reopen: bool
    acknowledged_at: datetime | None = None
    age_ms: int = 0


class Ended(NamedTuple):
    """The incident ends. `is_final` is true if the camera's owner ended it."""

    reason: EndReason
    is_final: bool = False


class VerdictSet(NamedTuple):
    verdict: Verdict | None


class AcknowledgementSet(NamedTuple):
    is_acknowledged: bool
    name: str | None = None


class TextSet(NamedTuple):
    """An operator has set `acknowledged_by` or `note`, or both."""

    fields: dict[str, str | None]


class ReminderDue(NamedTuple):
    """A fall's reminder interval may have passed. An `interval_seconds` of 0 ends its reminders."""

    interval_seconds: float
    is_camera_muted: bool


class EscalationDue(NamedTuple):
    """A fall may have been unacknowledged for `delay_seconds`."""

    delay_seconds: float
    is_camera_muted: bool


type IncidentEvent = (
    Observed | Ended | VerdictSet | AcknowledgementSet | TextSet | ReminderDue | EscalationDue
)


class Transition(NamedTuple):
    """The new record, and any notification for receivers.

    `notification_suffix` makes the IDs of an incident's notifications of one type differ.
    """

    incident: Incident
    notification: EventType | None = None
    notification_suffix: str = ""


def apply_event(incident: Incident | None, event: IncidentEvent, now_ms: int) -> Transition | None:
    """Return the transition that `event` causes, or None if the event is stale or has no effect.

    `incident` is None if it is not stored. Applying an event twice gives one notification.
    """
    if incident is None:
        if not isinstance(event, Observed):
            return None
        acknowledgement = {"acknowledged_at": event.acknowledged_at}
        return _open_incident(
            event.incident.model_copy(update=acknowledgement), now_ms - event.age_ms
        )
    match event:
        case Observed():
            return _apply_observation(incident, event, now_ms - event.age_ms)
        case Ended(reason, is_final):
            incident = incident.model_copy(update={"is_final": incident.is_final or is_final})
            if incident.state == "ended":
                return Transition(incident)
            return Transition(incident.as_ended(reason), "incident.ended")
        case VerdictSet(verdict):
            return Transition(incident.model_copy(update={"verdict": verdict}))
        case TextSet(fields):
            return Transition(incident.model_copy(update=fields))
        case AcknowledgementSet():
            return _apply_acknowledgement(incident, event, now_ms)
        case ReminderDue():
            return _apply_reminder(incident, event, now_ms)
        case EscalationDue():
            return _apply_escalation(incident, event, now_ms)


def _apply_acknowledgement(
    incident: Incident, event: AcknowledgementSet, now_ms: int
) -> Transition | None:
    if event.is_acknowledged == bool(incident.acknowledged_at):
        return None  # A second acknowledgement keeps the time and the name of the first.
    if not event.is_acknowledged:
        return Transition(
            incident.model_copy(update={"acknowledged_at": None, "acknowledged_by": None})
        )
    fields = {"acknowledged_at": to_utc(now_ms / 1000), "acknowledged_by": event.name}
    return Transition(
        incident.model_copy(update=fields), "incident.updated", f"{ACKNOWLEDGEMENT_SUFFIX}-{now_ms}"
    )


def _has_elapsed(start_ms: int, seconds: float, now_ms: int) -> bool:
    """A start in the future counts too, so that a clock that is set back delays no alert."""
    return bool(start_ms) and not -MAX_CLOCK_SKEW_MS <= now_ms - start_ms < 1000 * seconds


def _apply_reminder(incident: Incident, event: ReminderDue, now_ms: int) -> Transition | None:
    """Time is counted in intervals, so that no camera's or server's clock can end the reminders."""
    interval = event.interval_seconds
    if not (incident.needs_response and _has_elapsed(incident.notified_at_ms, interval, now_ms)):
        return None
    count, ended_count = incident.interval_counts
    if not interval or ended_count * interval >= _MAX_REMINDER_SECONDS_AFTER_END:
        return Transition(incident.model_copy(update={"notified_at_ms": 0}))
    count, ended_count = count + 1, ended_count + (incident.state == "ended")
    fields = {"notified_at_ms": now_ms, "interval_counts": (count, ended_count)}
    # From the eighth interval, the spacing doubles after every four reminders.
    spacing = min(
        2 ** max(count.bit_length() - 3, 0), math.ceil(_MAX_REMINDER_SPACING_SECONDS / interval)
    )
    is_silent = event.is_camera_muted or count % spacing
    return Transition(
        incident.model_copy(update=fields), None if is_silent else "incident.reminder", str(now_ms)
    )


def _apply_escalation(incident: Incident, event: EscalationDue, now_ms: int) -> Transition | None:
    is_due = _has_elapsed(incident.raised_at_ms, event.delay_seconds, now_ms)
    if not (is_due and incident.needs_response):
        return None
    if event.is_camera_muted:
        return Transition(incident.model_copy(update={"raised_at_ms": now_ms}))
    fields = {"raised_at_ms": 0, "escalated_at": to_utc(now_ms / 1000)}
    return Transition(incident.model_copy(update=fields), "incident.escalated")


def _apply_observation(stored: Incident, event: Observed, now_ms: int) -> Transition | None:
    observed = event.incident
    is_less_serious = KINDS.index(observed.kind) > KINDS.index(stored.kind)
    if stored.is_final or is_less_serious or observed.last_time < stored.last_time:
        return None
    is_new_kind = observed.kind != stored.kind
    fields = {name: getattr(stored, name) for name in _FIELDS_NOT_OBSERVED}
    if is_new_kind:  # A review does not apply to a more serious kind.
        fields |= {
            "verdict": None,
            "acknowledged_at": event.acknowledged_at,
            "acknowledged_by": None,
        }
    if is_new_kind or (stored.muted and not observed.muted):
        fields["raised_at_ms"] = 0
    incident = observed.model_copy(update=fields)

    if stored.state == "ended" and event.may_reopen:
        incident = incident.model_copy(update={"reopen_count": stored.reopen_count + 1})
        return _open_incident(incident, now_ms)
    # Receivers have had no alert for an incident that began while the camera was muted.
    is_unmuted = stored.muted and not incident.muted and stored.state == "open"
    if is_unmuted or (is_new_kind and stored.muted):
        return _open_incident(incident, now_ms)
    if is_new_kind:
        opened = _open_incident(incident, now_ms).incident
        return Transition(opened, "incident.updated", incident.kind)
    if stored.state == "ended":
        return Transition(incident.as_ended(stored.end_reason))
    return Transition(incident.as_open())


def _open_incident(incident: Incident, now_ms: int) -> Transition:
    """An incident that is acknowledged already is announced as an update, which alerts nobody."""
    raised_at_ms = 0 if incident.escalated_at else incident.raised_at_ms or now_ms
    timers = {"notified_at_ms": now_ms, "interval_counts": (0, 0), "raised_at_ms": raised_at_ms}
    incident = incident.as_open().model_copy(update=timers)
    if incident.acknowledged_at:
        return Transition(incident, "incident.updated", "resumed")
    return Transition(incident, "incident.started")
