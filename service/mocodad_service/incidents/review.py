"""Operators' verdicts and acknowledgements, and the timers of unacknowledged falls."""

from collections.abc import Iterable
from datetime import UTC, datetime

from mocodad_service.incidents.recording import record_event
from mocodad_service.incidents.transitions import (
    AcknowledgementSet,
    EscalationDue,
    ReminderDue,
    TextSet,
    VerdictSet,
)
from mocodad_service.protocol.incidents import Incident, Review
from mocodad_service.settings import Settings
from mocodad_service.store.camera_transaction import CameraTransaction
from mocodad_service.store.repositories import Store


def _observe_acknowledgements(store: Store, unanswered: Iterable[Incident]) -> None:
    for incident in unanswered:
        delay = datetime.now(UTC) - incident.start_time
        store.connection.metrics.acknowledgement_delay.observe(max(delay.total_seconds(), 0))


async def apply_review(store: Store, incident_id: str, review: Review) -> Incident | None:
    """Return the reviewed incident, or None if `incident_id` is not stored."""

    def record_review(camera: CameraTransaction) -> Incident | None:
        if incident_id not in camera.incidents:
            return None
        if "verdict" in review.model_fields_set:
            record_event(camera, incident_id, VerdictSet(review.verdict))
            if review.verdict == "normal" and camera.incidents[incident_id].kind != "fall":
                camera.add_mark(incident_id)
        text_fields = review.model_dump(include={"acknowledged_by", "note"}, exclude_unset=True)
        if "acknowledged" in review.model_fields_set:
            text_fields.pop("acknowledged_by", None)
        if text_fields:  # First, so that the acknowledgement's event has the note.
            record_event(camera, incident_id, TextSet(text_fields))
        if "acknowledged" in review.model_fields_set:
            event = AcknowledgementSet(review.acknowledged, review.acknowledged_by)
            record_event(camera, incident_id, event)
        return camera.incidents[incident_id]

    incident = await store.incidents.get_incident(incident_id)
    if incident is None:
        return None
    reviewed = await store.cameras.modify_camera(incident.camera, record_review, [incident_id])
    if reviewed and review.acknowledged and incident.needs_response:
        _observe_acknowledgements(store, [incident])
    return reviewed


async def acknowledge_all(store: Store, camera_name: str) -> None:
    """Acknowledge a camera's open incidents, and its unacknowledged falls."""

    def record_acknowledgements(camera: CameraTransaction) -> list[Incident]:
        unanswered = [incident for incident in camera.incidents.values() if incident.needs_response]
        for incident_id in camera.incidents:
            record_event(camera, incident_id, AcknowledgementSet(True))
        return unanswered

    incident_ids = await store.incidents.list_unacknowledged_ids(camera_name)
    falls = await store.cameras.modify_camera(camera_name, record_acknowledgements, incident_ids)
    _observe_acknowledgements(store, falls)


async def apply_timers(
    store: Store, camera_name: str, incident_id: str, settings: Settings
) -> None:
    """Publish a fall's reminder and its escalation, if they are due."""

    def record_timers(camera: CameraTransaction) -> None:
        if incident_id not in camera.incidents:
            camera.cancel_timers(incident_id)
        is_muted = camera.settings.is_muted
        record_event(camera, incident_id, ReminderDue(settings.remind_every, is_muted))
        if settings.escalate_urls:
            record_event(camera, incident_id, EscalationDue(settings.escalate_after, is_muted))

    await store.cameras.modify_camera(camera_name, record_timers, [incident_id])
