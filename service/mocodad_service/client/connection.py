"""Websocket connections to a server, and the errors for its URL, token and HTTP status."""

import json
import re
from collections import deque
from collections.abc import Mapping
from urllib.parse import quote, urlencode, urlsplit

from websockets import InvalidStatus, WebSocketException
from websockets.asyncio.client import ClientConnection, connect

from mocodad.errors import MocodadError
from mocodad_service.loopback import is_loopback
from mocodad_service.protocol.limits import TOKEN_PATTERN


class UnreachableError(MocodadError):
    """The server is down or busy, so a later attempt may succeed."""


def to_http_url(url: str) -> str:
    """Convert a server's HTTP or websocket URL to its HTTP URL, with no trailing slash."""
    if not (match := re.fullmatch(r"(?:http|ws)(s?://[^?#@]+?)/*", url)):
        # `url` is not quoted, because it may contain a password.
        raise MocodadError("expected a URL such as http://127.0.0.1:8000")
    return f"http{match[1]}"


def is_loopback_url(url: str) -> bool:
    """Return whether `url` is on loopback, which a proxy from the environment cannot reach."""
    return is_loopback(urlsplit(url).hostname or "")


def build_auth_headers(token: str | None) -> dict[str, str]:
    if not (token := (token or "").strip()):
        return {}
    # Checked here, because the libraries' errors for a bad header would reveal the token.
    if not re.fullmatch(TOKEN_PATTERN, token):
        raise MocodadError("expected a token of ASCII characters with no spaces")
    return {"Authorization": f"Bearer {token}"}


def create_status_error(url: str, status: int, body: bytes) -> MocodadError:
    if status == 401:
        return MocodadError(f"{url} needs its token, which is missing or wrong: set MOCODAD_TOKEN")
    # A proxy returns 404 or 5xx while it has no healthy replica.
    error_type = UnreachableError if status in (404, 429) or status >= 500 else MocodadError
    try:
        return error_type(f"{url} returned HTTP {status}: {json.loads(body)['error']['message']}")
    except ValueError, LookupError, TypeError:
        return error_type(f"{url} returned HTTP {status}: is it a mocodad server?")


async def connect_camera(
    url: str, camera: str, query: Mapping[str, object], token: str | None = None
) -> ClientConnection:
    """Open a camera's websocket on the server at the HTTP `url`. None in `query` is omitted."""
    stream_url = f"ws{url.removeprefix('http')}/cameras/{quote(camera, safe='')}/stream"
    parameters = {name: value for name, value in query.items() if value is not None}
    try:
        return await connect(
            f"{stream_url}?{urlencode(parameters)}",
            additional_headers=build_auth_headers(token),
            proxy=None if is_loopback_url(url) else True,
            ping_timeout=None,
            close_timeout=1,
            max_size=None,
        )
    except InvalidStatus as error:
        raise create_status_error(
            url, error.response.status_code, bytes(error.response.body)
        ) from None
    except (OSError, WebSocketException) as error:
        raise UnreachableError(f"cannot connect to {url}: {error}") from None


async def connect_to_any(
    urls: deque[str], camera: str, query: Mapping[str, object], token: str | None
) -> ClientConnection:
    """Try each URL once. `urls` is rotated in place, so the next call starts with the next URL."""
    last_error = MocodadError("expected at least one URL")
    for _ in range(len(urls)):
        urls.rotate(-1)
        try:
            return await connect_camera(urls[-1], camera, query, token)
        except UnreachableError as error:
            last_error = error
    raise last_error
