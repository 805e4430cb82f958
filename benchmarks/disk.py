"""Measures the store's disk writes for one camera with no incidents. Needs Linux and `.[bench]`.

It covers the embedded store, and `redis-server` with the options in docker-compose.yml.
"""

import asyncio
import re
import subprocess
from contextlib import AsyncExitStack
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import typer
from pydantic_core import from_json
from redis.asyncio import Redis

from mocodad_service.bench.launch import launch_server
from mocodad_service.bench.load import encode_scene, run_trial
from mocodad_service.store.embedded import run_embedded_store

COMPOSE_PATH = Path(__file__).parents[1] / "docker-compose.yml"
# Excludes the one-off writes made when the camera connects.
WARM_UP_SECONDS = 10
FPS = 25


async def start_redis(directory: Path, stack: AsyncExitStack) -> str:
    """Start `redis-server` with the compose file's command, and return its URL."""
    [command] = re.findall(r'command: (\["redis-server".*)', COMPOSE_PATH.read_text())
    socket_path = directory / "socket"
    options = ["--port", "0", "--unixsocket", str(socket_path)]
    server = await asyncio.create_subprocess_exec(
        *from_json(command), *options, cwd=directory, stdout=subprocess.DEVNULL
    )
    stack.push_async_callback(server.wait)
    stack.callback(server.terminate)
    await asyncio.sleep(1)
    return f"unix://{socket_path}"


async def measure_disk_writes(store_kind: str, people_count: int, seconds: int) -> str:
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        if store_kind == "embedded":
            redis_url = await stack.enter_async_context(run_embedded_store(directory))
        else:
            redis_url = await start_redis(directory, stack)
        redis = await stack.enter_async_context(Redis.from_url(redis_url))
        store_process = psutil.Process((await redis.info())["process_id"])
        server = await asyncio.to_thread(
            stack.enter_context, launch_server(directory, ["--redis-url", redis_url])
        )
        scene = encode_scene(people_count, FPS, abnormal_fraction=0) if people_count else [b"[]"]
        trial_task = asyncio.create_task(
            run_trial(server.url, scene, 1, FPS, WARM_UP_SECONDS + seconds)
        )
        await asyncio.sleep(WARM_UP_SECONDS)
        initial_write_bytes = store_process.io_counters().write_bytes
        trial = await trial_task
        write_bytes = store_process.io_counters().write_bytes - initial_write_bytes
        incident_count = len(await redis.keys("*:incident:*"))
    mb_per_day = write_bytes * 86_400 / seconds / 1e6
    return (
        f"{store_kind}, {people_count} people: {mb_per_day:.1f} MB a day; "
        f"{trial.answered_fraction:.0%} answered, {incident_count} incidents"
    )


def main(seconds: int = 600) -> None:
    async def measure_all_cases() -> list[str]:
        cases = product(("embedded", "compose"), (10, 0))
        return await asyncio.gather(*(measure_disk_writes(*case, seconds) for case in cases))

    print(*asyncio.run(measure_all_cases()), sep="\n")


if __name__ == "__main__":
    typer.run(main)
