"""A worker process: a stream engine, to which the server hands cameras' connections."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from prometheus_client import Metric
from uvicorn.loops.auto import auto_loop_factory
from uvicorn.server import ServerState

from mocodad.incidents.warm_up import load_stream_kernels
from mocodad_service.app import configure_memory, create_app, create_uvicorn_config
from mocodad_service.incidents.recording import IncidentReport
from mocodad_service.inference.client import RESPONSE_TIMEOUT_SECONDS, ModelClient
from mocodad_service.inference.info import ModelInfo
from mocodad_service.inference.process import (
    STREAM_BUFFER_BYTES,
    RpcClient,
    receive_socket,
    serve_parent,
)
from mocodad_service.inference.reload import ModelHolder
from mocodad_service.metrics import Metrics
from mocodad_service.protocol.cameras import CameraSettings
from mocodad_service.runtime import StreamRuntime, run_engine
from mocodad_service.settings import Settings
from mocodad_service.store.repositories import open_store
from mocodad_service.streaming.connection import HandshakeProtocol
from mocodad_service.workers.pool import WorkerStatus


class Worker:
    """The object that `WorkerPool` calls. Its public methods are called by name."""

    def __init__(self) -> None:
        self._metrics, self._models, self._exit_stack = Metrics(), ModelHolder(), AsyncExitStack()
        self._server_state = ServerState()

    async def start_engine(self, settings: Settings, store_url: str) -> None:
        enter_context, metrics = self._exit_stack.enter_async_context, self._metrics
        store = await enter_context(
            open_store(store_url, settings.store_timeout, settings.retention, metrics)
        )
        self._engine = await enter_context(run_engine(settings, self._models, store, metrics))
        app = create_app(settings, metrics)
        app.state.runtime = StreamRuntime(store, self._engine, asyncio.Event())
        self._config = create_uvicorn_config(app)
        self._config.load()
        configure_memory()

    async def connect_model(self, model: ModelInfo, model_pid: int) -> None:
        """Use the model process at the other end of the received socket for all later ticks."""
        streams = await asyncio.open_connection(sock=receive_socket(), limit=STREAM_BUFFER_BYTES)
        rpc = RpcClient("model process", *streams, partial(os.kill, model_pid, signal.SIGKILL))
        rpc.timeout_seconds = RESPONSE_TIMEOUT_SECONDS
        await self._models.replace_model(ModelClient(rpc, model, self._metrics))

    async def adopt_connection(self, handshake: bytes, external_count: int) -> WorkerStatus:
        """Serve the received socket. The other engines have `external_count` connections."""
        self._engine.external_count = external_count
        protocol = HandshakeProtocol(self._config, self._server_state, {})
        loop = asyncio.get_running_loop()
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, receive_socket())
        if not transport.is_closing():
            protocol.data_received(handshake)
            await asyncio.sleep(0)  # The route runs now, so a rejected connection is not counted.
        return await self.get_status()

    async def get_status(self) -> WorkerStatus:
        return WorkerStatus.from_engine(self._engine, self._server_state)

    async def collect_metrics(self) -> list[Metric]:
        return list(self._metrics.registry.collect())

    async def list_unsaved_alerts(self) -> list[IncidentReport]:
        return self._engine.cameras.list_unsaved_alerts()

    async def cache_settings(self, camera: str, settings: CameraSettings | None) -> None:
        self._engine.cameras.get_or_create_camera(camera).cache_settings(settings)

    async def stop_engine(self, timeout_seconds: float) -> None:
        await self._engine.drain_connections(timeout_seconds)
        await self._exit_stack.aclose()


class _BlockingProxy:
    """Runs `target`'s coroutine methods on `loop`, for a caller on another thread."""

    def __init__(self, target: object, loop: asyncio.AbstractEventLoop) -> None:
        self._target, self._loop = target, loop

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method: Callable[..., Coroutine[Any, Any, Any]] = getattr(self._target, name)
        return lambda *arguments: asyncio.run_coroutine_threadsafe(
            method(*arguments), self._loop
        ).result()


if __name__ == "__main__":
    load_stream_kernels()
    event_loop = auto_loop_factory()()
    threading.Thread(target=event_loop.run_forever, daemon=True).start()
    serve_parent(lambda _: _BlockingProxy(Worker(), event_loop))
    os._exit(0)  # The server has died. The recorder's thread must not keep the cameras connected.
