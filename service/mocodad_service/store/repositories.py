"""The store as the rest of the service sees it: a repository for each kind of data."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from mocodad_service.metrics import Metrics
from mocodad_service.settings import Retention
from mocodad_service.store.cameras import CameraRepository
from mocodad_service.store.connection import StoreConnection, open_connection
from mocodad_service.store.cookies import CookieRepository
from mocodad_service.store.incidents import IncidentRepository
from mocodad_service.store.sessions import SessionRepository


class Store:
    def __init__(self, connection: StoreConnection, retention: Retention) -> None:
        self.connection, self.retention = connection, retention
        self.incidents = IncidentRepository(connection)
        self.cameras = CameraRepository(connection, retention, self.incidents)
        self.sessions = SessionRepository(connection)
        self.cookies = CookieRepository(connection)


@asynccontextmanager
async def open_store(
    url: str, timeout_seconds: float, retention: Retention, metrics: Metrics
) -> AsyncIterator[Store]:
    async with open_connection(url, timeout_seconds, metrics) as connection:
        yield Store(connection, retention)
