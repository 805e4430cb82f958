"""Requests to a server's HTTP API, for the commands. `Camera` imports neither it nor httpx."""

import ssl
from typing import Any
from urllib.parse import urljoin

import httpx

from mocodad.errors import MocodadError
from mocodad_service.client.connection import (
    UnreachableError,
    build_auth_headers,
    create_status_error,
    is_loopback_url,
)

_TIMEOUT_SECONDS = 30


def fetch_json(
    url: str, path: str, token: str | None, method: str = "GET", body: bytes | None = None
) -> tuple[Any, str | None]:
    """Return the JSON at `path`, and the path of its next page if it has one."""
    try:
        response = httpx.request(
            method,
            url + path,
            content=body,
            headers=build_auth_headers(token),
            timeout=_TIMEOUT_SECONDS,
            follow_redirects=True,
            verify=ssl.create_default_context(),  # The certificates that the websocket trusts.
            trust_env=not is_loopback_url(url),
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UnreachableError(f"cannot connect to {url}: {error}") from None
    if not response.is_success:
        raise create_status_error(url, response.status_code, response.content)
    try:
        content = response.json() if response.content else None
    except ValueError:
        raise MocodadError(f"{url} is not a mocodad server: {path} did not return JSON") from None
    next_link = response.links.get("next")
    return content, urljoin(path, next_link["url"]) if next_link else None


def is_serving(url: str) -> bool:
    try:
        health, _ = fetch_json(url, "/healthz", None)
    except MocodadError:
        return False
    return bool(health == {"status": "ok"})


def fetch_model(url: str, token: str | None) -> dict[str, Any]:
    model, _ = fetch_json(url, "/model", token)
    if not (isinstance(model, dict) and isinstance(model.get("fps"), float)):
        raise MocodadError(f"{url} is not a mocodad server: /model returned no fps")
    return model
