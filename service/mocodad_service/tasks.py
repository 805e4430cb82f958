"""Runs coroutines in the background, or concurrently."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any

logger = logging.getLogger(__name__)


@asynccontextmanager
async def run_in_background(job: Callable[[], Awaitable[object]]) -> AsyncIterator[None]:
    """Run `job` during the block, restarting it a second after it ends. Failures are logged."""

    async def run_with_restarts() -> None:
        while True:
            try:
                await job()
            except Exception:
                logger.exception("background task failed: restarting it in 1 s")
            await asyncio.sleep(1)

    task = asyncio.create_task(run_with_restarts())
    try:
        yield
    finally:
        # A library can swallow a cancellation, or turn it into another error, so cancel repeatedly.
        while not task.done():
            task.cancel()
            await asyncio.wait([task], timeout=2)


async def run_until_first_ends(
    coroutines: Iterable[Coroutine[Any, Any, object]], timeout_seconds: float | None = None
) -> None:
    """Run the coroutines until one ends or the timeout passes, and cancel the others.

    Unlike `asyncio.TaskGroup`, this raises a coroutine's exception as it is, not in a group.
    """
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        ended_tasks, _ = await asyncio.wait(
            tasks, timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED
        )
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in ended_tasks:
        task.result()


async def run_in_daemon_thread[T](function: Callable[[], T]) -> T:
    """Run `function` in a new thread. If it hangs, it delays neither other calls nor the exit."""
    future = Future[T]()

    def run_function() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return await asyncio.wrap_future(future)
