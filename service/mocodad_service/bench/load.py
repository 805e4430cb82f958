"""Open-loop load: each camera sends a frame at its due time, regardless of reply latency."""

import asyncio
import gc
import multiprocessing
import random
import secrets
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic_core import to_json
from uvicorn.loops.auto import auto_loop_factory

from mocodad.poses.simulator import simulate
from mocodad.poses.skeleton import Doubles
from mocodad_service.client.connection import UnreachableError, connect_camera
from mocodad_service.protocol.framing import FrameSplitter, encode_text_frame

# A trial ends this long after its last frame was due, even if replies are missing.
_REPLY_TIMEOUT_SECONDS = 2
_START_DELAY_SECONDS = 0.5
_CONNECT_TIMEOUT_SECONDS = 120
# uvloop rounds a shorter delay down to 0, which would make the sender spin.
_TIMER_RESOLUTION_SECONDS = 0.001


@dataclass(frozen=True, slots=True)
class TrialResult:
    """`latencies` (cameras, frames) are the seconds from each frame's due time to its reply, or
    infinity after an error or no reply. `warning_count` counts the replies that had a warning.
    """

    latencies: Doubles
    warning_count: int

    @property
    def answered_fraction(self) -> float:
        return float(np.isfinite(self.latencies).mean())

    def compute_latency_percentile(self, percent: float) -> float:
        return float(np.percentile(self.latencies, percent, method="higher"))


def encode_scene(people: int, fps: float, abnormal_fraction: float = 0.1) -> list[bytes]:
    """Return the JSON `poses` of each frame of a 20-second scene that loops continuously.

    Each new person inherits the previous person's ID and position, so tracks never end and
    every pose completes a window.
    """
    frames = list(
        simulate(seed=0, seconds=20, people=people, abnormal=abnormal_fraction, fps=fps).clip
    )
    poses = np.array([frame.keypoints for frame in frames], dtype=float)
    track_ids = np.array([frame.track_ids for frame in frames])
    centres = poses[..., :2].mean(axis=2, keepdims=True)
    is_continuous = (track_ids == np.roll(track_ids, 1, axis=0))[..., None, None]
    steps = (centres - np.roll(centres, 1, axis=0)) * is_continuous
    poses[..., :2] += centres[0] + (steps - steps.mean(axis=0)).cumsum(axis=0) - centres
    return [
        to_json([{"track_id": track_id, "keypoints": pose} for track_id, pose in enumerate(frame)])
        for frame in poses.round(2).tolist()
    ]


class _SimulatedCamera(asyncio.Protocol):
    """Takes over a camera's socket, so that the load costs little of the machine that it measures.

    `reply_times` gets the arrival time of each reply that is not an error.
    """

    def __init__(self, transport: asyncio.Transport, reply_times: Doubles) -> None:
        self.transport, self.warning_count, self.done_event = transport, 0, asyncio.Event()
        self._reply_times, self._reply_count = reply_times, 0
        self._splitter = FrameSplitter(sys.maxsize)
        transport.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        for frame in self._splitter.split_frames(data):
            if not frame.is_whole_message:  # A ping, or the server is overloaded and closes.
                continue
            if b'"error":' not in (reply := frame.payload):
                self._reply_times[self._reply_count] = time.perf_counter()
                # The drift that makes the scene loop can be detected as camera motion.
                self.warning_count += b'"warnings":[]' not in reply.replace(b'"camera_moving"', b"")
            self._reply_count += 1
        if self._reply_count == len(self._reply_times):
            self.done_event.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.done_event.set()


async def run_trial(
    url: str,
    scene: list[bytes],
    camera_count: int,
    fps: float,
    seconds: float,
    name_prefix: str = "",
    wait_for_start: Callable[[], object] = lambda: None,
) -> TrialResult:
    """Stream `scene` in one session per camera, each with a random phase and start index.

    Trials with the same `name_prefix` replace each other's sessions, which would otherwise
    accumulate on the server. `wait_for_start` is called once all cameras have connected.
    """
    rng, frame_count, session_id = random.Random(0), round(seconds * fps), secrets.token_hex(4)
    phases = sorted(rng.random() / fps for _ in range(camera_count))
    start_indices = [rng.randrange(len(scene)) for _ in range(camera_count)]
    reply_times, cameras = np.full((camera_count, frame_count), np.inf), list[_SimulatedCamera]()
    with ExitStack() as stack, suppress(TimeoutError):
        with suppress(UnreachableError):  # The cameras that it refuses get no replies.
            for index in range(camera_count):
                query = {"fps": fps, "session": session_id}
                name = f"bench-{name_prefix or session_id}-{index}"
                connection = await connect_camera(url, name, query)
                cameras.append(_SimulatedCamera(connection.transport, reply_times[index]))
                # A clean close would block on an overloaded server's unread frames.
                stack.callback(connection.transport.abort)
                stack.callback(connection.connection_lost, None)
        wait_for_start()
        start_time = time.perf_counter() + _START_DELAY_SECONDS
        async with asyncio.timeout(_START_DELAY_SECONDS + seconds + _REPLY_TIMEOUT_SECONDS):
            for index in range(frame_count):
                for camera, phase, start in zip(cameras, phases, start_indices, strict=False):
                    if (delay := start_time + index / fps + phase - time.perf_counter()) > 0:
                        await asyncio.sleep(max(delay, _TIMER_RESOLUTION_SECONDS))
                    poses = scene[(start + index) % len(scene)]
                    message = b'{"seq":%d,"frame":%d,"poses":%s}' % (index, index, poses)
                    if not camera.transport.is_closing():
                        camera.transport.write(encode_text_frame(message, is_client=True))
                await asyncio.sleep(0)
            for camera in cameras:
                await camera.done_event.wait()
    due_times = start_time + np.add.outer(phases, np.arange(frame_count) / fps)
    return TrialResult(reply_times - due_times, sum(camera.warning_count for camera in cameras))


def run_parallel_trial(
    url: str, scene: list[bytes], camera_count: int, fps: float, seconds: float, process_count: int
) -> TrialResult:
    """Like `run_trial`, with the cameras spread over `process_count` processes."""
    counts = [len(part) for part in np.array_split(range(camera_count), process_count) if len(part)]
    if len(counts) == 1:
        return _run_trial_blocking(url, scene, camera_count, fps, seconds, "0")
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(len(counts)) as pool:
        wait_for_start = manager.Barrier(len(counts), timeout=_CONNECT_TIMEOUT_SECONDS).wait
        futures = [
            pool.submit(
                _run_trial_blocking, url, scene, count, fps, seconds, str(index), wait_for_start
            )
            for index, count in enumerate(counts)
        ]
        trials = [future.result() for future in futures]
    latencies = np.concatenate([trial.latencies for trial in trials])
    return TrialResult(latencies, sum(trial.warning_count for trial in trials))


def _run_trial_blocking(*arguments: Any) -> TrialResult:
    gc.freeze()  # A full collection would delay every camera.
    return asyncio.run(run_trial(*arguments), loop_factory=auto_loop_factory())
