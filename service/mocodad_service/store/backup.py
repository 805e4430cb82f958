"""Backup and restore. A backup is one zip file, which restores into any kind of store.

    format              the backup format's version
    token               and `model.safetensors`, if the data directory has them
    cameras/N           MessagePack: a camera's name, last-seen time, hash and marks
    incidents/N         MessagePack: an incident's hash

Redis's own snapshots are not used, because not all Redis and Valkey versions can read each other's.
"""

import secrets
import time
import zlib
from collections.abc import AsyncIterator
from itertools import batched, chain
from pathlib import Path
from typing import IO, Literal, NamedTuple
from zipfile import BadZipFile, ZipFile

import msgpack

from mocodad.errors import MocodadError
from mocodad.files import write_atomically
from mocodad_service.settings import Retention
from mocodad_service.store.connection import (
    Command,
    Fields,
    StoreConnection,
    Transaction,
    to_fields,
)
from mocodad_service.store.incident_codec import decode_incident
from mocodad_service.store.indexes import build_index_commands
from mocodad_service.store.keys import (
    SHARDS,
    get_camera_key,
    get_camera_shard,
    get_incident_key,
    get_shard_key,
)
from mocodad_service.store.migration import compute_migrated_fields

_FORMAT = b"mocodad backup 1"
_DATA_FILE_NAMES = "token", "model.safetensors"
_BATCH_SIZE = 100


class BackupCounts(NamedTuple):
    camera_count: int
    incident_count: int


async def write_backup(
    connection: StoreConnection, data_dir: Path, file: IO[bytes]
) -> BackupCounts:
    """Write a backup to `file`. This is safe while the service is running."""
    camera_count = incident_count = 0
    with ZipFile(file, "w") as archive:
        for name in _DATA_FILE_NAMES:
            if (data_dir / name).exists():
                archive.writestr(name, (data_dir / name).read_bytes())
        async for camera, last_seen_ms, fields in _iter_hashes(connection, "cameras"):
            marks_key = get_camera_key("normal", camera)
            marks = await _read_sorted_set(connection, get_camera_shard(camera), marks_key)
            record = camera, last_seen_ms, fields, marks
            archive.writestr(f"cameras/{camera_count}", msgpack.packb(record))
            camera_count += 1
        async for _, _, fields in _iter_hashes(connection, "incidents"):
            archive.writestr(f"incidents/{incident_count}", msgpack.packb(fields))
            incident_count += 1
        if not (camera_count or incident_count):
            raise MocodadError(
                "the store is empty (0 cameras, 0 incidents): "
                "pass the server's --data-dir or --redis-url"
            )
        # It comes last, because an error still closes the archive as a valid zip file.
        archive.writestr("format", _FORMAT)
    return BackupCounts(camera_count, incident_count)


async def _read_sorted_set(connection: StoreConnection, shard: int, key: str) -> Fields:
    """Return each member's score."""
    read = Transaction(shard, reads=[("ZRANGE", key, 0, -1, "WITHSCORES")])
    [[reply]] = await connection.execute_transactions([read])
    return to_fields(reply)


async def _iter_hashes(
    connection: StoreConnection, index: Literal["cameras", "incidents"]
) -> AsyncIterator[tuple[str, float, Fields]]:
    """Yield each member of `index` whose hash exists, with its score and that hash."""

    def get_hash_key(member: str) -> str:
        if index == "cameras":
            return get_camera_key("camera", member)
        return get_incident_key(member.partition(":")[2])

    for shard in SHARDS:
        scores = await _read_sorted_set(connection, shard, get_shard_key(shard, index))
        for members in batched(scores, _BATCH_SIZE, strict=False):
            reads: list[Command] = [("HGETALL", get_hash_key(member)) for member in members]
            [replies] = await connection.execute_transactions([Transaction(shard, reads=reads)])
            for member, reply in zip(members, replies, strict=True):
                if reply:
                    yield member, float(scores[member]), to_fields(reply)


