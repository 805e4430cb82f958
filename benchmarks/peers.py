"""Compares `POST /score` throughput with LitServe and mosec. Needs wrk and `.[bench]`."""

import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import psutil
import typer
from pydantic_core import to_json

from mocodad.poses.simulator import simulate
from mocodad.poses.windows import find_windows
from mocodad_service.bench.launch import launch_server

# The number of concurrent connections for each number of windows per request.
CONNECTIONS_BY_WINDOW_COUNT = {1: 128, 256: 8}
PEER_WORKER_COUNTS = (1, 2)
# Pairs of maximum batch size and maximum wait in milliseconds.
PEER_BATCH_SETTINGS = ((4, 1), (32, 1), (64, 5))


def build_request_body(window_count: int) -> bytes:
    """Return a JSON body with one entry per window."""
    windows = find_windows(simulate(seed=0, seconds=20).clip, 25)[:window_count].keypoints
    entries = [
        {"track_id": index, "start_frame": 0, "keypoints": keypoints}
        for index, keypoints in enumerate(windows.astype(float).round(2).tolist())
    ]
    return to_json({"windows": entries})


def wait_until_ready(url: str) -> None:
    """Poll `url` until it scores a window."""
    body = build_request_body(1)
    headers = {"Content-Type": "application/json"}
    attempt_count = 600
    with httpx.Client(headers=headers, timeout=30, trust_env=False) as http:
        for _ in range(attempt_count):
            with suppress(httpx.HTTPError):
                reply = http.post(url, content=body).raise_for_status().json()
                assert reply["windows"][0]["score"] > 0
                return
            time.sleep(0.1)
    raise TimeoutError(f"{url} returned no score in {attempt_count} attempts")


def measure_throughputs(url: str, directory: Path, seconds: int) -> list[float]:
    """Return the successful requests per second under each load, after a 1 s warm-up."""
    wait_until_ready(url)
    script_path = directory / "post.lua"
    throughputs = []
    for window_count, connection_count in CONNECTIONS_BY_WINDOW_COUNT.items():
        script_path.write_bytes(
            b'wrk.method = "POST"\nwrk.headers["Content-Type"] = "application/json"\n'
            b"wrk.body = [==[%s]==]" % build_request_body(window_count)
        )
        for duration in (1, seconds):
            options = ["-t1", f"-c{connection_count}", f"-d{duration}s", "-s", str(script_path)]
            report = subprocess.check_output(["wrk", *options, url], text=True)
        [request_count] = map(int, re.findall(r"(\d+) requests in", report))
        failure_count = sum(map(int, re.findall(r"3xx \w+: (\d+)", report)))
        throughputs.append((request_count - failure_count) / seconds)
    return throughputs


@contextmanager
def run_peer(name: str, *settings: int) -> Iterator[str]:
    """Run `benchmarks.peer_servers` on a free loopback port, and yield its scoring URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "benchmarks.peer_servers", name, *map(str, settings)]
    command += ["--address", "127.0.0.1", "--log-level", "error", "--port", str(port)]
    server = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        yield f"http://127.0.0.1:{port}/score"
    finally:
        for process in [*server.children(recursive=True), server]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        server.wait()


def print_row(label: str, throughputs: list[float]) -> None:
    print(f"{label:<44}" + "".join(f"{value:>14,.1f}" for value in throughputs), flush=True)


def main(seconds: int = 4, peers: str = "mosec,litserve") -> None:
    peer_names = [name for name in peers.split(",") if name]
    headings = [f"{count} windows" for count in CONNECTIONS_BY_WINDOW_COUNT]
    print(f"{'requests a second':<44}" + "".join(f"{heading:>14}" for heading in headings))
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        with launch_server(directory, ["--device", "cpu"]) as server:
            mocodad_row = measure_throughputs(f"{server.url}/score", directory, seconds)
            print_row("mocodad", mocodad_row)
        peer_rows = []
        for name, worker_count, (batch_size, wait_ms) in product(
            peer_names, PEER_WORKER_COUNTS, PEER_BATCH_SETTINGS
        ):
            with run_peer(name, worker_count, batch_size, wait_ms) as url:
                row = measure_throughputs(url, directory, seconds)
                label = f"{name}, {worker_count} workers, batch {batch_size}, wait {wait_ms} ms"
                print_row(label, row)
                peer_rows.append(row)
    for heading, throughput, *peer_throughputs in zip(
        headings, mocodad_row, *peer_rows, strict=True
    ):
        speedup = throughput / max(peer_throughputs, default=throughput)
        print(f"{heading}: {speedup:.2f}x the best peer")


if __name__ == "__main__":
    typer.run(main)
