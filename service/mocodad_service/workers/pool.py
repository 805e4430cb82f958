"""Runs the worker processes, and hands each camera's connection to one of them."""

import asyncio
import logging
import re
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, NoReturn, Self
from urllib.parse import unquote

from prometheus_client import Metric
from uvicorn.server import ServerState

from mocodad.errors import MocodadError
from mocodad_service.incidents.recording import IncidentReport
from mocodad_service.inference.process import ProcessExitedError, RpcProcess, start_process
from mocodad_service.inference.reload import ModelManager
from mocodad_service.settings import Settings
from mocodad_service.streaming.connection import HandshakeProtocol
from mocodad_service.streaming.engine import StreamEngine
from mocodad_service.workers.metrics import merge_metrics, select_cumulative

logger = logging.getLogger(__name__)

# A worker is replaced if its event loop does not respond for this long.
_RESPONSE_TIMEOUT_SECONDS = 15
# A request that needs every worker continues without those that take longer than this.
_CALL_TIMEOUT_SECONDS = 2
_STATUS_INTERVAL_SECONDS = 0.25
_RESTART_DELAY_SECONDS = 1
# The kernel buffers only a few hundred sockets on their way to another process.
_MAX_CONCURRENT_HANDOVERS = 64
_STREAM_PATH_PATTERN = re.compile(r"GET /cameras/(\S*?)/stream[? ]")


class WorkerStatus(NamedTuple):
    """`session_cameras` are the cameras whose sessions the worker has in memory."""

    connection_count: int
    is_overloaded: bool
    session_cameras: set[str]

    @classmethod
    def from_engine(cls, engine: StreamEngine, server_state: ServerState) -> Self:
        """Connections count from their handshake, which is before the engine knows of them."""
        count = sum(
            isinstance(protocol, HandshakeProtocol) and not protocol.transport.is_closing()
            for protocol in server_state.connections
        )
        names = {name for name, camera in engine.cameras.states.items() if camera.owner}
        return cls(count, engine.is_overloaded, names)


@dataclass(slots=True, eq=False)
class _Worker:
    """`handover_count` connections are on their way to it, and not yet in its `status`."""

    process: RpcProcess
    status: WorkerStatus = field(default_factory=lambda: WorkerStatus(0, False, set()))
    handover_count: int = 0
    handover_slots: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_MAX_CONCURRENT_HANDOVERS)
    )
    metrics: list[Metric] = field(default_factory=list)

    def estimate_status(self) -> WorkerStatus:
        count, is_overloaded, names = self.status
        is_overloaded |= not self.process.is_responsive
        return WorkerStatus(count + self.handover_count, is_overloaded, names)


