"""Measures connected cameras' latency at five times a replica's capacity. Needs `.[bench]`."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
import typer
import uvloop
from pydantic_core import to_json
from websockets import ConnectionClosed

from mocodad.poses.simulator import simulate
from mocodad_service.bench.launch import LaunchedServer, launch_server
from mocodad_service.bench.load import encode_scene, run_trial
from mocodad_service.client.connection import UnreachableError, connect_camera

CAMERA_COUNT = 10
PEOPLE_COUNT = 10
FPS = 25
TRIAL_SECONDS = 12
OVERLOAD_FACTOR = 5
SCENE = encode_scene(PEOPLE_COUNT, FPS)


def build_request() -> bytes:
    """Return a raw `POST /score` for 4,000 windows."""
    clip = simulate(seed=0, seconds=4, people=1).clip
    poses = clip.keypoints[:85].astype(float).round(2).tolist()
    windows = [{"track_id": index, "start_frame": 0, "keypoints": poses} for index in range(50)]
    body = to_json({"windows": windows})
    header = b"POST /score HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n"
    return header % len(body) + body


async def send_request(url: str, request: bytes) -> str:
    """Send the raw `request` on a new connection, and return the status code or "cut off"."""
    reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(url).port)
    try:
        writer.write(request)
        status_line = await reader.readline()
        return status_line.split()[1].decode()
    except OSError, IndexError:
        return "cut off"
    finally:
        writer.transport.abort()


async def send_requests(url: str, requests_per_second: float) -> Counter[str]:
    request = build_request()
    tasks = []
    for _ in range(round(requests_per_second * TRIAL_SECONDS)):
        tasks.append(asyncio.create_task(send_request(url, request)))
        await asyncio.sleep(1 / requests_per_second)
    return Counter(await asyncio.gather(*tasks))


async def connect_extra_cameras(url: str, camera_count: int) -> Counter[str]:
    """Connect cameras at even intervals. Those admitted stream until the trial ends."""
    deadline = time.monotonic() + TRIAL_SECONDS

    async def run_camera(index: int) -> str:
        await asyncio.sleep(2 + index * (TRIAL_SECONDS - 4) / camera_count)
        try:
            connection = await connect_camera(url, f"new-{index}", {})
        except UnreachableError:
            return "refused"

        async def discard_replies() -> None:
            with suppress(ConnectionClosed):
                while True:
                    await connection.recv(decode=False)

        reader_task = asyncio.create_task(discard_replies())
        start_time = time.monotonic()
        for frame_number in range(round((deadline - start_time) * FPS)):
            poses = SCENE[frame_number % len(SCENE)]
            await connection.send(b'{"frame":%d,"poses":%s}' % (frame_number, poses), text=True)
            await asyncio.sleep(start_time + (frame_number + 1) / FPS - time.monotonic())
        connection.transport.abort()
        await reader_task
        return "admitted"

    return Counter(await asyncio.gather(*map(run_camera, range(camera_count))))


async def run_benchmark(server: LaunchedServer, camera_capacity: int) -> None:
    request = build_request()
    start_time = time.perf_counter()
    await asyncio.gather(*(send_request(server.url, request) for _ in range(20)))
    request_capacity = 20 / (time.perf_counter() - start_time)
    request_rate = OVERLOAD_FACTOR * request_capacity
    extra_count = OVERLOAD_FACTOR * camera_capacity
    server_process = psutil.Process(server.process.pid)
    loads: dict[str, Callable[[], Awaitable[Counter[str]]]] = {
        "alone": lambda: asyncio.sleep(0, Counter[str]()),
        f"{request_rate:.0f} requests a second": lambda: send_requests(server.url, request_rate),
        f"{extra_count} more cameras": lambda: connect_extra_cameras(server.url, extra_count),
        "straight afterwards": lambda: asyncio.sleep(0, Counter[str]()),
    }
    for name, generate_load in loads.items():
        await asyncio.sleep(1)
        trial, status_counts = await asyncio.gather(
            run_trial(server.url, SCENE, CAMERA_COUNT, FPS, TRIAL_SECONDS), generate_load()
        )
        print(
            f"{name:<26}answered {trial.answered_fraction:.1%}, "
            f"p50 {trial.compute_latency_percentile(50) * 1e3:.0f} ms, "
            f"p99 {trial.compute_latency_percentile(99) * 1e3:.0f} ms, "
            f"{server_process.memory_info().rss >> 20} MiB",
            *(f"{count} {status}" for status, count in status_counts.items()),
            sep="; ",
            flush=True,
        )


def main(capacity: int = 26) -> None:
    """`capacity` is the number of cameras that `mocodad bench` reports."""
    with TemporaryDirectory() as directory, launch_server(Path(directory)) as server:
        uvloop.run(run_benchmark(server, capacity))


if __name__ == "__main__":
    typer.run(main)
