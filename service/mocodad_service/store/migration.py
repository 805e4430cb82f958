"""Migrates the incidents that earlier versions stored. No other module knows their formats.

Version 0.1.0's summaries have no `kind`, its `ended` is 1, and its replays are not compressed. It
also kept fewer indexes. Later stores and backups may still hold such incidents.

A shard at `_VERSION` 1 has no index of unacknowledged falls, and keeps `told` after a fall's last
reminder.
"""

import time
from itertools import batched

from pydantic_core import from_json

from mocodad_service.store.connection import (
    Fields,
    StoreConnection,
    StoreUnavailableError,
    Transaction,
    to_fields,
)
from mocodad_service.store.incident_codec import (
    REPLAY_PREFIX,
    UNKNOWN_END_REASON,
    compress_segment,
    decode_incident,
    encode_incident,
)
from mocodad_service.store.indexes import (
    build_index_commands,
    build_unacknowledged_command,
    parse_incident_id,
    to_reminder_member,
)
from mocodad_service.store.keys import SHARDS, get_incident_key, get_shard_key

_BATCH_SIZE = 50
_VERSION = 2


def compute_migrated_fields(fields: Fields) -> Fields:
    """Return the fields of an incident's hash that need a new value, with that value."""
    changes = {
        name: compress_segment(segment)
        for name, segment in fields.items()
        if name.startswith(REPLAY_PREFIX) and segment.startswith(b"[")
    }
    if fields.get("ended") == b"1":
        changes["ended"] = UNKNOWN_END_REASON.encode()
    if (incident := decode_incident(fields)) and "kind" not in from_json(fields["summary"]):
        changes["summary"] = encode_incident(incident)["summary"].encode()
    return changes


async def try_migrate_store(connection: StoreConnection) -> bool:
    """Migrate each shard that is not marked as migrated. Several replicas may do so at once.

    Return False if the store is unavailable. A later call continues where this one stopped.
    """
    try:
        await _migrate_shards(connection)
    except StoreUnavailableError:
        return False
    return True


async def _migrate_shards(connection: StoreConnection) -> None:
    marker_keys = [get_shard_key(shard, "migrated") for shard in SHARDS]
    markers = await connection.execute_pipeline(("GET", key) for key in marker_keys)
    for shard, marker_key, version in zip(SHARDS, marker_keys, markers, strict=True):
        if int(version or 0) >= _VERSION:
            continue
        index_key = get_shard_key(shard, "incidents")
        members = await connection.execute_command("ZRANGE", index_key, 0, -1)
        for batch in batched(members, _BATCH_SIZE, strict=False):
            keys = [get_incident_key(parse_incident_id(member)) for member in batch]
            while not await _try_migrate_incidents(connection, shard, keys):
                pass
        await connection.execute_command("SET", marker_key, _VERSION)


async def _try_migrate_incidents(connection: StoreConnection, shard: int, keys: list[str]) -> bool:
    """Return False if an incident has changed between its read and its write."""
    replies = await connection.execute_pipeline(("HGETALL", key) for key in keys)
    reminders_key = get_shard_key(shard, "reminders")
    reminders = set(await connection.execute_command("ZRANGE", reminders_key, 0, -1))
    transactions = []
    for key, fields in zip(keys, map(to_fields, replies), strict=True):
        changes = compute_migrated_fields(fields)
        if not (incident := decode_incident(fields | changes)):
            continue
        transaction = Transaction(shard, logged=[build_unacknowledged_command(incident)])
        for name in ("summary", "ended", "verdict", "acknowledged", "told"):
            transaction.checks.append((("HGET", key, name), fields.get(name, b"")))
        if changes:
            transaction.logged += [("HSET", key, *field) for field in changes.items()]
            transaction.logged += build_index_commands(incident, round(1000 * time.time()))
        elif (
            incident.needs_response
            and to_reminder_member(incident.id, incident.camera).encode() not in reminders
        ):
            transaction.logged.append(("HDEL", key, "told"))
        transactions.append(transaction)
    return None not in await connection.execute_transactions(transactions)
