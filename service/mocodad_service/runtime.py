"""Starts and stops the components that the routes share."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from starlette.requests import HTTPConnection

from mocodad.incidents.warm_up import load_stream_kernels
from mocodad_service.alerts.dispatcher import Dispatcher
from mocodad_service.alerts.outage import OutageMonitor
from mocodad_service.alerts.receivers import open_receivers
from mocodad_service.cameras.maintenance import run_maintenance
from mocodad_service.inference.batcher import RequestBatcher
from mocodad_service.inference.process import RpcProcess
from mocodad_service.inference.reload import ModelHolder, ModelManager, run_model_manager
from mocodad_service.metrics import Metrics
from mocodad_service.protocol.cameras import CameraSettings
from mocodad_service.settings import Settings
from mocodad_service.store.connection import StoreConnection
from mocodad_service.store.embedded import open_store_url
from mocodad_service.store.migration import try_migrate_store
from mocodad_service.store.repositories import Store, open_store
from mocodad_service.streaming.engine import StreamEngine
from mocodad_service.streaming.recorder import Recorder
from mocodad_service.tasks import run_in_background
from mocodad_service.workers.pool import WorkerPool, open_pool

logger = logging.getLogger(__name__)

_COMPILE_NOTICE_SECONDS = 2


@dataclass(frozen=True, slots=True)
class StreamRuntime:
    """The components that a camera's websocket needs, which are all that a worker has.

    `shutdown_event` is set as soon as a shutdown begins.
    """

    store: Store
    engine: StreamEngine
    shutdown_event: asyncio.Event


@dataclass(frozen=True, slots=True)
class Runtime(StreamRuntime):
    """The server's components. `explanation_lock` lets the model explain one incident at a time."""

    settings: Settings
    metrics: Metrics
    models: ModelManager
    pool: WorkerPool
    batcher: RequestBatcher
    dispatchers: list[Dispatcher]
    explanation_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def cache_settings(self, camera: str, settings: CameraSettings | None) -> None:
        """Give every engine a camera's new settings, in case the store becomes unavailable."""
        self.engine.cameras.get_or_create_camera(camera).cache_settings(settings)
        await self.pool.call_workers("cache_settings", camera, settings)

    async def drain_connections(self, timeout_seconds: float) -> None:
        await asyncio.gather(
            self.pool.stop_engines(timeout_seconds), self.engine.drain_connections(timeout_seconds)
        )


def get_runtime(connection: HTTPConnection) -> Runtime:
    runtime: Runtime = connection.app.state.runtime
    return runtime


def _can_detect_and_alert(
    models: ModelManager, store: Store, dispatchers: list[Dispatcher]
) -> bool:
    is_receiver_failing = any(dispatcher.sender.is_failing for dispatcher in dispatchers)
    return models.is_ready and not (store.connection.is_failing or is_receiver_failing)


async def _retry_migration(connection: StoreConnection) -> None:
    while not await try_migrate_store(connection):  # noqa: ASYNC110 (there is no event to await)
        await asyncio.sleep(1)


@asynccontextmanager
async def run_engine(
    settings: Settings, models: ModelHolder, store: Store, metrics: Metrics
) -> AsyncIterator[StreamEngine]:
    async with AsyncExitStack() as stack:
        recorder = None
        if settings.record:
            recorder = Recorder(settings.record, round(settings.record_gb * 1e9), metrics)
            stack.enter_context(recorder.run_writer_thread())
        engine = StreamEngine(settings, models, store, metrics, recorder)
        stack.push_async_callback(engine.cameras.close)
        for background_job in (store.connection.monitor_recovery, engine.run):
            await stack.enter_async_context(run_in_background(background_job))
        yield engine


@asynccontextmanager
async def open_runtime(
    settings: Settings, metrics: Metrics, model_process: RpcProcess
) -> AsyncIterator[Runtime]:
    async with AsyncExitStack() as stack:
        enter_context = stack.enter_async_context
        pool = await enter_context(open_pool(settings))
        kernels_task = asyncio.create_task(asyncio.to_thread(load_stream_kernels))
        models = await enter_context(run_model_manager(settings, metrics, model_process))
        if not (await asyncio.wait([kernels_task], timeout=_COMPILE_NOTICE_SECONDS))[0]:
            logger.info("compiling the engine, which takes a while on the first start only")
        await kernels_task
        store_url = await enter_context(open_store_url(settings))
        store = await enter_context(
            open_store(store_url, settings.store_timeout, settings.retention, metrics)
        )
        await store.connection.require_no_eviction()
        # A full store must not stop the service, so a failed migration is retried in a task.
        if not await try_migrate_store(store.connection):
            stack.callback(asyncio.create_task(_retry_migration(store.connection)).cancel)
        dispatchers = await enter_context(open_receivers(settings, store, metrics))
        engine = await enter_context(run_engine(settings, models, store, metrics))
        await pool.start_engines(engine, models, store_url)
        batcher = RequestBatcher(
            models, lambda: len(engine.cameras.owner_connections) + pool.connection_count, metrics
        )
        await enter_context(run_in_background(partial(run_maintenance, store, settings, metrics)))
        if dispatchers:
            monitor = OutageMonitor(settings, store, dispatchers, pool.list_unsaved_alerts)
            await enter_context(run_in_background(monitor.run))
        if settings.heartbeat_url:
            from mocodad_service.alerts.heartbeat import run_heartbeat

            url = settings.heartbeat_url.get_secret_value()
            is_healthy = partial(_can_detect_and_alert, models, store, dispatchers)
            await enter_context(run_in_background(partial(run_heartbeat, url, is_healthy)))
        for parser_index in range(settings.worker_count):
            await enter_context(run_in_background(partial(batcher.run, parser_index)))
        yield Runtime(
            store,
            engine,
            pool.shutdown_event,
            settings,
            metrics,
            models,
            pool,
            batcher,
            dispatchers,
        )
