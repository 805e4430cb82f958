"""The ASGI application, and the configuration of the processes that serve it."""

import gc
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from mocodad.memory import configure_allocator
from mocodad_service.api import (
    cameras,
    dashboard,
    docs,
    images,
    incidents,
    openapi,
    score,
    status,
    stream,
)
from mocodad_service.api.auth import AuthMiddleware
from mocodad_service.metrics import Metrics
from mocodad_service.protocol.errors import ApiError, ErrorCode
from mocodad_service.settings import Settings
from mocodad_service.store.connection import StoreUnavailableError
from mocodad_service.streaming.connection import HandshakeProtocol
from mocodad_service.tokens import get_required_token


class _Application(FastAPI):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and scope["path"] == "/score":
            await self.state.score_app({**scope, "app": self}, receive, send)
        else:
            await super().__call__(scope, receive, send)


def configure_memory() -> None:
    configure_allocator()
    gc.freeze()  # A full collection would traverse every imported object, and stall every camera.
    gc.set_threshold(10_000)  # A tick makes thousands of short-lived objects.


def create_uvicorn_config(app: FastAPI) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        lifespan="off",
        log_config=None,
        log_level="warning",  # At "info", uvicorn logs query strings.
        access_log=False,
        proxy_headers=False,
        ws=HandshakeProtocol,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # Under back-pressure, a healthy camera's pongs wait behind frames.
    )


def create_app(settings: Settings, metrics: Metrics) -> FastAPI:
    """Build the application. The caller must set its `state.runtime`."""
    token = get_required_token(settings)

    app = _Application(
        title="mocodad",
        version=version("mocodad"),
        description=openapi.DESCRIPTION,
        docs=None,
    )
    app.state.token = token
    app.state.score_app = AuthMiddleware(score.serve_score, token, metrics)
    # `_Application` serves it directly. This route answers the other methods with 405.
    app.router.routes.append(Route("/score", app.state.score_app, methods=["POST"]))
    for route_module in (stream, status, cameras, incidents, images, dashboard, docs):
        app.include_router(route_module.router)
    app.mount("/dashboard", dashboard.DashboardFiles())
    app.mount(docs.ASSETS_PATH, docs.create_assets_app())
    app.add_middleware(AuthMiddleware, token=token, metrics=metrics)
    openapi.extend_schema(app, requires_token=token is not None)

    @app.exception_handler(ApiError)
    async def handle_api_error(_: HTTPConnection, error: ApiError) -> Response:
        metrics.count_rejection(error.code)
        return error.to_response()

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(
        connection: HTTPConnection, error: RequestValidationError
    ) -> Response:
        return await handle_api_error(connection, ApiError.from_validation_errors(error.errors()))

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: HTTPConnection, error: HTTPException) -> Response:
        code: ErrorCode = "not_found" if error.status_code == 404 else "invalid_request"
        return JSONResponse(
            ApiError(code, error.detail).to_dict(), error.status_code, error.headers
        )

    @app.exception_handler(StoreUnavailableError)
    async def handle_store_unavailable(
        connection: HTTPConnection, _: StoreUnavailableError
    ) -> Response:
        return await handle_api_error(
            connection, ApiError("store_unavailable", "the store is unavailable")
        )

    @app.exception_handler(ClientDisconnect)
    async def handle_disconnect(_: HTTPConnection, __: ClientDisconnect) -> Response:
        return Response(status_code=400)

    return app
