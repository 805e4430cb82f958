"""Requests a URL periodically, so that an outside monitor notices when the requests stop."""

import asyncio
import logging
from collections.abc import Callable
from typing import NoReturn

import httpx

from mocodad_service.alerts.events import SEND_TIMEOUT_SECONDS
from mocodad_service.alerts.webhook import create_http_client

logger = logging.getLogger(__name__)

_INTERVAL_SECONDS = 60
_RETRY_SECONDS = 5


async def run_heartbeat(url: str, is_healthy: Callable[[], bool]) -> NoReturn:
    """`GET` the URL once a minute while `is_healthy()`. The URL is a secret, so is never logged."""
    last_error = None
    async with create_http_client(url) as client:
        while True:
            error = await _request_url(client, url) if is_healthy() else "the service is degraded"
            if error and error != last_error:
                logger.warning("no heartbeat was sent", extra={"reason": error})
            last_error = error
            await asyncio.sleep(_RETRY_SECONDS if error else _INTERVAL_SECONDS)


async def _request_url(client: httpx.AsyncClient, url: str) -> str | None:
    """Return the reason if the request fails."""
    try:
        async with asyncio.timeout(SEND_TIMEOUT_SECONDS), client.stream("GET", url) as response:
            return None if response.is_success else f"HTTP status {response.status_code}"
    except (httpx.HTTPError, TimeoutError) as error:
        return type(error).__name__
