"""Tracks resource use under continuous camera and track ID churn. Needs Linux and `.[bench]`."""

import asyncio
import random
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
import typer
import uvloop
from redis.asyncio import Redis

from mocodad.poses.simulator import simulate
from mocodad_service.bench.launch import launch_server
from mocodad_service.client.clips import stream_clip
from mocodad_service.store.embedded import run_embedded_store

# Sessions expire after five minutes. Cameras and incidents get the same retention here, so that the
# store reaches a steady state.
RETENTION_ENVIRONMENT = {"MOCODAD_INCIDENT_DAYS": str(5 / 1440)}


async def run_benchmark(directory: Path, camera_count: int, minutes: int) -> None:
    camera_numbers = count()
    frame_count = 0

    def count_frame(_: object) -> None:
        nonlocal frame_count
        frame_count += 1

    async def stream_new_cameras(url: str) -> None:
        for number in camera_numbers:
            seconds = random.Random(number).uniform(3, 20)
            clip = simulate(number, seconds, people=3, abnormal=0.1).clip
            track_ids = tuple(f"{number}-{track_id}" for track_id in clip.track_ids)
            clip = replace(clip, track_ids=track_ids)
            await stream_clip(url, f"camera-{number}", clip, count_frame)

    async with (
        run_embedded_store(directory) as redis_url,
        Redis.from_url(redis_url) as redis,
        httpx.AsyncClient() as http,
    ):
        with launch_server(directory, ["--redis-url", redis_url], RETENTION_ENVIRONMENT) as server:
            server_process = psutil.Process(server.process.pid)
            print("minute   frames  server MiB  worker MiB  Redis MiB   keys  series")
            async with asyncio.TaskGroup() as task_group:
                camera_tasks = [
                    task_group.create_task(stream_new_cameras(server.url))
                    for _ in range(camera_count)
                ]
                for sample_number in range(1, 11):
                    await asyncio.sleep(6 * minutes)
                    server_mib, worker_mib, _ = (
                        process.memory_info().rss / 2**20
                        for process in (server_process, *server_process.children())
                    )
                    store_mib = (await redis.info("memory"))["used_memory"] / 2**20
                    metric_lines = (await http.get(f"{server.url}/metrics")).text.splitlines()
                    series_count = sum(not line.startswith("#") for line in metric_lines)
                    print(
                        f"{sample_number * minutes / 10:>6g}{frame_count:>9,}"
                        f"{server_mib:>12.0f}{worker_mib:>12.0f}{store_mib:>11.1f}"
                        f"{await redis.dbsize():>7,}{series_count:>8}",
                        flush=True,
                    )
                for task in camera_tasks:
                    task.cancel()
    print(f"{next(camera_numbers):,} cameras came and went")


def main(cameras: int = 8, minutes: int = 30) -> None:
    with TemporaryDirectory() as directory:
        uvloop.run(run_benchmark(Path(directory), cameras, minutes))


if __name__ == "__main__":
    typer.run(main)
