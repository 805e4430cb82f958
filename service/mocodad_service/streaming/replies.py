"""Adds a camera's messages to a tick's step, and builds the reply to each."""

import logging
from typing import Any, NamedTuple

import msgspec
from pydantic_core import from_json, to_jsonable_python

from mocodad.incidents.session import FrameResult, SessionStep
from mocodad.measures.frame_score import FrameScore
from mocodad.poses.timing import DuplicateFrameError
from mocodad_service.metrics import Metrics
from mocodad_service.protocol.errors import ApiError
from mocodad_service.protocol.incidents import Incident
from mocodad_service.protocol.limits import MAX_IN_FLIGHT_MESSAGES
from mocodad_service.protocol.messages import serialize_frame_score
from mocodad_service.protocol.parsing import CleanedMessage
from mocodad_service.streaming.camera import CameraState
from mocodad_service.streaming.clock import CameraClock
from mocodad_service.streaming.session import ServerSession

logger = logging.getLogger(__name__)

_encode_json = msgspec.json.Encoder(enc_hook=to_jsonable_python).encode


class PendingReply(NamedTuple):
    """A message's `seq`, and its result in the step or its error. None marks a resent message."""

    seq: int | None
    outcome: FrameResult | ApiError | None


def add_message(
    session: ServerSession, message: CleanedMessage | ApiError, step: SessionStep
) -> PendingReply:
    if isinstance(message, ApiError):
        session.malformed_count += 1
        return PendingReply(None, message)
    seq, frame = message
    if seq is not None:
        if seq < session.next_seq:
            return PendingReply(seq, None)
        session.next_seq, session.malformed_count = seq + 1, 0
    try:
        return PendingReply(seq, step.add_frame(session, frame))
    except DuplicateFrameError as error:
        return PendingReply(seq, ApiError("duplicate_frame", str(error)))


def build_reply(
    camera: CameraState, pending: PendingReply, warnings: list[str], metrics: Metrics
) -> bytes:
    """Encode the reply, and queue its incident updates. `warnings` are moved into the reply."""
    (seq, outcome), session = pending, camera.session
    assert session is not None
    if outcome is None:
        if seq in session.replies:
            return session.replies[seq]
        outcome = ApiError(
            "stale_seq",
            f"seq {seq} is stale, and only the last {MAX_IN_FLIGHT_MESSAGES} replies are "
            "cached: to restart from seq 0, use a new session",
        )
    body: dict[str, Any] = {} if seq is None else {"seq": seq}
    if isinstance(outcome, ApiError):
        metrics.count_rejection(outcome.code)
        body |= outcome.to_dict()
    else:
        scored, updates = outcome
        if scored.is_restarted:
            session.clock = CameraClock()
        if frame := scored.frame:
            session.update_clock(frame.time)
            body |= serialize_frame_score(FrameScore(frame.number, scored.live_scores))
        body["final"] = list(map(serialize_frame_score, scored.final_scores))
        incidents = _queue_updates(camera, session, outcome, seq, metrics) if updates else []
        if frame or incidents:
            body["incidents"] = incidents
        if frame:
            body["warnings"] = scored.warnings
    if warnings:
        body["warnings"] = [*warnings, *body.get("warnings", ())]
        warnings.clear()
    reply = _encode_json(body)
    if seq is not None and pending.outcome is not None:
        session.cache_reply(seq, reply)
    return reply


def add_warning(reply: bytes, warning: str) -> bytes:
    body = from_json(reply)
    return _encode_json(body | {"warnings": [*body.get("warnings", ()), warning]})


def _queue_updates(
    camera: CameraState,
    session: ServerSession,
    result: FrameResult,
    seq: int | None,
    metrics: Metrics,
) -> list[Incident]:
    """Queue the result's updates for the store, and return the incidents to list in the reply."""
    assert camera.owner is not None
    frame = result.stream_result.logged
    message_number = frame and frame.index if seq is None else seq
    message_id = f"{camera.owner.session or camera.owner.id} {message_number}"
    changed_incidents = []
    for update in result.updates:
        change, incident, *_ = camera.queue_update(session, update, message_id)
        if change != "continued":
            changed_incidents.append(incident)
        if change in ("started", "updated"):
            metrics.incidents_raised.labels(incident.camera, incident.kind).inc()
            fields = {"id": incident.id, "camera": incident.camera, "kind": incident.kind}
            logger.info("incident", extra=fields)
    return changed_incidents
