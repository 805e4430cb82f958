"""Selects the events that people are notified of, and gives each a title."""

from collections.abc import Collection

from mocodad_service.alerts.events import Event
from mocodad_service.protocol.summaries import KIND_NOUNS

_CAMERA_TOPICS = {
    "camera.offline": "offline",
    "camera.impaired": "offline",
    "camera.online": "online",
    "camera.restored": "online",
}


def _is_follow_up(event: Event) -> bool:
    """Return whether `event` is news for those who have been alerted to its incident."""
    assert event.incident is not None
    is_lost_fall = (event.incident.kind, event.incident.end_reason) == ("fall", "lost")
    return (
        event.type == "incident.reminder"
        or event.is_acknowledgement
        or (event.type == "incident.ended" and is_lost_fall and event.incident.verdict != "normal")
    )


def should_notify(topics: Collection[str], event: Event) -> bool:
    """`topics` are incident kinds, and `offline` or `online` for cameras."""
    if event.incident:
        return event.incident.kind in topics and (event.is_first_alert or _is_follow_up(event))
    return event.camera is None or _CAMERA_TOPICS.get(event.type) in topics


def should_escalate(event: Event) -> bool:
    if event.incident and event.incident.escalated_at:
        return event.type == "incident.escalated" or _is_follow_up(event)
    return event.type == "test"


def format_title(event: Event) -> str:
    """Return a title that has no text from users."""
    if event.incident is None:
        return event.type.removeprefix("camera.").replace(".", " ").capitalize()
    noun = KIND_NOUNS[event.incident.kind]
    if event.is_first_alert:
        return noun.capitalize()
    if event.is_acknowledgement:
        return f"Acknowledged {noun}"
    return "Lost from view" if event.type == "incident.ended" else f"Unanswered {noun}"
