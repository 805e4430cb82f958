"""Authenticates requests, and limits the size of their bodies."""

import secrets

from starlette.datastructures import Headers
from starlette.requests import HTTPConnection, cookie_parser
from starlette.types import ASGIApp, Receive, Scope, Send

from mocodad_service.api.cookies import COOKIE_NAME, verify_cookie
from mocodad_service.loopback import is_loopback
from mocodad_service.metrics import Metrics
from mocodad_service.protocol.errors import ApiError
from mocodad_service.protocol.limits import MAX_IMAGE_BYTES, MAX_PATCH_BYTES
from mocodad_service.runtime import get_runtime
from mocodad_service.store.connection import StoreUnavailableError

UNAUTHENTICATED_PATHS = ("/healthz", "/readyz")
_PROXY_HEADER_PREFIXES = (
    "forwarded",
    "via",
    "x-forwarded-",
    "x-real-ip",
    "x-client-ip",
    "x-envoy-",
    "x-original-",
    "cf-connecting-ip",
    "true-client-ip",
)
_MAX_BODY_BYTES_BY_METHOD = {"PATCH": MAX_PATCH_BYTES, "PUT": MAX_IMAGE_BYTES}


class AuthMiddleware:
    """Middleware that requires the token, except for health checks and the dashboard's files.

    With no token, the service is on loopback, where any page in a local browser could reach it.
    Requests must then name a loopback host and show no proxy and no other origin.
    """

    def __init__(self, app: ASGIApp, token: str | None, metrics: Metrics) -> None:
        self._app = app
        self._token = token
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_protected = scope["type"] != "lifespan" and scope["path"] not in UNAUTHENTICATED_PATHS
        if is_protected and (error := await self._check_request(scope, Headers(scope=scope))):
            self._metrics.count_rejection(error.code)
            await error.to_response()(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _check_request(self, scope: Scope, headers: Headers) -> ApiError | None:
        if self._token is None:
            if not _is_direct_local_request(scope, headers):
                reason = "a proxy, or another host name or origin, needs a token"
                return ApiError("forbidden", f"{reason}: set MOCODAD_TOKEN on the server")
        elif not _is_dashboard_request(scope):
            try:
                if not await _is_authenticated(scope, headers, self._token):
                    return ApiError(
                        "unauthorized",
                        "expected the header `Authorization: Bearer TOKEN`, with the server's "
                        "MOCODAD_TOKEN or else what `mocodad token` prints there",
                    )
            except StoreUnavailableError:
                return ApiError("store_unavailable", "the store is unavailable")
        # FastAPI reads a whole body into memory, so limit its size here. `/score` enforces a
        # separate limit.
        max_bytes = _MAX_BODY_BYTES_BY_METHOD.get(scope.get("method", ""))
        if max_bytes and (
            "transfer-encoding" in headers or int(headers.get("content-length", 0)) > max_bytes
        ):
            return ApiError("too_large", f"expected a Content-Length of at most {max_bytes:,}")
        return None


def _is_direct_local_request(scope: Scope, headers: Headers) -> bool:
    host = headers.get("host", "")
    hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    # By default, nginx adds no header, but uses HTTP/1.0.
    is_proxied = scope.get("http_version") == "1.0" or any(
        name.startswith(_PROXY_HEADER_PREFIXES) for name in headers
    )
    # A link in a notification opens the page from another site.
    referer = None if _is_dashboard_request(scope) else headers.get("referer")
    is_foreign = referer is not None and referer.partition("://")[2].partition("/")[0] != host
    return is_loopback(hostname) and _is_same_origin(headers) and not (is_proxied or is_foreign)


def _is_same_origin(headers: Headers) -> bool:
    origin = headers.get("origin")
    return origin is None or origin.partition("://")[2] == headers.get("host")


def _is_dashboard_request(scope: Scope) -> bool:
    """Return whether this requests a static file. Those hold no data, and load before sign-in."""
    path = scope["path"]
    return scope.get("method") == "GET" and (path == "/" or path.startswith("/dashboard/"))


async def _is_authenticated(scope: Scope, headers: Headers, token: str) -> bool:
    if "authorization" in headers:
        scheme, _, credentials = headers["authorization"].partition(" ")
        is_match = secrets.compare_digest(credentials.strip().encode(), token.encode())
        return scheme.lower() == "bearer" and is_match
    # SameSite also allows other ports and sibling hosts, so check the origin as well.
    fetch_site = headers.get("sec-fetch-site")
    is_same_origin = (
        fetch_site in ("same-origin", "none") if fetch_site else _is_same_origin(headers)
    )
    cookie = cookie_parser(headers.get("cookie", "")).get(COOKIE_NAME, "")
    cookie_id = verify_cookie(cookie, token)
    if not is_same_origin or cookie_id is None:
        return False
    store = get_runtime(HTTPConnection(scope)).store
    return not await store.cookies.is_revoked(cookie_id)
