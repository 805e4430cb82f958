"""`POST /score`, which is stateless. `openapi` documents it."""

import asyncio
from collections.abc import Callable

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mocodad_service.protocol.errors import ApiError
from mocodad_service.protocol.limits import MAX_BODY_BYTES
from mocodad_service.runtime import get_runtime

_BODY_TIMEOUT_SECONDS = 60


async def _read_body(request: Request, reserve_bytes: Callable[[int], None]) -> list[bytes]:
    """Return the body's chunks, calling `reserve_bytes` with the length of each."""
    declared_bytes = int(request.headers.get("content-length", 0))
    received_bytes = 0
    chunks = []
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            async for chunk in request.stream():
                received_bytes += len(chunk)
                if max(declared_bytes, received_bytes) > MAX_BODY_BYTES:
                    reason = f"expected a body of at most {MAX_BODY_BYTES:,} bytes"
                    raise ApiError("too_large", reason)
                reserve_bytes(len(chunk))
                chunks.append(chunk)
    except TimeoutError:
        raise ApiError(
            "too_slow", f"expected the whole body within {_BODY_TIMEOUT_SECONDS} s"
        ) from None
    return chunks


async def serve_score(scope: Scope, receive: Receive, send: Send) -> None:
    """An ASGI application that runs outside FastAPI, whose layers would double its cost."""
    request = Request(scope, receive)
    try:
        response = await _score_windows(request)
    except ApiError as error:
        get_runtime(request).metrics.count_rejection(error.code)
        response = error.to_response()
    except ClientDisconnect:
        return
    await response(scope, receive, send)


async def _score_windows(request: Request) -> Response:
    if request.scope["query_string"]:
        raise ApiError("invalid_request", "expected no query: fps, width and height go in the body")
    batcher = get_runtime(request).batcher
    try:
        with batcher.admit_request() as reserve_bytes:
            response_body = await batcher.score_request(
                await _read_body(request, reserve_bytes), request.is_disconnected
            )
    except asyncio.CancelledError:  # uvicorn's graceful shutdown timed out.
        raise ApiError("overloaded", "the server is stopping: try again") from None
    return Response(response_body, media_type="application/json")
