"""A timeout that a stall of this process does not trigger."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_STEP_COUNT = 5


@asynccontextmanager
async def limit_duration(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but counted in steps. A stall of any length uses only one step."""
    timers: list[asyncio.TimerHandle] = []
    async with asyncio.timeout(None) as timeout:
        _schedule_step(timeout, timers, seconds / _STEP_COUNT)
        try:
            yield
        finally:
            timers.pop().cancel()
            timers.clear()


def _schedule_step(
    timeout: asyncio.Timeout, timers: list[asyncio.TimerHandle], step_seconds: float
) -> None:
    """Append the next step's timer to `timers`, or expire `timeout` after the last step."""
    loop = asyncio.get_running_loop()
    if len(timers) < _STEP_COUNT:
        timers.append(loop.call_later(step_seconds, _schedule_step, timeout, timers, step_seconds))
    else:
        timeout.reschedule(loop.time())
