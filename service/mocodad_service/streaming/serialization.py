"""A session as the fields of its hash in the store: a snapshot, and a log of frames.

    state      the message and frame counts, the camera's clock, and the open incidents' kinds
    format     `SESSION_FORMAT`. A session in another format is not resumed.
    snapshot   the rest of the session, at most about a second old
    frame:I    a frame's number, time, track IDs and poses, and then what the engine derived from it
    reply:N    one of the last 64 replies

To resume, the frames since the snapshot are replayed through the step, with their logged scores.
The fields are MessagePack arrays and NumPy rows, so their layouts are part of the format.
"""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import msgpack
import msgspec
from pydantic_core import from_json

from mocodad.incidents.incident import Kind
from mocodad.incidents.snapshot import (
    FrameRecord,
    Snapshot,
    record_frame,
    restore_session,
    take_snapshot,
)
from mocodad.incidents.tracker import IncidentUpdate
from mocodad.scoring.stream import LoggedFrame
from mocodad_service.protocol.limits import MAX_IN_FLIGHT_MESSAGES
from mocodad_service.store.connection import Fields
from mocodad_service.store.sessions import get_frame_field
from mocodad_service.streaming.clock import CameraClock
from mocodad_service.streaming.session import IncidentMetadata, ServerSession

SESSION_FORMAT = b"3"


class SessionState(NamedTuple):
    """The `state` field, which every commit writes. The log's last frame is `end_index` - 1."""

    next_seq: int
    malformed_count: int
    end_index: int
    clock: CameraClock
    kinds_by_person: dict[int, Kind]


class _ServerSnapshot(NamedTuple):
    start_index: int
    session: Snapshot
    metadata: dict[int, IncidentMetadata]


_encode = msgspec.msgpack.encode
decode_state = msgspec.msgpack.Decoder(SessionState).decode
_decode_snapshot = msgspec.msgpack.Decoder(_ServerSnapshot).decode
_pack_record = msgpack.Packer(use_bin_type=False).pack  # Redis's scripts cannot read a bin type.


def encode_snapshot(session: ServerSession) -> Fields:
    snapshot = _ServerSnapshot(
        session.frame_indices.start, take_snapshot(session), session.metadata
    )
    return {"format": SESSION_FORMAT, "snapshot": _encode(snapshot)}


def encode_progress(session: ServerSession, stored_reply_count: int) -> Fields:
    """Return `state`, and the replies after the first `stored_reply_count`."""
    kinds = {person: incident.kind for person, (incident, _) in session.incidents.items()}
    end_index = session.stream.frame_count
    state = session.next_seq, session.malformed_count, end_index, session.clock, kinds
    fields = {"state": _encode(state)}
    numbers = range(session.reply_count - 1, stored_reply_count - 1, -1)
    for number, reply in zip(numbers, reversed(session.replies.values()), strict=False):
        fields[f"reply:{number % MAX_IN_FLIGHT_MESSAGES}"] = reply
    return fields


def encode_frames(session: ServerSession, start_index: int) -> Fields:
    """Return the records of the logged frames from `start_index` on."""
    fields, count = {}, max(session.stream.frame_count - start_index, 0)
    for frame in islice(reversed(session.stream.frames), count):
        _, keypoints, links, rows = record_frame(session, frame)
        index, number, time, reported_time, track_ids, start, _ = frame
        record = number, time, track_ids, keypoints, reported_time, index, start, links, rows
        fields[get_frame_field(index)] = _pack_record(record)
    return fields


def decode_frame(content: bytes) -> FrameRecord:
    record = msgpack.unpackb(content, raw=True)
    number, time, encoded_ids, keypoints, reported_time, index, start, links, rows = record
    track_ids, end = tuple(map(bytes.decode, encoded_ids)), start + len(encoded_ids)
    frame = LoggedFrame(index, number, time, reported_time, track_ids, start, end)
    return FrameRecord(frame, keypoints, links, rows)


def decode_session(session: ServerSession, fields: Fields) -> Sequence[IncidentUpdate]:
    """Load `fields` into a new session, and return the updates from frames after the snapshot.

    There are none unless rounding differs, because every update is saved with a snapshot.
    """
    session.next_seq, session.malformed_count, end_index, session.clock, _ = decode_state(
        fields["state"]
    )
    start_index, snapshot, session.metadata = _decode_snapshot(fields["snapshot"])
    replies = (reply for name, reply in fields.items() if name.startswith("reply:"))
    for seq, reply in sorted((from_json(reply)["seq"], reply) for reply in replies):
        session.cache_reply(seq, reply)
    records = [
        decode_frame(fields[get_frame_field(index)]) for index in range(start_index, end_index)
    ]
    results = restore_session(session, snapshot, records)
    return [update for result in results for update in result.updates]
