"""Measures the largest requests' memory use and effect on a camera's latency. Needs Linux."""

import asyncio
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import uvloop
from pydantic_core import to_json

from benchmarks.overload import send_request
from mocodad.poses.simulator import simulate
from mocodad_service.bench.launch import launch_server
from mocodad_service.bench.load import encode_scene, run_trial
from mocodad_service.protocol.limits import MAX_BODY_BYTES, MAX_POSES_PER_REQUEST


def build_request(joint_count: int, entry_count: int, missing_joint_json: bytes | None) -> bytes:
    """Return a raw `POST /score` with `MAX_POSES_PER_REQUEST` poses, padded to `MAX_BODY_BYTES`.

    `missing_joint_json`, if given, replaces each all-zero joint.
    """
    poses = simulate(seed=0, seconds=MAX_POSES_PER_REQUEST / 25, people=1).clip.keypoints
    poses = np.resize(poses, (MAX_POSES_PER_REQUEST, 17, 3))
    poses = poses[:, np.arange(joint_count) % 17].astype(float)
    poses[:, 3] = 0
    keypoints = poses if joint_count == 17 else poses[..., :2].round().astype(int)
    windows = [
        {"track_id": index, "start_frame": 0, "keypoints": chunk.tolist()}
        for index, chunk in enumerate(np.array_split(keypoints, entry_count))
    ]
    body = to_json({"windows": windows})
    if missing_joint_json:
        body = re.sub(rb"\[0[0.,]*\]", missing_joint_json, body)
    body = body.ljust(MAX_BODY_BYTES)
    header = b"POST /score HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n"
    return header % len(body) + body


def read_memory_mb(server: psutil.Process, field: str) -> float:
    """Sum `field` of /proc/PID/status over `server` and its children."""
    processes = [server, *server.children()]
    status = "".join(Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    return sum(map(int, re.findall(rf"{field}:\s+(\d+)", status))) * 1024 / 1e6


def reset_peak_memory(server: psutil.Process) -> None:
    for process in (server, *server.children()):
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")


async def measure_request(url: str, server: psutil.Process, request: bytes) -> str:
    scene = encode_scene(10, 25)
    await run_trial(url, scene, 1, 25, 1)
    reset_peak_memory(server)
    initial_mb = read_memory_mb(server, "VmRSS")
    trial_task = asyncio.create_task(run_trial(url, scene, 1, 25, 12))
    await asyncio.sleep(1)
    status = await send_request(url, request)
    trial = await trial_task
    max_latency_ms = 1e3 * trial.compute_latency_percentile(100)
    growth_mb = read_memory_mb(server, "VmHWM") - initial_mb
    return f"{status}, {growth_mb:.0f} MB more, and the slowest frame took {max_latency_ms:.0f} ms"


def main() -> None:
    cases = {
        "17 joints in 3,333 entries": (17, 3333, None),
        "133 joints in one entry": (133, 1, None),
        "the same with NaN": (133, 1, b"[NaN,NaN]"),
    }
    for name, case in cases.items():
        request = build_request(*case)
        with TemporaryDirectory() as directory, launch_server(Path(directory)) as server:
            server_process = psutil.Process(server.process.pid)
            summary = uvloop.run(measure_request(server.url, server_process, request))
        print(f"{name}: {summary}", flush=True)


if __name__ == "__main__":
    main()
