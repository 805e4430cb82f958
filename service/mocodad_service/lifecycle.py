"""Runs the application until a signal stops it."""

import asyncio
import logging
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from typing import Any

import uvicorn

from mocodad_service.app import configure_memory, create_app, create_uvicorn_config
from mocodad_service.inference.info import ModelInfo
from mocodad_service.inference.process import RpcProcess
from mocodad_service.metrics import Metrics
from mocodad_service.runtime import open_runtime
from mocodad_service.settings import Settings, format_http_url
from mocodad_service.signals import register_reload_handler, register_stop_handler
from mocodad_service.tokens import get_required_token

logger = logging.getLogger(__name__)

# At a shutdown, streams get half this many seconds to finish, and then requests get this many.
_SHUTDOWN_TIMEOUT_SECONDS = 10


class _UvicornServer(uvicorn.Server):
    def capture_signals(self) -> Any:
        """Install no signal handlers, because uvicorn's would close the websockets at once."""
        return nullcontext()


def _log_start(settings: Settings, url: str, model: ModelInfo) -> None:
    fields = {"url": url, "checkpoint": settings.find_checkpoint() or "starter"}
    logger.info(
        "serving",
        extra=fields
        | {"device": model.device, "sampler": model.sampler, "workers": settings.worker_count},
    )
    if get_required_token(settings) and not settings.token:
        logger.info("clients need the token that `mocodad token` prints")


def _get_listener_url(listener: socket.socket) -> str:
    return format_http_url(*listener.getsockname()[:2])


async def run_until_shutdown(
    settings: Settings,
    listener: socket.socket,
    model_process: RpcProcess,
    run_client: Callable[[str], Awaitable[None]] | None,
) -> None:
    metrics = Metrics()
    app = create_app(settings, metrics)
    config = create_uvicorn_config(app)
    config.timeout_graceful_shutdown = _SHUTDOWN_TIMEOUT_SECONDS
    server = _UvicornServer(config)
    async with open_runtime(settings, metrics, model_process) as runtime:
        app.state.runtime = runtime
        loop, skip_drain_event = asyncio.get_running_loop(), asyncio.Event()

        def handle_stop_signal(signal_number: int, _: object) -> None:
            # The first SIGTERM waits `drain_seconds`, for a load balancer to see `/readyz`
            # fail. Any other signal, or a second SIGTERM, skips that wait.
            if signal_number != signal.SIGTERM or runtime.shutdown_event.is_set():
                loop.call_soon_threadsafe(skip_drain_event.set)
            loop.call_soon_threadsafe(runtime.shutdown_event.set)

        register_stop_handler(handle_stop_signal)
        if not run_client:
            register_reload_handler(
                lambda: loop.call_soon_threadsafe(runtime.models.request_reload)
            )
        _log_start(settings, _get_listener_url(listener), runtime.models.current.model)
        config.ws = runtime.pool.create_protocol  # type: ignore[assignment]
        configure_memory()
        server_task = asyncio.create_task(server.serve([listener]))
        other_tasks: list[asyncio.Future[Any]] = []
        if run_client:
            other_tasks.append(asyncio.ensure_future(run_client(_get_listener_url(listener))))
        other_tasks.append(asyncio.ensure_future(runtime.shutdown_event.wait()))
        completed_tasks, _ = await asyncio.wait(
            [server_task, *other_tasks], return_when=asyncio.FIRST_COMPLETED
        )
        for task in other_tasks:  # The client stops first, or it would report an outage.
            task.cancel()
        await asyncio.gather(*other_tasks, return_exceptions=True)
        if runtime.shutdown_event.is_set():
            completed_tasks = set()
            with suppress(TimeoutError):
                await asyncio.wait_for(skip_drain_event.wait(), settings.drain_seconds)
        else:  # Deliver the client's last incidents now, or they would wait for the next start.
            with suppress(TimeoutError):
                async with asyncio.timeout(_SHUTDOWN_TIMEOUT_SECONDS):
                    await asyncio.gather(
                        *(dispatcher.wait_until_idle() for dispatcher in runtime.dispatchers)
                    )
        runtime.shutdown_event.set()
        await runtime.drain_connections(_SHUTDOWN_TIMEOUT_SECONDS / 2)
        server.should_exit = True
        await server_task
        for task in completed_tasks:
            task.result()
