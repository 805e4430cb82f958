"""Scans the shards for whatever has timed out, and deletes expired events and index entries."""

import time
from itertools import chain
from typing import NamedTuple

from mocodad_service.protocol.limits import MAX_CLOCK_SKEW_MS
from mocodad_service.settings import Settings
from mocodad_service.store.connection import (
    StoreConnection,
    Transaction,
    to_fields,
    to_milliseconds,
)
from mocodad_service.store.indexes import (
    build_unindex_commands,
    format_index_time,
    parse_incident_id,
    parse_reminder_member,
)
from mocodad_service.store.keys import SHARDS, get_incident_key, get_shard_key

_DAY_MS = 86_400_000
_UNINDEX_BATCH_SIZE = 100


class ShardScan(NamedTuple):
    """`silence_ms` maps each online camera to the time since its last report.

    `recent_cameras` were seen in the last day, and `expired_cameras` not within the retention.
    `due_falls` are the IDs and cameras of the falls whose reminder or escalation may be due.
    """

    silence_ms: dict[str, float]
    recent_cameras: list[str]
    expired_cameras: list[str]
    due_falls: set[tuple[str, str]]


async def sweep_shards(connection: StoreConnection, settings: Settings) -> list[ShardScan]:
    now_ms = round(1000 * time.time())
    replies = await connection.execute_transactions(
        _build_sweep(shard, now_ms, settings) for shard in SHARDS
    )
    scans = []
    for shard, shard_replies in zip(SHARDS, replies, strict=True):
        clock, online, recent, expired, old_members, *timers = shard_replies
        if old_members:
            await _unindex_expired(connection, shard, old_members)
        store_now_ms = to_milliseconds(clock)
        scans.append(
            ShardScan(
                {name: store_now_ms - float(score) for name, score in to_fields(online).items()},
                [name.decode() for name in recent],
                [name.decode() for name in expired],
                set(map(parse_reminder_member, chain(*timers))),
            )
        )
    return scans


def _build_sweep(shard: int, now_ms: int, settings: Settings) -> Transaction:
    cutoff_ms = max(now_ms - 1000 * settings.retention.seconds, 0)
    cameras_key, index_key = get_shard_key(shard, "cameras"), get_shard_key(shard, "incidents")
    cutoff_member = f"({format_index_time(cutoff_ms)}"
    transaction = Transaction(
        shard,
        logged=[
            ("XTRIM", get_shard_key(shard, "events"), "MINID", cutoff_ms),
            ("ZREMRANGEBYSCORE", get_shard_key(shard, "incident-cameras"), 0, cutoff_ms),
        ],
        reads=[
            ("TIME",),
            ("ZRANGE", get_shard_key(shard, "online"), 0, -1, "WITHSCORES"),
            ("ZRANGEBYSCORE", cameras_key, now_ms - _DAY_MS, "+inf"),
            ("ZRANGEBYSCORE", cameras_key, 1, cutoff_ms),
            ("ZRANGEBYLEX", index_key, "-", cutoff_member, "LIMIT", 0, _UNINDEX_BATCH_SIZE),
        ],
    )
    delays_by_index = {"reminders": settings.remind_every}
    if settings.escalate_urls:
        delays_by_index["escalations"] = settings.escalate_after
    else:
        transaction.logged.append(("DEL", get_shard_key(shard, "escalations")))
    for index, seconds in delays_by_index.items():
        key = get_shard_key(shard, index)
        transaction.reads += [
            ("ZRANGEBYSCORE", key, 0, round(now_ms - 1000 * seconds)),
            ("ZRANGEBYSCORE", key, now_ms + MAX_CLOCK_SKEW_MS, "+inf"),
        ]
    return transaction


async def _unindex_expired(connection: StoreConnection, shard: int, members: list[bytes]) -> None:
    """Remove those `members` whose incidents Redis has expired."""
    existence = await connection.execute_pipeline(
        ("EXISTS", get_incident_key(parse_incident_id(member))) for member in members
    )
    expired = [member for member, exists in zip(members, existence, strict=True) if not exists]
    if expired:
        commands = build_unindex_commands(shard, expired)
        await connection.execute_transaction(Transaction(shard, logged=commands))
