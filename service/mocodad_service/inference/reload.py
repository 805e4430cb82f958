"""Holds the current model process, and replaces it on a reload or after a failure."""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import NamedTuple, NoReturn

from mocodad.errors import MocodadError
from mocodad_service.inference.client import RESPONSE_TIMEOUT_SECONDS, ModelClient
from mocodad_service.inference.process import RpcProcess, start_model_process
from mocodad_service.metrics import Metrics
from mocodad_service.settings import Settings
from mocodad_service.tasks import run_in_background

logger = logging.getLogger(__name__)

_RESTART_RETRY_SECONDS = 5


class ModelHolder:
    """The model that new work uses."""

    current: ModelClient

    def __init__(self) -> None:
        self._reference_counts = Counter[ModelClient]()

    @contextmanager
    def acquire_model(self) -> Iterator[ModelClient]:
        """Yield the current model, which runs until the block ends even if it is replaced."""
        client = self.current
        self._reference_counts[client] += 1
        try:
            yield client
        finally:
            self._reference_counts[client] -= 1
            if not self._reference_counts[client]:
                del self._reference_counts[client]

    async def replace_model(self, client: ModelClient) -> None:
        """Make `client` the current model, and wait until no earlier one is in use."""
        self.current = client
        while self._reference_counts.keys() - {client}:  # noqa: ASYNC110 (this is rare)
            await asyncio.sleep(0.05)


class _LaunchedModel(NamedTuple):
    """`pickled_checkpoint` is kept for a restart, because the file may have changed."""

    process: RpcProcess
    pickled_checkpoint: bytes
    exit_stack: AsyncExitStack


class ModelManager(ModelHolder):
    """Runs the model process. `reload_error` is the last reload's error message, or None.

    `on_replace` is awaited once a new process is current, before the previous one is stopped.
    """

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        super().__init__()
        self.reload_error: str | None = None
        self.on_replace: Callable[[], Awaitable[None]] | None = None
        self._settings, self._metrics = settings, metrics
        self._launches: list[_LaunchedModel] = []
        self._reload_requested = asyncio.Event()
        metrics.model_up.set_function(lambda: self.is_ready)

    @property
    def process(self) -> RpcProcess:
        return self._launches[-1].process

    @property
    def is_ready(self) -> bool:
        return self.process.is_responsive

    def request_reload(self) -> None:
        self._reload_requested.set()

    async def run(self) -> NoReturn:
        """Replace the process when a reload is requested or it exits. Cameras stay connected."""
        while True:
            reload_task = asyncio.create_task(self._reload_requested.wait())
            try:
                await asyncio.wait(
                    [self.process.exit_task, reload_task], return_when=asyncio.FIRST_COMPLETED
                )
            finally:
                reload_task.cancel()
            if self._reload_requested.is_set():
                await self._reload_model()
            else:
                await self._restart_model()
            while len(self._launches) > 1:
                await self._launches.pop(0).exit_stack.aclose()

    async def launch_model(
        self, pickled_checkpoint: bytes | None = None, process: RpcProcess | None = None
    ) -> None:
        """Load `pickled_checkpoint` or the file in `process` or a new one, and make it current."""
        settings = self._settings
        source = pickled_checkpoint or settings.find_checkpoint()
        options = settings.device, settings.sampler, settings.precision, settings.worker_count
        async with AsyncExitStack() as stack:
            process = process or await stack.enter_async_context(start_model_process())
            stack.callback(process.kill_process)
            model, loaded_checkpoint = await process.call_method("load_model", source, *options)
            process.timeout_seconds = RESPONSE_TIMEOUT_SECONDS
            self._launches.append(_LaunchedModel(process, loaded_checkpoint, stack.pop_all()))
        self.reload_error = self.reload_error if pickled_checkpoint else None
        self._metrics.model_info.info(model.model_dump(include={"id", "sampler", "precision"}))
        await self.replace_model(ModelClient(process, model, self._metrics))
        if self.on_replace:
            await self.on_replace()

    async def _reload_model(self) -> None:
        self._reload_requested.clear()
        try:
            await self.launch_model()
        except (MocodadError, OSError) as error:
            self.reload_error = str(error)
            logger.error("reload failed: keeping the current model", extra={"reason": str(error)})
        else:
            model = self.current.model
            logger.info("serving a new model", extra={"model": model.id, "device": model.device})

    async def _restart_model(self) -> None:
        logger.error(
            "restarting the model process", extra={"reason": self.process.exit_task.result()}
        )
        try:
            await self.launch_model(self._launches[-1].pickled_checkpoint)
        except (MocodadError, OSError) as error:
            logger.error("failed to restart the model process", extra={"reason": error})
            await asyncio.sleep(_RESTART_RETRY_SECONDS)

    async def close(self) -> None:
        for launch in self._launches:
            await launch.exit_stack.aclose()


@asynccontextmanager
async def run_model_manager(
    settings: Settings, metrics: Metrics, process: RpcProcess
) -> AsyncIterator[ModelManager]:
    manager = ModelManager(settings, metrics)
    await manager.launch_model(process=process)
    try:
        async with run_in_background(manager.run):
            yield manager
    finally:
        await manager.close()