class WorkerPool:
    """The worker processes that are ready. With the server's own engine, they share the cameras.

    Once `shutdown_event` is set, the server answers all new cameras itself.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings, self.shutdown_event = settings, asyncio.Event()
        self._workers: list[_Worker] = []
        self._exited_workers_metrics: list[Metric] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._dependencies: asyncio.Future[tuple[ModelManager, str]] = asyncio.Future()
        self._model_lock = asyncio.Lock()
        self._first_starts: list[asyncio.Future[None]] = []

    @property
    def connection_count(self) -> int:
        return sum(worker.estimate_status().connection_count for worker in self._workers)

    def launch_workers(self, count: int) -> None:
        """Start the processes, which load their code while the model does."""
        self._first_starts = [asyncio.Future() for _ in range(count)]
        for first_start in self._first_starts:
            self._start_task(self._supervise_worker(first_start))

    async def start_engines(
        self, local_engine: StreamEngine, models: ModelManager, store_url: str
    ) -> None:
        """Connect the workers to the model and the store, and wait until they are ready."""
        self._local_engine = local_engine
        self._dependencies.set_result((models, store_url))
        models.on_replace = self._reconnect_models
        for error in await asyncio.gather(*self._first_starts, return_exceptions=True):
            if error:
                raise error

    def _start_task(self, coroutine: Any) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _supervise_worker(self, first_start: asyncio.Future[None]) -> NoReturn:
        while True:
            try:
                async with self._run_worker() as worker:
                    if not first_start.done():
                        first_start.set_result(None)
                    while True:
                        worker.status = await worker.process.call_method("get_status")
                        await asyncio.wait(
                            [worker.process.exit_task], timeout=_STATUS_INTERVAL_SECONDS
                        )
            except (MocodadError, OSError) as error:
                if first_start.done():
                    logger.error("restarting a worker", extra={"reason": error})
                else:
                    first_start.set_exception(error)
            await asyncio.sleep(_RESTART_DELAY_SECONDS)

    @asynccontextmanager
    async def _run_worker(self) -> AsyncIterator[_Worker]:
        async with start_process("worker", "worker process") as process:
            _, store_url = await asyncio.shield(self._dependencies)
            await process.call_method("start_engine", self._settings, store_url)
            process.timeout_seconds, worker = _RESPONSE_TIMEOUT_SECONDS, _Worker(process)
            async with self._model_lock:
                await self._connect_model(worker)
                self._workers.append(worker)
            try:
                yield worker
            finally:
                self._workers.remove(worker)
                # The totals must not decrease.
                families = [*self._exited_workers_metrics, *select_cumulative(worker.metrics)]
                self._exited_workers_metrics = merge_metrics(families)

    async def _connect_model(self, worker: _Worker) -> None:
        models, _ = self._dependencies.result()
        model_process, model = models.process, models.current.model
        model_end, worker_end = socket.socketpair()
        # If the model process has exited, the worker's calls fail until it is connected again.
        with suppress(ProcessExitedError):
            await model_process.call_with_socket(model_end, "serve_worker")
        await worker.process.call_with_socket(worker_end, "connect_model", model, model_process.pid)

    async def _reconnect_models(self) -> None:
        async with self._model_lock:
            await asyncio.gather(*map(self._connect_model, self._workers), return_exceptions=True)

    async def call_workers(
        self,
        method_name: str,
        *arguments: object,
        timeout_seconds: float | None = _CALL_TIMEOUT_SECONDS,
    ) -> dict[_Worker, Any]:
        """Call each responsive worker, and return the results of those that succeed in time."""
        workers = [worker for worker in self._workers if worker.process.is_responsive]
        calls = (
            asyncio.wait_for(worker.process.call_method(method_name, *arguments), timeout_seconds)
            for worker in workers
        )
        results = zip(workers, await asyncio.gather(*calls, return_exceptions=True), strict=True)
        return {worker: result for worker, result in results if not isinstance(result, Exception)}

    async def collect_metrics(self, server_metrics: list[Metric]) -> list[Metric]:
        for worker, families in (await self.call_workers("collect_metrics")).items():
            worker.metrics = families
        worker_metrics = [family for worker in self._workers for family in worker.metrics]
        return merge_metrics([*server_metrics, *worker_metrics, *self._exited_workers_metrics])

    async def list_unsaved_alerts(self) -> list[IncidentReport]:
        reports_by_worker = await self.call_workers("list_unsaved_alerts")
        return [
            *self._local_engine.cameras.list_unsaved_alerts(),
            *chain(*reports_by_worker.values()),
        ]

    def create_protocol(self, **arguments: Any) -> asyncio.Protocol:
        """Return the protocol for a websocket handshake that uvicorn has read."""
        return _RoutingProtocol(self, HandshakeProtocol(**arguments), arguments["server_state"])

    def try_hand_over(
        self, transport: asyncio.Transport, handshake: bytes, server_state: ServerState
    ) -> bool:
        """Select the engine that has the camera's session, or else the fewest connections.

        Return False if that is the server's own.
        """
        if not self._workers or self.shutdown_event.is_set():
            self._local_engine.external_count = 0
            return False
        match = _STREAM_PATH_PATTERN.match(handshake.decode("latin-1"))
        camera = unquote(match[1]) if match else ""
        statuses = [worker.estimate_status() for worker in self._workers]
        statuses.append(WorkerStatus.from_engine(self._local_engine, server_state))
        ranks = [(is_full, camera not in names, count) for count, is_full, names in statuses]
        index = ranks.index(min(ranks))
        external_count = sum(count for count, *_ in statuses) - statuses[index].connection_count
        if index == len(self._workers):
            self._local_engine.external_count = external_count
            return False
        sock = socket.socket(fileno=socket.dup(transport.get_extra_info("socket").fileno()))
        transport.abort()  # This closes only the original descriptor.
        self._workers[index].handover_count += 1
        self._start_task(
            self._send_connection(self._workers[index], sock, handshake, external_count)
        )
        return True

    async def _send_connection(
        self, worker: _Worker, sock: socket.socket, *arguments: object
    ) -> None:
        with sock, suppress(MocodadError, OSError):  # The camera sees a failure, and reconnects.
            async with worker.handover_slots:
                worker.status = await worker.process.call_with_socket(
                    sock, "adopt_connection", *arguments
                )
        worker.handover_count -= 1

    async def stop_engines(self, timeout_seconds: float) -> None:
        """Make the workers answer their cameras' pending messages, and save their sessions."""
        await self.call_workers("stop_engine", timeout_seconds, timeout_seconds=None)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)


class _RoutingProtocol(asyncio.Protocol):
    """Passes a connection and its handshake to a worker, or else to `local_protocol`."""

    def __init__(
        self, pool: WorkerPool, local_protocol: HandshakeProtocol, server_state: ServerState
    ) -> None:
        self._pool, self._local_protocol, self._server_state = pool, local_protocol, server_state

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        if not self._pool.try_hand_over(self._transport, data, self._server_state):
            self._local_protocol.connection_made(self._transport)
            self._transport.set_protocol(self._local_protocol)
            self._local_protocol.data_received(data)


@asynccontextmanager
async def open_pool(settings: Settings) -> AsyncIterator[WorkerPool]:
    pool = WorkerPool(settings)
    pool.launch_workers(settings.worker_count - 1)
    try:
        yield pool
    finally:
        await pool.close()
