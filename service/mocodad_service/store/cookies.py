"""The dashboard's cookies that have been revoked by signing out."""

from mocodad_service.store.connection import StoreConnection
from mocodad_service.store.keys import get_shard_key


class CookieRepository:
    def __init__(self, connection: StoreConnection) -> None:
        self._connection = connection

    async def mark_revoked(self, cookie_id: str, ttl_seconds: int) -> None:
        key = get_shard_key(0, "signed-out", cookie_id)
        await self._connection.execute_command("SET", key, 1, "EX", ttl_seconds)

    async def is_revoked(self, cookie_id: str) -> bool:
        key = get_shard_key(0, "signed-out", cookie_id)
        return bool(await self._connection.execute_command("EXISTS", key))
