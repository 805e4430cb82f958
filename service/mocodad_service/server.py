"""Starts the server. Its imports are light, so that the model's process starts early."""

import asyncio
import socket
from collections.abc import Awaitable, Callable

from uvicorn.loops.auto import auto_loop_factory

from mocodad.errors import MocodadError
from mocodad_service.inference.process import start_model_process
from mocodad_service.logs import configure_logging
from mocodad_service.settings import Settings
from mocodad_service.signals import register_reload_handler


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        reason = (error.strerror or str(error)).partition(" (while")[0]
        raise MocodadError(f"cannot listen on {host}, port {port}: {reason}") from None


def serve(settings: Settings, run_client: Callable[[str], Awaitable[None]] | None = None) -> None:
    """Serve until a signal arrives, or until `run_client(url)` returns."""
    configure_logging()
    if not run_client:
        register_reload_handler(lambda: None)  # Ignore SIGHUP until there is a model to reload.

    async def run_server(listener: socket.socket) -> None:
        async with start_model_process() as model_process:
            from mocodad_service.lifecycle import run_until_shutdown

            bound_settings = settings.model_copy(update={"port": listener.getsockname()[1]})
            await run_until_shutdown(bound_settings, listener, model_process, run_client)

    with _create_listener(settings.host, settings.port) as listener:
        asyncio.run(run_server(listener), loop_factory=auto_loop_factory())
