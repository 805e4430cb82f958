"""An optimistic transaction on one camera: its stored state, and the writes that change it."""

import hashlib
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from itertools import chain
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from mocodad.incidents.incident import KINDS, Position
from mocodad.incidents.marks import MAX_MARKS
from mocodad_service.protocol.cameras import CameraSettings, CameraStatus
from mocodad_service.protocol.incidents import Incident
from mocodad_service.protocol.summaries import EventType
from mocodad_service.settings import Retention
from mocodad_service.store.connection import Transaction, to_fields, to_milliseconds
from mocodad_service.store.events import (
    StoredEvent,
    build_publish_command,
    format_incident_event_id,
)
from mocodad_service.store.incident_codec import REPLAY_PREFIX, encode_incident
from mocodad_service.store.incidents import (
    build_record_read,
    build_unacknowledged_read,
    parse_record_reply,
)
from mocodad_service.store.indexes import (
    build_index_commands,
    build_unindex_commands,
    parse_incident_id,
    to_reminder_member,
)
from mocodad_service.store.keys import (
    get_camera_key,
    get_camera_shard,
    get_incident_key,
    get_shard_key,
)

# The interval between the status writes that reach the store's disk.
_DURABLE_STATUS_INTERVAL_MS = 300_000


class UnresolvedFall(NamedTuple):
    """An acknowledged fall that ended without the person being seen to get up."""

    position: Position
    acknowledged_at: datetime
    expires_at_ms: int


_UNRESOLVED_FALLS = TypeAdapter(dict[str, UnresolvedFall])


