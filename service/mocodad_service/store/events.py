"""The event streams, one for each shard, and the consumer group of each receiver."""

import secrets
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from mocodad.incidents.incident import Kind
from mocodad_service.protocol.cameras import Problem
from mocodad_service.protocol.incidents import Incident
from mocodad_service.protocol.summaries import EventType
from mocodad_service.store.connection import (
    Command,
    StoreConnection,
    Transaction,
    to_fields,
    to_milliseconds,
)
from mocodad_service.store.incident_codec import (
    UNKNOWN_END_REASON,
    decode_summary,
    encode_end_reason,
    encode_summary,
)
from mocodad_service.store.keys import SHARDS, get_camera_shard, get_shard_key

_MAX_STREAM_LENGTH = 10_000
_READ_BATCH_SIZE = 100
_LEASE_SECONDS = 8
# All replicas read under one name, so a lease's next holder finds the entries left pending.
_CONSUMER_NAME = "mocodad"
# The IDs from which XREADGROUP reads pending entries, and undelivered entries.
_FIRST_PENDING_ID, _NEW_ENTRIES_ID = b"0", b">"
_STREAM_KEYS = [get_shard_key(shard, "events") for shard in SHARDS]


class StoredEvent(NamedTuple):
    """`open_incidents` and `open_kinds` describe the camera's unmuted incidents at that time."""

    type: EventType
    id: str
    camera: str
    open_incidents: int
    open_kinds: list[Kind]
    incident: Incident | None
    problems: Sequence[Problem] = ()


class StreamEntry(NamedTuple):
    """`event` is None if the entry was trimmed from its stream while it was pending."""

    stream_key: str
    id: bytes
    event: StoredEvent | None

    @property
    def unix_seconds(self) -> float:
        return int(self.id.partition(b"-")[0]) / 1000


class LeaseUnavailableError(Exception):
    """Another replica holds the receiver's lease."""


def format_incident_event_id(incident: Incident, event_type: EventType, suffix: str) -> str:
    """The events of a reopened incident have new IDs."""
    parts = incident.id, event_type.removeprefix("incident."), suffix, incident.reopen_count
    return "-".join(map(str, filter(None, parts)))


def build_publish_command(event: StoredEvent) -> Command:
    fields = {
        "type": event.type,
        "id": event.id,
        "camera": event.camera,
        "open_incidents": event.open_incidents,
        "open_kinds": " ".join(event.open_kinds),
        "problems": " ".join(event.problems),
        "incident": encode_summary(event.incident) if event.incident else "",
        "end_reason": encode_end_reason(event.incident) if event.incident else "",
    }
    arguments = (argument for field in fields.items() for argument in field)
    stream_key = _STREAM_KEYS[get_camera_shard(event.camera)]
    return "XADD", stream_key, "MAXLEN", "~", _MAX_STREAM_LENGTH, "*", *arguments


def _decode_event(pairs: list[bytes]) -> StoredEvent:
    """Decode an entry. Entries cannot be migrated, so fields that older ones lack are optional."""
    fields: dict[str, Any] = {name: value.decode() for name, value in to_fields(pairs).items()}
    incident = None
    if fields["incident"]:
        default_reason = UNKNOWN_END_REASON if fields["type"] == "incident.ended" else ""
        incident = decode_summary(fields["incident"], fields.get("end_reason", default_reason))
    return StoredEvent(
        fields["type"],
        fields["id"],
        fields["camera"],
        int(fields.get("open_incidents", 0)),
        fields.get("open_kinds", "").split(),
        incident,
        fields.get("problems", "").split(),
    )


