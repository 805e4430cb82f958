"""Reads stored incidents and their snapshots. `CameraTransaction` writes their records."""

import heapq
from collections.abc import Iterable, Sequence
from itertools import islice

from mocodad.incidents.incident import Kind
from mocodad_service.protocol.incidents import Incident, IncidentFilter, Overview, ReplayFrame
from mocodad_service.store.connection import Command, StoreConnection, Transaction, to_fields
from mocodad_service.store.incident_codec import RECORD_FIELDS, decode_incident, decode_replay
from mocodad_service.store.indexes import (
    parse_incident_id,
    parse_reminder_member,
    to_index_member,
    to_index_time,
)
from mocodad_service.store.keys import (
    SHARDS,
    get_camera_key,
    get_camera_shard,
    get_incident_key,
    get_incident_shard,
    get_shard_key,
)

# The number of incidents that a page reads at a time, when it filters by their state.
_FILTER_SCAN_COUNT = 500
# Sorts after every index member.
_MAX_MEMBER = "~"


def create_incident_id(camera: str, hex_digest: str) -> str:
    """Return 20 hexadecimal digits, of which the first two are the camera's shard."""
    return f"{get_camera_shard(camera):02x}{hex_digest[:18]}"


def build_record_read(incident_id: str) -> Command:
    return "HMGET", get_incident_key(incident_id), *RECORD_FIELDS


def build_unacknowledged_read(camera: str) -> Command:
    """Read the index members of the camera's unacknowledged falls."""
    shard_key = get_shard_key(get_camera_shard(camera), "unacknowledged")
    return "ZINTER", 2, shard_key, get_camera_key("incidents", camera)


def parse_record_reply(values: Sequence[bytes | None]) -> Incident | None:
    return decode_incident(dict(zip(RECORD_FIELDS, values, strict=True)))


class IncidentRepository:
    def __init__(self, connection: StoreConnection) -> None:
        self._connection = connection

    async def get_incidents(self, incident_ids: Iterable[str]) -> list[Incident]:
        """Return those of the incidents that are stored."""
        replies = await self._connection.execute_pipeline(map(build_record_read, incident_ids))
        return list(filter(None, map(parse_record_reply, replies)))

    async def get_incident(self, incident_id: str) -> Incident | None:
        return next(iter(await self.get_incidents([incident_id])), None)

    async def get_with_replay(self, incident_id: str) -> tuple[Incident, list[ReplayFrame]] | None:
        reply = await self._connection.execute_command("HGETALL", get_incident_key(incident_id))
        fields = to_fields(reply)
        incident = decode_incident(fields)
        return (incident, decode_replay(fields)) if incident else None

    async def get_ttl_ms(self, incident_id: str) -> int:
        return int(await self._connection.execute_command("PTTL", get_incident_key(incident_id)))

    async def list_page(self, query: IncidentFilter) -> tuple[list[Incident], str | None]:
        """Return a page of matching incidents, newest first, and any cursor for the next page."""
        is_filtered = (
            query.kind or query.verdict or {query.acknowledged, query.unanswered} != {None}
        )
        scan_count = max(query.limit + 1, _FILTER_SCAN_COUNT if is_filtered else 0)
        incidents: list[Incident] = []
        while len(incidents) <= query.limit:
            members = await self._list_members(query, scan_count)
            scanned = await self.get_incidents(map(parse_incident_id, members))
            incidents += filter(query.matches_incident, scanned)
            if len(members) < scan_count:
                break
            query = query.model_copy(update={"cursor": members[-1].decode()})
        page = incidents[: query.limit]
        return page, to_index_member(page[-1]) if len(incidents) > query.limit else None

    async def _list_members(self, query: IncidentFilter, count: int) -> list[bytes]:
        until = to_index_time(query.until) if query.until else _MAX_MEMBER
        upper_bound = f"({min(query.cursor or _MAX_MEMBER, until)}"
        lower_bound = f"[{to_index_time(query.since)}" if query.since else "-"
        if query.camera:
            index_keys = [get_camera_key("incidents", query.camera)]
        else:
            index = "unreviewed" if query.verdict == "unreviewed" else "incidents"
            index = "unacknowledged" if query.unanswered else index
            index_keys = [get_shard_key(shard, index) for shard in SHARDS]
        members_by_index = await self._connection.execute_pipeline(
            ("ZREVRANGEBYLEX", key, upper_bound, lower_bound, "LIMIT", 0, count)
            for key in index_keys
        )
        return list(islice(heapq.merge(*members_by_index, reverse=True), count))

    async def get_overview(self) -> Overview:
        replies = await self._connection.execute_transactions(
            Transaction(
                shard,
                reads=[
                    ("ZCARD", get_shard_key(shard, "unreviewed")),
                    ("ZCARD", get_shard_key(shard, "unacknowledged")),
                    ("ZRANGE", get_shard_key(shard, "incident-cameras"), 0, -1),
                    ("GET", get_shard_key(shard, "revision")),
                ],
            )
            for shard in SHARDS
        )
        unreviewed_counts, fall_counts, cameras_by_shard, revisions = zip(*replies, strict=True)
        return Overview(
            unreviewed=sum(unreviewed_counts),
            unanswered=sum(fall_counts),
            cameras=sorted(name.decode() for names in cameras_by_shard for name in names),
            revision=sum(int(revision or 0) for revision in revisions),
        )

    async def list_unacknowledged_ids(self, camera: str) -> list[str]:
        read = Transaction(get_camera_shard(camera), reads=[build_unacknowledged_read(camera)])
        [[members]] = await self._connection.execute_transactions([read])
        return list(map(parse_incident_id, members))

    async def list_unescalated_falls(self) -> list[Incident]:
        replies = await self._connection.execute_transactions(
            Transaction(shard, reads=[("ZRANGE", get_shard_key(shard, "escalations"), 0, -1)])
            for shard in SHARDS
        )
        return await self.get_incidents(
            parse_reminder_member(member)[0] for [members] in replies for member in members
        )

    async def save_snapshot(self, incident_id: str, jpeg: bytes, kind: Kind) -> bool:
        """Add a snapshot, which expires with its incident. Return whether the incident exists."""
        key = get_incident_key(incident_id)
        transaction = Transaction(
            get_incident_shard(incident_id),
            checks=[(("HEXISTS", key, "summary"), 1)],
            logged=[("HSET", key, "snapshot", jpeg, "snapshot_kind", kind)],
        )
        return await self._connection.execute_transaction(transaction) is not None

    async def get_snapshot(self, incident_id: str, kind: Kind | None = None) -> bytes | None:
        """Return the incident's snapshot, unless it is known to show another `kind`."""
        key = get_incident_key(incident_id)
        reply = await self._connection.execute_command("HMGET", key, "snapshot", "snapshot_kind")
        jpeg: bytes | None = reply[0]
        return None if kind and reply[1] not in (None, kind.encode()) else jpeg

    async def has_snapshot(self, incident_id: str) -> bool:
        key = get_incident_key(incident_id)
        return bool(await self._connection.execute_command("HEXISTS", key, "snapshot"))
