"""Applies events to a camera's stored incidents, within one `CameraTransaction`."""

import time
from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from mocodad.incidents.incident import EndReason
from mocodad_service.incidents.transitions import Ended, IncidentEvent, Observed, apply_event
from mocodad_service.protocol.incidents import Incident
from mocodad_service.store.camera_transaction import CameraTransaction, UnresolvedFall

# For this long, someone who is found where an acknowledged fall ended is taken to be that person.
_UNRESOLVED_FALL_TTL_MS = 600_000


class IncidentReport(NamedTuple):
    """The owner's copy of an incident after a `change`, and its new encoded replay segments.

    `time` is that of the change, on the monotonic clock.
    """

    change: str
    incident: Incident
    replay_segments: dict[str, bytes]
    time: float


def record_event(camera: CameraTransaction, incident_id: str, event: IncidentEvent) -> bool:
    """Write the event's transition and publish its notification. Return whether there was one."""
    transition = apply_event(camera.incidents.get(incident_id), event, camera.now_ms)
    if transition is None:
        return False
    incident, notification, suffix = transition
    camera.put_incident(incident)
    if incident.state == "ended":
        _update_unresolved_falls(camera, incident)
    if notification and not incident.muted:
        camera.publish_incident_event(incident, notification, suffix)
    return True


def _update_unresolved_falls(camera: CameraTransaction, incident: Incident) -> None:
    """Add or remove an ended incident, and drop the entries that have expired."""
    previous_falls = camera.unresolved_falls
    falls = {
        incident_id: fall
        for incident_id, fall in previous_falls.items()
        if incident_id != incident.id and fall.expires_at_ms > camera.now_ms
    }
    if incident.kind == "fall" and incident.position:
        if incident.end_reason == "recovered":  # The person of any earlier fall there is up too.
            falls = {
                incident_id: fall
                for incident_id, fall in falls.items()
                if not fall.position.is_near(incident.position)
            }
        elif incident.acknowledged_at:
            expires_at_ms = camera.now_ms + _UNRESOLVED_FALL_TTL_MS
            falls[incident.id] = UnresolvedFall(
                incident.position, incident.acknowledged_at, expires_at_ms
            )
    if falls != previous_falls:
        camera.set_unresolved_falls(falls)


def _find_acknowledgement(camera: CameraTransaction, incident: Incident) -> datetime | None:
    """Return when an earlier fall was acknowledged, if `incident` finds its person still down."""
    if incident.onset_seen or incident.position is None:
        return None
    for fall in camera.unresolved_falls.values():
        if fall.expires_at_ms > camera.now_ms and fall.position.is_near(incident.position):
            return fall.acknowledged_at
    return None


def record_reports(
    camera: CameraTransaction, reports: Collection[IncidentReport], *, may_reopen: bool = True
) -> None:
    """Record the reports in order, and then apply the camera's limit on incidents."""
    for _, incident, replay_segments, report_time in reports:
        age_ms = round(1000 * (time.monotonic() - report_time))
        may_reopen_incident = may_reopen and incident.state == "open"
        observed = Observed(
            incident, may_reopen_incident, _find_acknowledgement(camera, incident), age_ms
        )
        if record_event(camera, incident.id, observed):
            camera.add_replay_segments(incident.id, replay_segments)
            if incident.end_reason:
                record_event(camera, incident.id, Ended(incident.end_reason, is_final=True))
    camera.evict_oldest_incidents(except_ids={report.incident.id for report in reports})


def end_open_incidents(
    camera: CameraTransaction, reason: EndReason, *, except_ids: Collection[str] = ()
) -> None:
    for incident_id in list(camera.open_incidents):
        if incident_id in except_ids:
            continue
        record_event(camera, incident_id, Ended(reason))
        camera.discard_open_incident(incident_id)  # Its record may have expired.