class CameraTransaction:
    """A camera as it was read at the store's time `now_ms`.

    `last_report_ms` is None if the camera is offline. `mark_times` has the time at which each
    incident was marked as normal. `protected_ids` are those and the unacknowledged falls.
    `open_incidents` maps each open incident's ID to whether it is muted. `incidents` has the
    records that were read.

    The methods add writes to `transaction`, which fails if the camera has changed since the read.
    """

    def __init__(self, name: str, retention: Retention, replies: list[Any]) -> None:
        """Parse the `replies` to the transaction from `build_read`."""
        self.name, self._retention = name, retention
        self._shard, self._key = get_camera_shard(name), get_camera_key("camera", name)
        clock, fields, open_incidents, last_seen, last_report, session, marks, *replies = replies
        self._incident_count, self.oldest_members, unacknowledged, *records = replies
        self.now_ms = to_milliseconds(clock)
        self._fields = to_fields(fields)
        self.is_known = last_seen is not None
        self.last_report_ms = None if last_report is None else float(last_report)
        self.session_owner: bytes = session[0] or b""
        self.session_fence: bytes = session[1] or b""
        self.mark_times = to_fields(marks)
        self.protected_ids = {*self.mark_times, *map(parse_incident_id, unacknowledged)}
        self.open_incidents = {
            incident_id: muted == b"1" for incident_id, muted in to_fields(open_incidents).items()
        }
        incidents = filter(None, map(parse_record_reply, records))
        self.incidents = {incident.id: incident for incident in incidents}
        self._clock_offset_ms = self.now_ms - 1000 * time.monotonic()
        self._create_transaction()

    def _create_transaction(self) -> None:
        revision_check = ("HGET", self._key, "revision"), self._fields.get("revision", b"")
        self.transaction = Transaction(self._shard, [revision_check], [], [], [])

    def request_time(self) -> None:
        """Make the transaction return the store's time, for `begin_next`."""
        self.transaction.reads = [("TIME",)]

    def begin_next(self, replies: list[Any]) -> None:
        """Start another transaction without a read, once this one has returned `replies`.

        It can change the open incidents, but needs a read to add one.
        """
        if replies:
            self._clock_offset_ms = to_milliseconds(replies[0]) - 1000 * time.monotonic()
            self.incidents = {
                id_: self.incidents[id_] for id_ in self.incidents.keys() & self.open_incidents
            }
            self.oldest_members = []
        self._create_transaction()

    def advance_time(self) -> None:
        """Set `now_ms` to the store's current time, as estimated from its last reply."""
        self.now_ms = round(self._clock_offset_ms + 1000 * time.monotonic())

    @staticmethod
    def build_read(
        name: str, retention: Retention, incident_ids: Sequence[str], protected_count: int
    ) -> Transaction:
        shard, index_key = get_camera_shard(name), get_camera_key("incidents", name)
        # The range ends at the last incident that adding all of `incident_ids` could evict.
        last_evictable = min(len(incident_ids) + protected_count - retention.max_incidents, 0) - 1
        return Transaction(
            shard,
            reads=[
                ("TIME",),
                ("HGETALL", get_camera_key("camera", name)),
                ("HGETALL", get_camera_key("open", name)),
                ("ZSCORE", get_shard_key(shard, "cameras"), name),
                ("ZSCORE", get_shard_key(shard, "online"), name),
                ("HMGET", get_camera_key("session", name), "owner", "fence"),
                ("ZRANGE", get_camera_key("normal", name), 0, -1, "WITHSCORES"),
                ("ZCARD", index_key),
                ("ZRANGE", index_key, 0, last_evictable),
                build_unacknowledged_read(name),
                *map(build_record_read, incident_ids),
            ],
        )

    @property
    def has_settings(self) -> bool:
        return "settings" in self._fields

    @property
    def settings(self) -> CameraSettings:
        return CameraSettings.model_validate_json(self._fields.get("settings", "{}"))

    @property
    def has_status(self) -> bool:
        return "status" in self._fields

    @property
    def status(self) -> CameraStatus:
        return CameraStatus.model_validate_json(self._fields.get("status", "{}"))

    @property
    def encoded_threshold(self) -> bytes | None:
        return self._fields.get("threshold")

    @property
    def unresolved_falls(self) -> dict[str, UnresolvedFall]:
        return _UNRESOLVED_FALLS.validate_json(self._fields.get("unresolved", "{}"))

    def set_unresolved_falls(self, falls: dict[str, UnresolvedFall]) -> None:
        self._fields["unresolved"] = _UNRESOLVED_FALLS.dump_json(falls)
        self._add_write("HSET", self._key, "unresolved", self._fields["unresolved"])

    def set_settings(self, settings: CameraSettings) -> None:
        self._update_revision()
        self._fields["settings"] = settings.model_dump_json().encode()
        self._add_write("HSET", self._key, "settings", self._fields["settings"])
        self._add_write("ZADD", get_shard_key(self._shard, "cameras"), "NX", 0, self.name)

    def set_online(self, status: CameraStatus, encoded_threshold: bytes) -> None:
        """Mark the camera online, with its status and threshold.

        The writes are durable only if they publish an event, or every
        `_DURABLE_STATUS_INTERVAL_MS`.
        """
        self._update_revision()
        has_new_problems = status.problems != self.status.problems
        fields = {"status": status.model_dump_json().encode(), "threshold": encoded_threshold}
        writes = self.transaction.unlogged
        durable_due_ms = int(self._fields.get("logged", 0)) + _DURABLE_STATUS_INTERVAL_MS
        if not self.last_report_ms or has_new_problems or self.now_ms >= durable_due_ms:
            fields["logged"] = b"%d" % self.now_ms
            writes = self.transaction.logged
        self._fields |= fields
        writes.append(("HSET", self._key, *chain(*fields.items())))
        for index in ("cameras", "online"):
            writes.append(("ZADD", get_shard_key(self._shard, index), self.now_ms, self.name))
        if not self.last_report_ms:
            self._publish_camera_event("camera.online")
        if has_new_problems:
            self._publish_camera_event("camera.impaired" if status.problems else "camera.restored")
        self.last_report_ms = self.now_ms

    def register_camera(self) -> None:
        """List a camera that has never sent a frame, and report it offline once."""
        if not (self.has_status or "registered" in self._fields):
            self._add_write("HSET", self._key, "registered", 1)
            self._add_write("ZADD", get_shard_key(self._shard, "cameras"), self.now_ms, self.name)
            self.set_offline()

    def set_offline(self) -> None:
        self._update_revision()
        self._add_write("ZREM", get_shard_key(self._shard, "online"), self.name)
        self._publish_camera_event("camera.offline")

    def delete_camera(self) -> None:
        """Delete the camera with its settings and threshold. Its incidents stay."""
        self._add_write("DEL", self._key, get_camera_key("background", self.name))
        self._add_write("ZREM", get_shard_key(self._shard, "cameras"), self.name)
        self._publish_camera_event("camera.removed")

    def put_incident(self, incident: Incident) -> None:
        """Write the fields in which `incident` differs from its stored record."""
        self._update_revision()
        previous = self.incidents.get(incident.id)
        previous_fields = encode_incident(previous) if previous else {}
        changes = {
            name: value
            for name, value in encode_incident(incident).items()
            if value != previous_fields.get(name, "")
        }
        key = get_incident_key(incident.id)
        for name, value in changes.items():
            self._add_write(*(("HSET", key, name, value) if value else ("HDEL", key, name)))
        # An open incident's summary changes every second, but the indexes depend only on `kind`.
        if previous is None or previous.kind != incident.kind or changes.keys() - {"summary"}:
            self.transaction.logged += build_index_commands(incident, self.now_ms)
        if previous is None:
            self._incident_count += 1
            index_key = get_camera_key("incidents", self.name)
            self._add_write("EXPIRE", index_key, self._retention.seconds)
        self.incidents[incident.id] = incident

        if incident.state == "ended":
            self.discard_open_incident(incident.id)
        elif self.open_incidents.get(incident.id) != incident.muted:
            self.open_incidents[incident.id] = incident.muted
            open_key = get_camera_key("open", self.name)
            self._add_write("HSET", open_key, incident.id, int(incident.muted))

    def discard_open_incident(self, incident_id: str) -> None:
        if self.open_incidents.pop(incident_id, None) is not None:
            self._add_write("HDEL", get_camera_key("open", self.name), incident_id)

    def add_replay_segments(self, incident_id: str, segments: Mapping[str, bytes]) -> None:
        """Write the segments, of which there may be none, and restart the retention period."""
        key = get_incident_key(incident_id)
        if segments:
            fields = ((REPLAY_PREFIX + name, segment) for name, segment in segments.items())
            self._add_write("HSET", key, *chain.from_iterable(fields))
        self._add_write("EXPIRE", key, self._retention.seconds)

    def evict_oldest_incidents(self, *, except_ids: Collection[str]) -> None:
        """Delete the oldest ended incidents that exceed the retention's `max_incidents`.

        A protected incident is deleted only if those alone exceed the limit.
        """
        max_count, retained_ids = self._retention.max_incidents, {*self.open_incidents, *except_ids}
        new_falls = (id_ for id_, incident in self.incidents.items() if incident.needs_response)
        protected_ids = self.protected_ids.union(new_falls)
        members: dict[bool, list[bytes]] = {False: [], True: []}  # By whether they are protected.
        for member in self.oldest_members:
            if (incident_id := parse_incident_id(member)) not in retained_ids:
                members[incident_id in protected_ids].append(member)
        evicted = members[True][: max(len(protected_ids) - max_count, 0)]
        evicted += members[False][: max(self._incident_count - len(evicted) - max_count, 0)]
        for member in evicted:
            incident_id = parse_incident_id(member)
            self._add_write("DEL", get_incident_key(incident_id))
            self._add_write("ZREM", get_camera_key("incidents", self.name), member)
            self._add_write("ZREM", get_camera_key("normal", self.name), incident_id)
            self.transaction.logged += build_unindex_commands(self._shard, [member])
            self._incident_count -= 1

    def add_mark(self, incident_id: str) -> None:
        """Add an incident to the camera's marks, of which the newest `MAX_MARKS` are kept."""
        key = get_camera_key("normal", self.name)
        self._add_write("ZADD", key, self.now_ms, incident_id)
        self._add_write("ZREMRANGEBYRANK", key, 0, -MAX_MARKS - 1)
        self._add_write("EXPIRE", key, self._retention.seconds)

    def cancel_timers(self, incident_id: str) -> None:
        member = to_reminder_member(incident_id, self.name)
        for index in ("reminders", "escalations"):
            self._add_write("ZREM", get_shard_key(self._shard, index), member)

    def publish_incident_event(
        self, incident: Incident, event_type: EventType, id_suffix: str
    ) -> None:
        event_id = format_incident_event_id(incident, event_type, id_suffix)
        self._publish_event(event_type, event_id, incident)

    def _publish_camera_event(self, event_type: EventType) -> None:
        change = event_type.removeprefix("camera.")
        digest = hashlib.sha256(f"{change} {self.now_ms} {self.name}".encode()).hexdigest()
        self._publish_event(event_type, f"{digest[:20]}-{change}", None)

    def _publish_event(
        self, event_type: EventType, event_id: str, incident: Incident | None
    ) -> None:
        unmuted_ids = [id_ for id_, is_muted in self.open_incidents.items() if not is_muted]
        kinds = {self.incidents[id_].kind for id_ in unmuted_ids if id_ in self.incidents}
        open_kinds = [kind for kind in KINDS if kind in kinds]
        event = StoredEvent(
            event_type,
            event_id,
            self.name,
            len(unmuted_ids),
            open_kinds,
            incident,
            self.status.problems,
        )
        self.transaction.logged.append(build_publish_command(event))

    def _add_write(self, *command: object) -> None:
        self.transaction.logged.append(command)

    def _update_revision(self) -> None:
        self._fields["revision"] = secrets.token_hex(8).encode()
        self.transaction.unlogged.append(("HSET", self._key, "revision", self._fields["revision"]))
