"""Restarts replicas at random frames of a stream, and compares with an uninterrupted stream."""

import asyncio
import json
import random
import signal
import socket
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import httpx
import redis
import typer

from mocodad.poses.clip import Frame
from mocodad.poses.simulator import simulate
from mocodad_service.bench.launch import LaunchedServer, launch_server
from mocodad_service.client import Camera
from mocodad_service.store.embedded import run_embedded_store
from mocodad_service.store.keys import get_camera_shard, get_shard_key

FRAMES_PER_RESTART = 150
COMPARED_FIELDS = ("track_id", "kind", "start_frame", "peak_frame", "end_frame")


class CameraResult(NamedTuple):
    """One camera's output. Each of `stored_incidents` includes its replay's frames and poses."""

    final_scores: list[dict[str, Any]]
    reported_incidents: list[tuple[object, ...]]
    stored_incidents: list[tuple[object, ...]]
    events: list[tuple[object, ...]]
    warnings: set[str]


def get_compared_fields(incident: dict[str, Any]) -> tuple[object, ...]:
    return tuple(incident[name] for name in COMPARED_FIELDS)


def collect_result(
    replies: list[dict[str, Any]], url: str, redis_url: str, camera_name: str
) -> CameraResult:
    stored_incidents = []
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        for summary in http.get("/incidents", params={"camera": camera_name, "limit": 1000}).json():
            incident = http.get(f"/incidents/{summary['id']}").json()
            replay = [(pose["frame"], pose["keypoints"]) for pose in incident["replay"]]
            stored_incidents.append((*get_compared_fields(incident), replay))
    with redis.from_url(redis_url, decode_responses=True) as store:
        entries: Any = store.xrange(get_shard_key(get_camera_shard(camera_name), "events"))
    events = [
        (
            event["type"],
            event["open_incidents"],
            *get_compared_fields(json.loads(event["incident"])),
        )
        for _, event in entries
        if event["camera"] == camera_name and event["incident"]
        if event["type"] != "incident.reminder"  # These depend on the duration of the run.
    ]
    reported_incidents = [incident for reply in replies for incident in reply.get("incidents", ())]
    return CameraResult(
        final_scores=[final for reply in replies for final in reply["final"]],
        reported_incidents=list(map(get_compared_fields, reported_incidents)),
        stored_incidents=sorted(stored_incidents),
        events=events,
        warnings={warning for reply in replies for warning in reply.get("warnings", ())},
    )


def send_frames(camera: Camera, frames: list[Frame]) -> None:
    for frame in frames:
        camera.send(frame.keypoints, frame.track_ids)


def run_with_restarts(
    directory: Path, redis_url: str, restart_count: int, stop_signal: signal.Signals
) -> tuple[CameraResult, CameraResult]:
    """Stream the same frames twice, and return the baseline result and the interrupted one.

    During the second stream, the active replica receives `stop_signal` `restart_count` times.
    """
    rng = random.Random(0)
    seconds = (restart_count + 1) * FRAMES_PER_RESTART / 25
    frames = list(simulate(0, seconds, people=4, abnormal=0.2).clip)
    with (
        socket.create_server(("127.0.0.1", 0)) as first,
        socket.create_server(("127.0.0.1", 0)) as second,
    ):
        ports = [listener.getsockname()[1] for listener in (first, second)]

    with ExitStack() as stack:

        def start_replica(port: int) -> LaunchedServer:
            options = ["--redis-url", redis_url, "--port", port]
            # While both replicas restart, a camera may exceed the default offline timeout.
            environment = {"MOCODAD_OFFLINE_AFTER": "600"}
            return stack.enter_context(launch_server(directory, options, environment))

        replicas = [start_replica(port) for port in ports]
        urls = [replica.url for replica in replicas]
        with Camera(urls, "baseline", wait=True, backlog=len(frames)) as baseline:
            send_frames(baseline, frames)
        with Camera(urls, "interrupted", backlog=len(frames)) as interrupted:
            for restart_index in range(restart_count):
                first_frame = restart_index * FRAMES_PER_RESTART
                send_frames(interrupted, frames[first_frame : first_frame + FRAMES_PER_RESTART])
                signal_frame = first_frame + rng.randrange(FRAMES_PER_RESTART // 2)
                while not interrupted.latest or interrupted.latest["frame"] < signal_frame:
                    time.sleep(0.0005)
                time.sleep(rng.uniform(0, 0.005))
                # The client fails over to the other replica after each restart.
                active_index = restart_index % 2
                replicas[active_index].process.send_signal(stop_signal)
                replicas[active_index].process.wait()
                replicas[active_index] = start_replica(ports[active_index])
            send_frames(interrupted, frames[restart_count * FRAMES_PER_RESTART :])
        return (
            collect_result(baseline.replies(), urls[0], redis_url, "baseline"),
            collect_result(interrupted.replies(), urls[0], redis_url, "interrupted"),
        )


def main(times: int = 50, graceful: bool = False) -> None:
    stop_signal = signal.SIGTERM if graceful else signal.SIGKILL

    async def run_with_store(directory: Path) -> tuple[CameraResult, CameraResult]:
        async with run_embedded_store(directory) as redis_url:
            return await asyncio.to_thread(
                run_with_restarts, directory, redis_url, times, stop_signal
            )

    with TemporaryDirectory() as directory:
        expected, actual = asyncio.run(run_with_store(Path(directory)))
    pairs = list(zip(expected.final_scores, actual.final_scores, strict=True))
    print(f"{len(pairs):,} frames, each once: {all(a['frame'] == b['frame'] for a, b in pairs)}")
    print(f"largest difference in score: {max(abs(a['score'] - b['score']) for a, b in pairs):.1e}")
    print(
        f"{len(expected.stored_incidents)} incidents and replays, "
        f"the same: {expected.stored_incidents == actual.stored_incidents}"
    )
    print(f"the same in the replies: {expected.reported_incidents == actual.reported_incidents}")
    print(f"{len(expected.events)} events, the same: {expected.events == actual.events}")
    print(f"warnings: {actual.warnings or 'none'}")


if __name__ == "__main__":
    typer.run(main)
