"""An incident's hash.

    summary       JSON: the API's fields as the owner reported them, with the last abnormal frame
                  so far as the end
    ended         the end reason, or `unknown`
    final         1 if the owner has ended it
    reopened      how often it has been reopened
    verdict
    acknowledged  when it was acknowledged, in Unix milliseconds
    responder     who acknowledged it
    note
    told          when its current reminder interval began, in Unix milliseconds
    intervals     JSON: the reminder intervals that have passed in all, and since it ended
    raised        when the time until its escalation began, in Unix milliseconds
    escalated     when it was escalated, in Unix milliseconds
    position      JSON: the person's x, y and body length when it was raised
    replay:NAME   a segment of its replay: zlib of a JSON list of [frame, time, score, 51 numbers],
                  with another 51 numbers for the second person of a fight
    snapshot      a JPEG
    snapshot_kind the kind that the snapshot shows

A field that is not set is absent.
"""

import zlib
from collections.abc import Mapping
from datetime import datetime
from itertools import batched, islice

import numpy as np
from pydantic_core import from_json, to_json

from mocodad.incidents.incident import Position
from mocodad.incidents.replay import ReplayPose
from mocodad_service.protocol.incidents import Incident, ReplayFrame, to_utc
from mocodad_service.store.connection import Fields

RECORD_FIELDS = (
    "summary",
    "ended",
    "final",
    "reopened",
    "verdict",
    "acknowledged",
    "told",
    "position",
    "responder",
    "note",
    "intervals",
    "raised",
    "escalated",
)
REPLAY_PREFIX = "replay:"
UNKNOWN_END_REASON = "unknown"
_REVIEW_FIELDS = "verdict", "acknowledged_at", "acknowledged_by", "note", "escalated_at"


def _encode_time(time: datetime | None) -> str:
    return str(round(1000 * time.timestamp())) if time else ""


def _decode_time(unix_ms: str) -> datetime | None:
    return to_utc(int(unix_ms) / 1000) if unix_ms else None


def encode_summary(incident: Incident) -> str:
    return incident.as_ended(None).model_copy(update={"state": "open"}).model_dump_json()


def decode_summary(summary: bytes | str, end_reason: str) -> Incident:
    """Return the incident as open if `end_reason` is empty, and otherwise as ended."""
    fields = from_json(summary)
    incident = Incident(**fields, last_frame=fields["end_frame"], last_time=fields["end_time"])
    if not end_reason:
        return incident.as_open()
    return incident.as_ended(None if end_reason == UNKNOWN_END_REASON else end_reason)  # type: ignore[arg-type]


def encode_end_reason(incident: Incident) -> str:
    return "" if incident.state == "open" else incident.end_reason or UNKNOWN_END_REASON


def encode_incident(incident: Incident) -> dict[str, str]:
    """Return each of `RECORD_FIELDS`, with "" for one that is not set."""
    unreviewed = incident.model_copy(update=dict.fromkeys(_REVIEW_FIELDS))
    return {
        "summary": encode_summary(unreviewed),
        "ended": encode_end_reason(incident),
        "final": "1" if incident.is_final else "",
        "reopened": str(incident.reopen_count or ""),
        "verdict": incident.verdict or "",
        "acknowledged": _encode_time(incident.acknowledged_at),
        "responder": incident.acknowledged_by or "",
        "note": incident.note or "",
        "intervals": to_json(incident.interval_counts).decode()
        if any(incident.interval_counts)
        else "",
        "raised": str(incident.raised_at_ms or ""),
        "escalated": _encode_time(incident.escalated_at),
        "told": str(incident.notified_at_ms or ""),
        "position": to_json(incident.position).decode() if incident.position else "",
    }


def decode_incident(fields: Mapping[str, bytes | None]) -> Incident | None:
    """Return the record in an incident's hash, or None if the hash does not exist."""
    if not (summary := fields.get("summary")):
        return None
    texts = {name: (fields.get(name) or b"").decode() for name in RECORD_FIELDS[1:]}
    return decode_summary(summary, texts["ended"]).model_copy(
        update={
            "is_final": bool(texts["final"]),
            "reopen_count": int(texts["reopened"] or 0),
            "verdict": texts["verdict"] or None,
            "acknowledged_at": _decode_time(texts["acknowledged"]),
            "acknowledged_by": texts["responder"] or None,
            "note": texts["note"] or None,
            "notified_at_ms": int(texts["told"] or 0),
            "interval_counts": tuple(from_json(texts["intervals"] or "[0, 0]")),
            "raised_at_ms": int(texts["raised"] or 0),
            "escalated_at": _decode_time(texts["escalated"]),
            "position": Position(*from_json(texts["position"])) if texts["position"] else None,
        }
    )


def compress_segment(rows_json: bytes) -> bytes:
    return zlib.compress(rows_json, 1)


def encode_replay_segment(poses: list[ReplayPose]) -> bytes:
    people = [pose for *_, first, second in poses for pose in (first, second) if pose is not None]
    values = iter(np.array(people, float).round(2).reshape(len(people), -1).tolist())
    rows = [
        [frame, time, score, *islice(values, 1 if other_pose is None else 2)]
        for frame, time, score, _, other_pose in poses
    ]
    return compress_segment(to_json(rows))


def decode_replay(fields: Fields) -> list[ReplayFrame]:
    """Merge the hash's replay segments, which may overlap, into frames in order of time."""
    segments = (segment for name, segment in fields.items() if name.startswith(REPLAY_PREFIX))
    rows = (row for text in map(zlib.decompress, segments) for row in from_json(text))
    rows_by_time = {row[1]: row for row in sorted(rows, key=len)}  # Rows with two people win.
    return [
        ReplayFrame(
            frame=frame,
            time=time,
            score=score,
            keypoints=_to_keypoints(values),
            other_keypoints=_to_keypoints(other_values[0]) if other_values else None,
        )
        for _, (frame, time, score, values, *other_values) in sorted(rows_by_time.items())
    ]


def _to_keypoints(values: list[float]) -> list[list[float]]:
    return [list(joint) for joint in batched(values, 3, strict=True)]
