"""Streams cameras to two replicas under seeded faults. Fails if any data is lost or duplicated.

Needs Linux and `.[bench]`. A replica is never terminated during a store outage, which loses data
as docs/operations.md describes.
"""

import asyncio
import json
import random
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import psutil
import redis
import typer

from mocodad.poses.clip import Frame
from mocodad.poses.readers import read_clips
from mocodad.poses.simulator import simulate
from mocodad_service.bench.launch import LaunchedServer, launch_server
from mocodad_service.client import Camera
from mocodad_service.store.embedded import run_embedded_store
from mocodad_service.store.keys import SHARDS, get_shard_key

CAMERA_NAMES = ("a", "b", "c")
FPS = 25
SLOW_RESPONSE_SECONDS = 6


class FaultyWebhookServer(ThreadingHTTPServer):
    """`response_mode` is the HTTP status to return, or "slow" for a delayed 200."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), FaultyWebhookHandler)
        self.response_mode: int | str = 200
        self.accepted_events: list[dict[str, Any]] = []


class FaultyWebhookHandler(BaseHTTPRequestHandler):
    server: FaultyWebhookServer

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        mode = self.server.response_mode
        time.sleep(SLOW_RESPONSE_SECONDS if mode == "slow" else 0)
        with suppress(OSError, ValueError):  # The sending replica may have been killed.
            if mode in (200, "slow"):
                self.server.accepted_events.append(json.loads(body))
            self.send_response(200 if isinstance(mode, str) else mode)
            self.send_header("Retry-After", "1")
            self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def wait_until(condition: Callable[[], object], timeout_seconds: float = 120) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} is still false after {timeout_seconds:g} s")
        time.sleep(0.1)


def is_ready(url: str) -> bool:
    statuses = httpx.get(f"{url}/readyz", trust_env=False).json().values()
    return set(statuses) == {"ok"}


class FaultInjector:
    """Starts two replicas, and injects faults into them and into the store at `redis_url`."""

    def __init__(
        self, start_replica: Callable[[int], LaunchedServer], redis_url: str, rng: random.Random
    ) -> None:
        self._start_replica = start_replica
        self._store = redis.from_url(redis_url)
        self._rng = rng
        with (
            socket.create_server(("127.0.0.1", 0)) as first,
            socket.create_server(("127.0.0.1", 0)) as second,
        ):
            self._ports = [listener.getsockname()[1] for listener in (first, second)]
        self.replicas = [start_replica(port) for port in self._ports]

    def inject_fault(self) -> str:
        """Inject a random fault, wait until both replicas are ready, and return its name."""
        faults: dict[str, Callable[[int], None]] = {
            "replica killed": lambda index: self._restart_replica(index, signal.SIGKILL),
            "replica stopped": lambda index: self._restart_replica(index, signal.SIGTERM),
            "reload": lambda index: self.replicas[index].process.send_signal(signal.SIGHUP),
            "model killed": lambda index: self._send_signal_to_model(index, signal.SIGKILL),
            "model frozen": lambda index: self._send_signal_to_model(index, signal.SIGSTOP),
            "store flapping": lambda _: self._pause_store_repeatedly(),
            "store full": lambda _: self._limit_store_memory(),
        }
        name = self._rng.choice(list(faults))
        replica_index = self._rng.randrange(2)
        faults[name](replica_index)
        for replica in self.replicas:
            wait_until(partial(is_ready, replica.url))
        time.sleep(self._rng.uniform(2, 5))
        return name

    def _restart_replica(self, index: int, stop_signal: signal.Signals) -> None:
        self.replicas[index].process.send_signal(stop_signal)
        self.replicas[index].process.wait()
        self.replicas[index] = self._start_replica(self._ports[index])

    def _send_signal_to_model(self, index: int, signal_number: signal.Signals) -> None:
        for child in psutil.Process(self.replicas[index].process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if "mocodad_service.inference.model" in child.cmdline():
                    child.send_signal(signal_number)
        time.sleep(4)

    def _pause_store_repeatedly(self) -> None:
        store_info: Any = self._store.info()
        store_process = psutil.Process(store_info["process_id"])
        for _ in range(4):
            store_process.suspend()
            time.sleep(self._rng.uniform(0.1, 4))
            store_process.resume()
            time.sleep(self._rng.uniform(0.05, 1))

    def _limit_store_memory(self) -> None:
        self._store.config_set("maxmemory", 1)
        time.sleep(self._rng.uniform(3, 15))
        self._store.config_set("maxmemory", 0)


def stream_frames(camera_name: str, urls: list[str], frames: list[Frame]) -> list[dict[str, Any]]:
    """Send `frames` in real time, and return the replies."""
    with Camera(urls, camera_name, backlog=len(frames) + 1) as camera:
        start_time = time.monotonic()
        for frame in frames:
            time.sleep(max(start_time + frame.time - time.monotonic(), 0))
            camera.send(frame.keypoints, frame.track_ids)
        camera.flush(timeout=120)
    return camera.replies()


def count_missing_frames(
    incident: dict[str, Any], replay: list[dict[str, Any]], frames: list[Frame]
) -> int:
    """Count the frames that `replay` lacks, from 1 s before `incident` to at most 9 s into it."""
    start_index = max(incident["start_frame"] - FPS, 0)
    stop_index = min(incident["end_frame"], incident["start_frame"] + 9 * FPS)
    expected_numbers = {
        frame.number
        for frame in frames[start_index:stop_index]
        if incident["track_id"] in frame.track_ids
    }
    return len(expected_numbers - {pose["frame"] for pose in replay})


def check_invariants(
    camera_name: str,
    replies: list[dict[str, Any]],
    url: str,
    delivered_events: list[dict[str, Any]],
    frames: list[Frame],
) -> dict[str, bool]:
    """Return whether each invariant holds for one camera, by its description."""
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as http:
        stored = http.get("/incidents", params={"camera": camera_name, "limit": 1000}).json()
        replays = [http.get(f"/incidents/{incident['id']}").json()["replay"] for incident in stored]
    missing_frame_count = sum(
        count_missing_frames(incident, replay, frames)
        for incident, replay in zip(stored, replays, strict=True)
    )

    reported = [incident for reply in replies for incident in reply.get("incidents", ())]
    ended = [incident for incident in reported if incident["state"] == "ended"]
    get_id = itemgetter("id")
    is_store_consistent = bool(ended) and sorted(stored, key=get_id) == sorted(ended, key=get_id)

    events_by_id = {
        event["id"]: event
        for event in delivered_events
        # Replies have no reminders.
        if event["camera"] == camera_name and event["type"] != "incident.reminder"
    }
    delivered = [event["incident"] for event in events_by_id.values() if event["incident"]]
    get_change = itemgetter("id", "kind", "state")
    # A fall's alert may overtake those of other incidents, so only each incident's order counts.
    delivered_changes, reported_changes = (
        list(map(get_change, sorted(incidents, key=get_id))) for incidents in (delivered, reported)
    )
    is_delivered_in_order = delivered_changes == reported_changes

    sent_numbers = [frame.number for frame in frames]
    answered_numbers = [reply["frame"] for reply in replies if "frame" in reply]
    final_numbers = [final["frame"] for reply in replies for final in reply["final"]]
    is_session_lost = any("session_lost" in reply.get("warnings", ()) for reply in replies)
    return {
        "each frame is answered once": answered_numbers == sent_numbers,
        "and is final once": final_numbers == sent_numbers,
        "no session is lost": not is_session_lost,
        "stored incidents match the replies": is_store_consistent,
        "no replay lacks a frame": missing_frame_count == 0,
        "events match the replies, in order": is_delivered_in_order,
    }


def run_benchmark(directory: Path, redis_url: str, seconds: int, seed: int) -> bool:
    """Stream under faults for `seconds`, print a report, and return whether all invariants hold."""
    rng = random.Random(seed)
    fault_counts = Counter[str]()
    replies_by_camera: dict[str, list[dict[str, Any]]] = {}
    frames_by_camera = {
        name: list(simulate(seed + index, seconds, people=3, abnormal=0.2).clip)
        for index, name in enumerate(CAMERA_NAMES)
    }
    recording_directory = directory / "recorded"
    with ExitStack() as stack:
        webhook = stack.enter_context(FaultyWebhookServer())
        threading.Thread(target=webhook.serve_forever).start()
        stack.callback(webhook.shutdown)
        environment = {
            "MOCODAD_WEBHOOK_URLS": f"http://127.0.0.1:{webhook.server_port}/",
            "MOCODAD_WEBHOOK_SECRET": "chaos",
        }

        def start_replica(port: int) -> LaunchedServer:
            options = ["--redis-url", redis_url, "--port", port, "--record", recording_directory]
            return stack.enter_context(launch_server(directory, options, environment))

        def run_camera(index: int, name: str) -> None:
            ordered_urls = urls[::-1] if index % 2 else urls
            replies_by_camera[name] = stream_frames(name, ordered_urls, frames_by_camera[name])

        injector = FaultInjector(start_replica, redis_url, rng)
        urls = [replica.url for replica in injector.replicas]
        threads = [
            threading.Thread(target=run_camera, args=(index, name))
            for index, name in enumerate(CAMERA_NAMES)
        ]
        for thread in threads:
            thread.start()
        while all(thread.is_alive() for thread in threads):
            webhook.response_mode = rng.choice((200, 200, 200, 500, 503, 429, "slow"))
            fault_counts[injector.inject_fault()] += 1
        webhook.response_mode = 200
        for thread in threads:
            thread.join()
        with redis.from_url(redis_url, decode_responses=True) as store:
            streams: list[Any] = [store.xrange(get_shard_key(shard, "events")) for shard in SHARDS]
        event_ids = [event["id"] for entries in streams for _, event in entries]
        wait_until(lambda: {event["id"] for event in webhook.accepted_events} >= set(event_ids))
        camera_results = [
            check_invariants(
                name, replies_by_camera[name], urls[0], webhook.accepted_events, frames
            )
            for name, frames in frames_by_camera.items()
        ]

    recorded_counts = Counter(
        (clip.camera, frame_number)
        for clip in read_clips(recording_directory)
        for frame_number in clip.frame_numbers.tolist()
    )
    invariants = {
        name: all(result[name] for result in camera_results) for name in camera_results[0]
    }
    invariants["no event is written twice"] = len(set(event_ids)) == len(event_ids)
    invariants["no frame is recorded twice"] = max(recorded_counts.values()) == 1
    all_replies = [reply for replies in replies_by_camera.values() for reply in replies]
    warning_counts = Counter(code for reply in all_replies for code in reply.get("warnings", ()))
    frame_count = len(CAMERA_NAMES) * seconds * FPS
    print("faults:", dict(fault_counts))
    print("warnings:", dict(warning_counts))
    print(f"{frame_count:,} frames, of which {len(recorded_counts):,} are recorded")
    print(f"{len(event_ids)} events, in {len(webhook.accepted_events)} deliveries")
    for name, is_satisfied in invariants.items():
        print(f"{name}: {is_satisfied}")
    return all(invariants.values())


def main(seconds: int = 600, seed: int = 0) -> None:
    async def run_with_store(directory: Path) -> bool:
        async with run_embedded_store(directory) as redis_url:
            return await asyncio.to_thread(run_benchmark, directory, redis_url, seconds, seed)

    with TemporaryDirectory() as directory:
        has_passed = asyncio.run(run_with_store(Path(directory)))
    raise typer.Exit(0 if has_passed else 1)


if __name__ == "__main__":
    typer.run(main)
