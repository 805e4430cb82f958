"""Formats an event as one sentence for operators, with its location and local time."""

from collections.abc import Sequence
from datetime import datetime, tzinfo
from typing import Literal

from mocodad.formatting import format_names
from mocodad.incidents.incident import EndReason, Kind
from mocodad_service.protocol.cameras import Problem
from mocodad_service.protocol.incidents import Incident

type EventType = Literal[
    "incident.started",
    "incident.updated",
    "incident.reminder",
    "incident.escalated",
    "incident.ended",
    "camera.offline",
    "camera.online",
    "camera.impaired",
    "camera.restored",
    "camera.removed",
    "store.unavailable",
    "store.restored",
    "test",
]

KIND_NOUNS: dict[Kind, str] = {
    "fall": "fall",
    "fight": "fight",
    "running": "running",
    "unusual": "unusual motion",
}
_START_PHRASES: dict[Kind, str] = {
    "fall": "Someone fell",
    "fight": "People began to fight",
    "running": "Someone ran",
    "unusual": "Someone moved unusually",
}
_FOUND_ON_FLOOR_PHRASE = "Someone is on the floor"
END_REASON_PHRASES: dict[EndReason | None, str] = {
    "recovered": "is over",
    "lost": "can no longer be followed, because the person is out of view",
    "camera_offline": "can no longer be followed, because the camera is offline",
    "restarted": "can no longer be followed, because tracking restarted",
    None: "has ended",
}
_CAMERA_EVENT_PHRASES = {
    "camera.offline": "went offline",
    "camera.online": "came online",
    "camera.impaired": "could not see",
    "camera.restored": "could see again",
    "camera.removed": "was removed",
}
_PROBLEM_PHRASES: dict[Problem, str] = {
    "black": "the picture is black or blank",
    "frozen": "the picture is frozen",
    "low_fps": "too few frames are analysed",
    "not_upright": "the picture is sideways or upside down",
}
_SERVER_EVENT_SUMMARIES = {
    "test": "This is a test from mocodad, sent {}.",
    "store.unavailable": (
        "mocodad's store was down or full {}. New falls and fights are still sent, but "
        "nothing can be reviewed or acknowledged."
    ),
    "store.restored": "mocodad's store recovered {}.",
}


def summarise_event(
    event_type: EventType,
    cameras: Sequence[str],
    incident: Incident | None,
    time: datetime,
    timezone: tzinfo | None,
    problems: Sequence[Problem] = (),
) -> str:
    """Return an event's summary. If `timezone` is None, use the system's time zone."""
    local_time = (incident.start_time if incident else time).astimezone(timezone)
    time_phrase = f"at {local_time:%H:%M:%S %Z} on {local_time.day} {local_time:%B}"
    if not cameras:
        return _SERVER_EVENT_SUMMARIES[event_type].format(time_phrase)
    if incident is None:
        noun = "Camera" if len(cameras) == 1 else "Cameras"
        sentence = (
            f"{noun} {format_names(cameras)} {_CAMERA_EVENT_PHRASES[event_type]} {time_phrase}"
        )
        if event_type == "camera.impaired":
            sentence += ": " + ", and ".join(_PROBLEM_PHRASES[problem] for problem in problems)
        return f"{sentence}."
    camera = incident.camera
    location_phrase = (
        f"in {incident.zone} on camera {camera}" if incident.zone else f"on camera {camera}"
    )
    noun_phrase = KIND_NOUNS[incident.kind] + ("" if incident.onset_seen else " found")
    subject = f"{noun_phrase} {location_phrase} {time_phrase}"
    if event_type == "incident.ended":
        has_recovered_from_fall = (incident.kind, incident.end_reason) == ("fall", "recovered")
        ending = END_REASON_PHRASES[incident.end_reason]
        if has_recovered_from_fall:
            ending += ", and the person is up again"
        return f"The {subject} {ending}."
    if event_type in ("incident.reminder", "incident.escalated"):
        return f"Nobody has acknowledged the {subject}."
    if event_type == "incident.updated" and incident.acknowledged_at:
        responder = f" by {incident.acknowledged_by}" if incident.acknowledged_by else ""
        return f"The {subject} has been acknowledged{responder}."
    start_phrase = _START_PHRASES[incident.kind] if incident.onset_seen else _FOUND_ON_FLOOR_PHRASE
    return f"{start_phrase} {location_phrase} {time_phrase}."