class EventConsumer:
    """Reads every shard's events for the consumer group `group`.

    One replica at a time holds the group's lease. An entry is pending until it is acknowledged.
    """

    def __init__(self, connection: StoreConnection, group: str) -> None:
        self._connection, self._group = connection, group
        self._replica_id, self._lease_key = secrets.token_hex(8), get_shard_key(0, "turn", group)
        # A new group gets the events from now on, and not the older ones in the streams.
        self._start_time = time.monotonic() - 1
        self._cursors = dict.fromkeys(_STREAM_KEYS, _FIRST_PENDING_ID)
        self._last_ids = dict.fromkeys(_STREAM_KEYS, b"0")

    async def subscribe_group(self) -> None:
        """Create the group on each stream unless it exists, and rewind to the pending entries."""
        self._cursors = dict.fromkeys(_STREAM_KEYS, _FIRST_PENDING_ID)
        [[clock]] = await self._connection.execute_transactions([Transaction(0, reads=[("TIME",)])])
        start_ms = to_milliseconds(clock) - round(1000 * (time.monotonic() - self._start_time))
        await self._connection.execute_pipeline(
            (
                ("XGROUP", "CREATE", key, self._group, f"{start_ms}-0", "MKSTREAM")
                for key in _STREAM_KEYS
            ),
            ignored_error="BUSYGROUP",
        )

    async def acquire_lease(self) -> None:
        """Acquire or renew the lease, or raise `LeaseUnavailableError`."""
        await self._execute_with_lease("EXPIRE", self._lease_key, _LEASE_SECONDS)

    async def release_lease(self) -> None:
        await self._execute_with_lease("DEL", self._lease_key)

    async def _execute_with_lease(self, *command: object) -> None:
        acquire = "SET", self._lease_key, self._replica_id, "NX", "EX", _LEASE_SECONDS
        holder_check = ("GET", self._lease_key), self._replica_id
        _, reply = await self._connection.execute_transactions(
            [Transaction(0, unlogged=[acquire]), Transaction(0, [holder_check], [command])]
        )
        if reply is None:
            raise LeaseUnavailableError

    async def read_entries(self) -> list[StreamEntry]:
        """Return all the entries that this consumer has not read since it subscribed."""
        entries, has_more = [], True
        while has_more:
            batch, has_more = await self._read_batch()
            entries += batch
        return entries

    async def _read_batch(self) -> tuple[list[StreamEntry], bool]:
        """Return a batch of entries, and whether there may be more to read at once."""
        replies = await self._connection.execute_transactions(map(self._build_read, SHARDS))
        entries, has_more = [], False
        for key, (read_reply, last_entries) in zip(_STREAM_KEYS, replies, strict=True):
            rows = read_reply[0][1] if read_reply else []
            self._last_ids[key] = last_entries[0][0] if last_entries else b"0"
            is_reading_pending = self._cursors[key] != _NEW_ENTRIES_ID
            has_more |= is_reading_pending or len(rows) == _READ_BATCH_SIZE
            if is_reading_pending:
                self._cursors[key] = rows[-1][0] if rows else _NEW_ENTRIES_ID
            for entry_id, pairs in rows:
                entries.append(StreamEntry(key, entry_id, _decode_event(pairs) if pairs else None))
        return entries, has_more

    def _build_read(self, shard: int) -> Transaction:
        key = _STREAM_KEYS[shard]
        read_group = "XREADGROUP", "GROUP", self._group, _CONSUMER_NAME, "COUNT", _READ_BATCH_SIZE
        return Transaction(
            shard,
            reads=[
                (*read_group, "STREAMS", key, self._cursors[key]),
                ("XREVRANGE", key, "+", "-", "COUNT", 1),
            ],
        )

    async def wait_for_entries(self, timeout_seconds: float) -> bool:
        """Wait for an entry that is newer than the last read. Return whether there may be one."""
        return await self._connection.wait_for_entries(self._last_ids, timeout_seconds)

    async def acknowledge_entries(self, entries: Sequence[StreamEntry]) -> None:
        if entries:
            await self._connection.execute_pipeline(
                ("XACK", entry.stream_key, self._group, entry.id) for entry in entries
            )
