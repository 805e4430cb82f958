"""Posts events to a URL, signed according to the Standard Webhooks specification."""

import hashlib
import time
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import standardwebhooks

from mocodad_service.alerts.events import DeliveryError, Event, Receiver
from mocodad_service.loopback import is_loopback

_REJECTION_STATUSES = (400, 413, 422)
_MAX_RETRY_AFTER_SECONDS = 600


def create_http_client(url: str) -> httpx.AsyncClient:
    # A proxy from the environment cannot reach this machine's loopback. None bypasses it.
    is_direct = is_loopback(httpx.URL(url).host)
    direct_patterns = ("all://", "http://", "https://") if is_direct else ()
    return httpx.AsyncClient(timeout=None, mounts=dict.fromkeys(direct_patterns))


class WebhookReceiver(Receiver):
    def __init__(self, url: str, signing_key: bytes) -> None:
        self._url, parsed_url = url, httpx.URL(url)
        self._signer = standardwebhooks.Webhook(signing_key)
        self.client = create_http_client(url)
        # The URL's path is often a secret, so the name has only the host and a digest.
        digest = hashlib.sha256(url.encode()).hexdigest()
        self.name = f"{parsed_url.netloc.decode()}#{digest[:4]}"
        self.group = f"webhook-{digest[:16]}"

    async def send(self, event: Event, accepted_targets: set[Any]) -> None:
        body, now = event.model_dump_json().encode(), datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "webhook-id": event.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(event.id, now, body),
        }
        try:
            # Streamed, so that the response's body is never read.
            async with self.client.stream(
                "POST", self._url, content=body, headers=headers
            ) as response:
                status, retry_after = response.status_code, response.headers.get("retry-after", "")
        except httpx.HTTPError as error:
            raise DeliveryError(f"{type(error).__name__}: {error}") from None
        if not httpx.codes.is_success(status):
            raise DeliveryError(
                f"HTTP status {status}",
                is_rejection=status in _REJECTION_STATUSES,
                retry_after_seconds=_parse_retry_after(retry_after),
            )


def _parse_retry_after(header: str) -> float:
    """Return the seconds in a `Retry-After` header, a number or a date, or 0 if it is invalid."""
    seconds: float
    try:
        if header.isdecimal():
            seconds = int(header)
        else:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
    except ValueError:
        return 0
    return min(seconds, _MAX_RETRY_AFTER_SECONDS)