def open_backup(file: IO[bytes]) -> ZipFile:
    """Open a backup and verify every entry's checksum, so that a corrupt one restores nothing."""
    try:
        archive = ZipFile(file)
        version, corrupt_entry = archive.read("format"), archive.testzip()
    except BadZipFile, KeyError, EOFError, zlib.error:
        raise MocodadError("the file is truncated, or is not from `mocodad backup`") from None
    if corrupt_entry:
        raise MocodadError(f"the backup is corrupt in entry {corrupt_entry}")
    if version != _FORMAT:
        raise MocodadError(
            f"unsupported backup format {version[:40].decode(errors='replace')!r}, "
            f"expected {_FORMAT.decode()!r}: upgrade mocodad"
        )
    return archive


def restore_files(archive: ZipFile, data_dir: Path) -> list[str]:
    """Restore the token and model, and return the names of the files that changed.

    An overwritten file is kept as `NAME.replaced`.
    """
    changed_names = []
    for name in _DATA_FILE_NAMES:
        if name not in archive.namelist():
            continue
        path, content = data_dir / name, archive.read(name)
        if not path.exists() or path.read_bytes() != content:
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            if path.exists():
                write_atomically(path.with_name(f"{name}.replaced"), path.read_bytes(), 0o600)
            write_atomically(path, content, 0o600)
            changed_names.append(name)
    return changed_names


async def restore_store(
    archive: ZipFile, connection: StoreConnection, retention: Retention
) -> BackupCounts:
    """Restore the cameras' settings, and add the incidents that the store lacks."""
    counts = []
    # A running server loads a mark's incident as soon as it sees the mark, so incidents come first.
    for prefix, build_restore in (
        ("incidents/", _build_incident_restore),
        ("cameras/", _build_camera_restore),
    ):
        entry_names = [name for name in archive.namelist() if name.startswith(prefix)]
        restored_count = 0
        for batch in batched(entry_names, _BATCH_SIZE, strict=False):
            records = (msgpack.unpackb(archive.read(name)) for name in batch)
            replies = await connection.execute_transactions(
                build_restore(record, retention) for record in records
            )
            restored_count += len(replies) - replies.count(None)
        counts.append(restored_count)
    return BackupCounts(*reversed(counts))


def _build_camera_restore(
    record: tuple[str, float, Fields, Fields], retention: Retention
) -> Transaction:
    name, last_seen_ms, fields, marks = record
    fields |= {"revision": secrets.token_hex(8).encode()}
    shard, marks_key = get_camera_shard(name), get_camera_key("normal", name)
    writes: list[Command] = [
        ("HDEL", get_camera_key("camera", name), "settings"),  # Defaults are not in the record.
        ("HSET", get_camera_key("camera", name), *chain(*fields.items())),
        ("ZADD", get_shard_key(shard, "cameras"), "GT", round(last_seen_ms), name),
        *(("ZADD", marks_key, time_ms, incident_id) for incident_id, time_ms in marks.items()),
        ("EXPIRE", marks_key, retention.seconds),
    ]
    return Transaction(shard, logged=writes)


def _build_incident_restore(fields: Fields, retention: Retention) -> Transaction:
    """Build the transaction that restores an incident, unless the store has it.

    The incident is kept for a full retention period from now, is ended if it was open, and gets no
    reminders or escalation.
    """
    fields = {"ended": b"restarted"} | fields
    fields = {name: value for name, value in fields.items() if name not in ("told", "raised")}
    fields |= compute_migrated_fields(fields)
    incident = decode_incident(fields)
    assert incident is not None
    key, shard = get_incident_key(incident.id), get_camera_shard(incident.camera)
    writes: list[Command] = [
        *(("HSET", key, *field) for field in fields.items()),
        *build_index_commands(incident, round(1000 * time.time())),
        ("EXPIRE", key, retention.seconds),
        ("EXPIRE", get_camera_key("incidents", incident.camera), retention.seconds),
    ]
    return Transaction(shard, checks=[(("EXISTS", key), 0)], logged=writes)
