"""Measures latency, memory and store writes under sustained load. Needs Linux and `.[bench]`."""

import asyncio
import gc
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import typer
import uvloop
from redis.asyncio import Redis

from mocodad_service.bench.launch import launch_server
from mocodad_service.bench.load import encode_scene, run_trial
from mocodad_service.store.embedded import run_embedded_store

PEOPLE_COUNT = 10
FPS = 25


def get_cpu_seconds(process: psutil.Process) -> float:
    cpu_times = process.cpu_times()
    return float(cpu_times.user + cpu_times.system)


async def run_benchmark(directory: Path, camera_count: int, seconds: int) -> None:
    scene = encode_scene(PEOPLE_COUNT, FPS)
    gc.freeze()
    # The embedded store with its default persistence, started here so that it can be inspected.
    async with run_embedded_store(directory) as redis_url, Redis.from_url(redis_url) as redis:
        store_process = psutil.Process((await redis.info())["process_id"])
        with launch_server(directory, ["--redis-url", redis_url]) as server:
            server_process = psutil.Process(server.process.pid)
            processes = [server_process, *server_process.children(), store_process]
            initial_cpu_seconds = [get_cpu_seconds(process) for process in processes]
            initial_write_bytes = store_process.io_counters().write_bytes
            trial_task = asyncio.create_task(
                run_trial(server.url, scene, camera_count, FPS, seconds)
            )
            memory_samples = []
            while True:
                done_tasks, _ = await asyncio.wait([trial_task], timeout=seconds / 10)
                if done_tasks:
                    break
                usages = [process.memory_info() for process in processes]
                memory_samples.append(sum(usage.rss - usage.shared for usage in usages) // 10**6)
            cpu_seconds = [
                get_cpu_seconds(process) - initial
                for process, initial in zip(processes, initial_cpu_seconds, strict=True)
            ]
            session_bytes = [
                await redis.memory_usage(key, samples=0) or 0
                async for key in redis.scan_iter("*:session:*")
            ]
            trial = trial_task.result()
            store_info = await redis.info()
            write_bytes = store_process.io_counters().write_bytes - initial_write_bytes
            incident_count = len([key async for key in redis.scan_iter("*:incident:*")])

    print(
        f"{camera_count} cameras for {seconds} s: "
        f"{trial.answered_fraction:.2%} answered, {trial.warning_count} warned"
    )
    print(
        *(f"p{p}: {trial.compute_latency_percentile(p) * 1e3:.1f} ms" for p in (50, 99, 99.9, 100)),
        sep=", ",
    )
    intervals = np.array_split(trial.latencies, 10, axis=1)
    p99_seconds = [np.percentile(latencies, 99, method="higher") for latencies in intervals]
    print("p99 ms by tenth:", *(f"{latency * 1e3:.0f}" for latency in p99_seconds))
    print("MB by tenth, without mapped files:", *memory_samples)
    print("MB resident in each process at the end:", *(usage.rss // 10**6 for usage in usages))
    cpu_shares = (f"{total / camera_count / seconds:.2%}" for total in cpu_seconds)
    print("of a core for each camera, in the server, its children and the store:", *cpu_shares)
    input_kb_per_second = store_info["total_net_input_bytes"] / camera_count / seconds / 1e3
    print(
        f"in the store for each camera: {np.mean(session_bytes) / 1e3:.0f} kB, "
        f"{input_kb_per_second:.0f} kB a second"
    )
    print(f"{incident_count} incidents, and {write_bytes / 1e6:.1f} MB written to disk")


def main(cameras: int = 100, seconds: int = 300) -> None:
    with TemporaryDirectory() as directory:
        uvloop.run(run_benchmark(Path(directory), cameras, seconds))


if __name__ == "__main__":
    typer.run(main)
