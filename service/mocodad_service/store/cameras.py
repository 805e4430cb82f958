"""Reads stored cameras, and runs transactions on them."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from itertools import batched
from typing import Any

from mocodad.incidents.incident import KINDS
from mocodad_service.protocol.cameras import CameraInfo, CameraSettings, CameraStatus
from mocodad_service.protocol.incidents import to_utc
from mocodad_service.protocol.limits import BACKGROUND_TTL_SECONDS
from mocodad_service.settings import Retention
from mocodad_service.store.camera_transaction import CameraTransaction
from mocodad_service.store.connection import Command, StoreConnection, Transaction
from mocodad_service.store.incidents import IncidentRepository
from mocodad_service.store.keys import SHARDS, get_camera_key, get_camera_shard, get_shard_key


class CameraRepository:
    def __init__(
        self, connection: StoreConnection, retention: Retention, incidents: IncidentRepository
    ) -> None:
        self._connection, self._retention, self._incidents = connection, retention, incidents

    async def begin_transactions(
        self, incident_ids_by_camera: Mapping[str, Collection[str]], *, is_urgent: bool = False
    ) -> dict[str, CameraTransaction]:
        """Read each camera, with the incidents that are listed for it and all its open ones."""
        cameras = {}
        pending = {name: list(ids) for name, ids in incident_ids_by_camera.items()}
        protected_counts = dict.fromkeys(pending, 0)
        while pending:
            reads = [
                CameraTransaction.build_read(
                    name, self._retention, incident_ids, protected_counts[name]
                )
                for name, incident_ids in pending.items()
            ]
            replies_by_camera: list[Any] = await (
                self._connection.execute_transactions(reads, is_urgent=True)
                if is_urgent
                else asyncio.gather(*map(self._connection.execute_transaction, reads))
            )
            for name, replies in zip(list(pending), replies_by_camera, strict=True):
                incident_ids = pending.pop(name)
                cameras[name] = camera = CameraTransaction(name, self._retention, replies)
                unread_ids = camera.open_incidents.keys() - incident_ids
                # An eviction skips the protected incidents, so it needs that many more candidates.
                protected_count = (
                    len(camera.protected_ids) if incident_ids and camera.oldest_members else 0
                )
                if unread_ids or protected_count > protected_counts[name]:
                    pending[name] = [*incident_ids, *unread_ids]
                    protected_counts[name] = protected_count
        return cameras

    async def begin_transaction(
        self, name: str, incident_ids: Collection[str] = ()
    ) -> CameraTransaction:
        return (await self.begin_transactions({name: incident_ids}))[name]

    async def modify_camera[T](
        self,
        name: str,
        modify: Callable[[CameraTransaction], T],
        incident_ids: Collection[str] = (),
    ) -> T:
        """Read a camera and `incident_ids`, call `modify`, and commit. Retry on a conflict."""
        while True:
            camera = await self.begin_transaction(name, incident_ids)
            result = modify(camera)
            if await self._connection.execute_transaction(camera.transaction) is not None:
                return result

    async def list_cameras(self) -> list[CameraInfo]:
        names_by_shard = await self._connection.execute_pipeline(
            ("ZRANGE", get_shard_key(shard, "cameras"), 0, -1) for shard in SHARDS
        )
        names = sorted(name.decode() for names in names_by_shard for name in names)
        replies = await self._connection.execute_pipeline(
            command for name in names for command in _build_info_reads(name)
        )
        rows = dict(zip(names, batched(replies, 4, strict=True), strict=True))
        open_incidents = await self._incidents.get_incidents(
            incident_id.decode() for *_, open_ids in rows.values() for incident_id in open_ids
        )
        open_kinds = {
            (incident.camera, incident.kind) for incident in open_incidents if not incident.muted
        }
        cameras = []
        for name, (last_seen_ms, last_report_ms, fields, open_ids) in rows.items():
            if last_seen_ms is None:  # It was removed between the two reads.
                continue
            status = CameraStatus.model_validate_json(fields.get(b"status", "{}"))
            settings = CameraSettings.model_validate_json(fields.get(b"settings", "{}"))
            if status.threshold:
                status.threshold = round(settings.compute_threshold(status.threshold), 6)
            if not last_report_ms:
                status.fps, status.tracks, status.problems = None, 0, []
            cameras.append(
                CameraInfo(
                    **dict(status),
                    camera=name,
                    state="online" if last_report_ms else "offline",
                    last_seen=to_utc(last_seen_ms / 1000)
                    if last_seen_ms and b"status" in fields
                    else None,
                    open_incidents=len(open_ids),
                    open_kinds=[kind for kind in KINDS if (name, kind) in open_kinds],
                    settings=settings,
                )
            )
        return cameras

    async def get_status(self, name: str) -> CameraStatus:
        key = get_camera_key("camera", name)
        content = await self._connection.execute_command("HGET", key, "status")
        return CameraStatus.model_validate_json(content or "{}")

    async def get_settings(self, name: str) -> CameraSettings:
        key = get_camera_key("camera", name)
        content = await self._connection.execute_command("HGET", key, "settings")
        return CameraSettings.model_validate_json(content or "{}")

    async def save_background(self, name: str, jpeg: bytes) -> None:
        """Save a camera's background image, without adding it to the append-only file."""
        command = "SET", get_camera_key("background", name), jpeg, "EX", BACKGROUND_TTL_SECONDS
        transaction = Transaction(get_camera_shard(name), unlogged=[command])
        await self._connection.execute_transaction(transaction)

    async def get_background(self, name: str) -> bytes | None:
        key = get_camera_key("background", name)
        jpeg: bytes | None = await self._connection.execute_command("GET", key)
        return jpeg

    async def has_background(self, name: str) -> bool:
        key = get_camera_key("background", name)
        return bool(await self._connection.execute_command("EXISTS", key))


def _build_info_reads(name: str) -> list[Command]:
    shard = get_camera_shard(name)
    return [
        ("ZSCORE", get_shard_key(shard, "cameras"), name),
        ("ZSCORE", get_shard_key(shard, "online"), name),
        ("HGETALL", get_camera_key("camera", name)),
        ("HKEYS", get_camera_key("open", name)),
    ]
