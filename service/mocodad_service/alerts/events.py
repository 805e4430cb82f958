"""The events that are sent to receivers, and the interface of a receiver."""

import secrets
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any, Protocol, Self

from pydantic import BaseModel

from mocodad.incidents.incident import Kind
from mocodad_service.incidents.transitions import ACKNOWLEDGEMENT_SUFFIX
from mocodad_service.protocol.cameras import Problem
from mocodad_service.protocol.incidents import Incident, to_utc
from mocodad_service.protocol.summaries import EventType, summarise_event
from mocodad_service.settings import Site
from mocodad_service.store.events import StoredEvent

SEND_TIMEOUT_SECONDS = 20.0


class Event(BaseModel):
    """An event for receivers. `open_incidents` and `open_kinds` omit muted incidents."""

    id: str
    type: EventType
    time: datetime
    summary: str
    camera: str | None
    open_incidents: int = 0
    open_kinds: list[Kind] = []
    problems: list[Problem] = []
    incident: Incident | None = None
    link: str

    @classmethod
    def from_stored(cls, stored: StoredEvent, unix_seconds: float, site: Site) -> Self:
        time, incident = to_utc(unix_seconds), stored.incident
        return cls(
            **stored._asdict(),
            time=time,
            summary=summarise_event(
                stored.type, [stored.camera], incident, time, site.timezone, stored.problems
            ),
            link=f"{site.url}/#incident={incident.id}" if incident else f"{site.url}/",
        )

    @classmethod
    def create_server_event(cls, event_type: EventType, site: Site) -> Self:
        """Create an event that concerns no camera."""
        now = to_utc(time.time())
        return cls(
            id=f"{secrets.token_hex(10)}-{event_type.rpartition('.')[2]}",
            type=event_type,
            time=now,
            summary=summarise_event(event_type, [], None, now, site.timezone),
            camera=None,
            link=f"{site.url}/",
        )

    def is_like(self, other: Self) -> bool:
        return (self.type, self.problems) == (other.type, other.problems)

    @property
    def needs_response(self) -> bool:
        """Whether it calls someone to an incident: a first alert, a reminder or an escalation."""
        is_unacknowledged = self.incident is not None and not self.incident.acknowledged_at
        return is_unacknowledged and self.type != "incident.ended"

    @property
    def is_first_alert(self) -> bool:
        return self.needs_response and self.type in ("incident.started", "incident.updated")

    @property
    def is_urgent(self) -> bool:
        return self.incident is not None and self.incident.is_urgent and self.needs_response

    @property
    def is_acknowledgement(self) -> bool:
        return f"-updated-{ACKNOWLEDGEMENT_SUFFIX}" in self.id


def merge_camera_events(events: Sequence[Event], site: Site) -> Event:
    """Return one event that describes `events`, which have one type and the same problems."""
    first, cameras = events[0], sorted({event.camera or "" for event in events})
    if len(cameras) == 1:
        return first
    summary = summarise_event(first.type, cameras, None, first.time, site.timezone, first.problems)
    return first.model_copy(update={"summary": summary, "camera": f"{len(cameras):,} cameras"})


class DeliveryError(Exception):
    """A delivery failed. The message holds no secret.

    `is_rejection` means that the cause is this event or one recipient, and not an outage.
    `retry_after_seconds` is the delay that the receiver requests before any further event.
    """

    def __init__(
        self, reason: str, *, is_rejection: bool = False, retry_after_seconds: float = 0
    ) -> None:
        super().__init__(reason)
        self.is_rejection, self.retry_after_seconds = is_rejection, retry_after_seconds


class Receiver(Protocol):
    """A destination for events.

    Attributes:
        name: It holds no secret, so it is safe to show.
        group: The receiver's consumer group in Redis, which is the same on every replica.
        is_for_people: Promptness and fewer messages matter more to it than order.
        keeps_state: Each event replaces a camera's state. So one that was sent early, during a
            store outage, is passed again in its turn, with its ID in `accepted_targets`.
    """

    name: str
    group: str
    is_for_people: bool = False
    keeps_state: bool = False
    timeout_seconds: float = SEND_TIMEOUT_SECONDS

    def accepts_event(self, event: Event) -> bool:
        return True

    async def send(self, event: Event, accepted_targets: set[Any]) -> None:
        """Make one attempt. `accepted_targets` is kept between the attempts for one event."""
