"""Processes all cameras in ticks. A tick processes many cameras' pending messages as one batch."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, islice
from statistics import median
from typing import NamedTuple, NoReturn

from pydantic_core import to_json
from starlette.status import WS_1011_INTERNAL_ERROR
from starlette.websockets import WebSocket

from mocodad.incidents.session import FrameResult, SessionStep
from mocodad.poses.messages import Header
from mocodad.poses.windows import hash_camera
from mocodad.scoring.stream import StreamResult
from mocodad_service.inference.info import ModelInfo
from mocodad_service.inference.reload import ModelHolder
from mocodad_service.metrics import Metrics
from mocodad_service.protocol.errors import ApiError
from mocodad_service.protocol.limits import CLOSE_CODE_OVERLOADED, MAX_IN_FLIGHT_MESSAGES
from mocodad_service.protocol.messages import StreamOptions
from mocodad_service.protocol.parsing import ParsedMessage, clean_messages, parse_message
from mocodad_service.settings import Settings
from mocodad_service.store.repositories import Store
from mocodad_service.streaming.camera import CameraState
from mocodad_service.streaming.connection import Connection
from mocodad_service.streaming.load import LoadMonitor, TickSample
from mocodad_service.streaming.manager import CameraManager
from mocodad_service.streaming.ownership import OwnershipLostError, get_monotonic_ms
from mocodad_service.streaming.recorder import Recorder
from mocodad_service.streaming.replies import PendingReply, add_message, add_warning, build_reply

logger = logging.getLogger(__name__)

# A tick has a fixed cost, so with more cameras it waits longer for their messages.
_TICK_INTERVAL_SECONDS_PER_CAMERA = 0.0004
_MAX_TICK_INTERVAL_SECONDS = 0.02
# A tick takes no more cameras once they have this much pending, which bounds its duration.
_MAX_TICK_BYTES = 2**22
# The fraction of the model's batch size that one camera's backlog may fill in one tick.
_MAX_BACKLOG_FRACTION = 0.25
_MAINTENANCE_INTERVAL_SECONDS = 0.25
# A camera that has been connected for longer is never disconnected to reduce the load.
_PROBATION_MS = 30_000
_INTERNAL_ERROR_REASON = "internal server error: reconnect"


class _CameraBatch(NamedTuple):
    """One camera's messages in a tick, and their encoded replies."""

    camera: CameraState
    connection: Connection
    pending: list[PendingReply]
    replies: list[bytes]


class StreamEngine:
    """Runs the ticks. A camera gets its replies after its commit.

    `external_count` is the number of connections that the replica's other engines have.
    """

    def __init__(
        self,
        settings: Settings,
        models: ModelHolder,
        store: Store,
        metrics: Metrics,
        recorder: Recorder | None,
    ) -> None:
        self.cameras = CameraManager(store, metrics, settings.timezone)
        self._models, self._store = models, store
        self._metrics, self._recorder = metrics, recorder
        self._max_cameras, self.external_count = settings.max_cameras, 0
        self._connections: set[Connection] = set()
        self._claim_tasks: dict[Connection, asyncio.Task[None]] = {}
        self._ready_names: dict[str, None] = {}  # An ordered set of the cameras due for a tick.
        self._ready_event = asyncio.Event()
        self._is_busy = False
        self._load_monitor = LoadMonitor()
        metrics.workers.set(1)
        metrics.camera_load.set_function(self._compute_load)

    async def serve_websocket(self, websocket: WebSocket, options: StreamOptions) -> None:
        self._check_capacity(options.camera)
        connection = Connection(options, self._metrics, self._on_pending)
        self._connections.add(connection)
        try:
            await connection.run(websocket)
        finally:
            if claim_task := self._claim_tasks.get(connection):
                await asyncio.wait([claim_task])
            self._connections.remove(connection)
            self.cameras.remove_connection(connection)

    def _check_capacity(self, camera_name: str) -> None:
        """Raise `ApiError` if the replica is at capacity. A connected camera may reconnect."""
        connection_count = len(self._connections) + self.external_count
        is_connected = camera_name in self.cameras.owner_connections
        if connection_count >= self._max_cameras + is_connected:
            raise ApiError(
                "overloaded",
                f"replica overloaded: {connection_count:,} connections, "
                f"and MOCODAD_MAX_CAMERAS={self._max_cameras:,}",
            )
        if self.is_overloaded and not is_connected:
            raise ApiError(
                "overloaded",
                f"replica overloaded: no worker has capacity for another camera, with "
                f"{connection_count:,} connected and camera_load={self._compute_load():.2f}",
            )

    @property
    def is_overloaded(self) -> bool:
        return bool(self.cameras.owner_connections) and self._load_monitor.is_overloaded(
            len(self._connections), is_busy=self._is_busy
        )

    def _compute_load(self) -> float:
        return self._load_monitor.compute_load(is_busy=self._is_busy)

    async def drain_connections(self, timeout_seconds: float) -> None:
        """Make every connection reply to its pending messages and close, and wait for that."""
        for connection in self._connections:
            connection.request_drain()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                while self._connections or self._is_busy:  # noqa: ASYNC110 (shutdown only)
                    await asyncio.sleep(0.01)

    async def run(self) -> NoReturn:
        start_time = 0.0
        async with asyncio.TaskGroup() as group:
            group.create_task(self._run_maintenance())
            while True:
                await self._ready_event.wait()
                camera_count = len(self.cameras.owner_connections)
                interval = min(
                    camera_count * _TICK_INTERVAL_SECONDS_PER_CAMERA, _MAX_TICK_INTERVAL_SECONDS
                )
                delay = start_time + interval - time.monotonic()
                await asyncio.sleep(max(delay, 0) if len(self._ready_names) < camera_count else 0)
                start_time = time.monotonic()
                await self._run_tick(self._dequeue_cameras())

    def _on_pending(self, connection: Connection) -> None:
        name = connection.options.camera
        if not connection.is_ready:
            return
        if self.cameras.owner_connections.get(name) is connection:
            self._enqueue_camera(name)
        elif connection not in self._claim_tasks:
            self._claim_tasks[connection] = asyncio.create_task(self._claim_camera(connection))

    def _enqueue_camera(self, name: str) -> None:
        if self.cameras.states[name].idle_event.is_set():
            self._ready_names[name] = None
            self._ready_event.set()

    async def _claim_camera(self, connection: Connection) -> None:
        """Make `connection` its camera's owner, or reject its first message if that is invalid."""
        options, model = connection.options, self._models.current.model
        try:
            _, content = connection.pending_messages[0]
            [message] = clean_messages([parse_message(content, options, model.fps)])
            if isinstance(message, ApiError):
                self._metrics.count_rejection(message.code)
                connection.malformed_count += 1
                connection.send_replies([to_json(message.to_dict())])
                return
            is_resumed = await self.cameras.claim_camera(
                connection, message.seq, self._models.current.model_spec
            )
            if model.scenes and hash_camera(options.camera) not in map(hash_camera, model.scenes):
                logger.info("the camera has no scene model", extra={"camera": options.camera})
            if self._recorder and not is_resumed:
                self._recorder.enqueue_frame(_build_header(options, model), None)
            self._enqueue_camera(options.camera)
        except OwnershipLostError:
            self.cameras.reject_connection(connection)
        except Exception:
            logger.exception("failed to claim the camera", extra={"camera": options.camera})
            connection.close(WS_1011_INTERNAL_ERROR, _INTERNAL_ERROR_REASON)
        finally:
            del self._claim_tasks[connection]

    async def _run_maintenance(self) -> NoReturn:
        """Periodically retry failed commits, release stale sessions and admit more cameras."""
        while True:
            await asyncio.sleep(_MAINTENANCE_INTERVAL_SECONDS)
            for name, camera in self.cameras.states.items():
                if camera.is_dirty:
                    self._enqueue_camera(name)
            self.cameras.release_stale_sessions()
            self._load_monitor.increase_limit(len(self._connections), is_busy=self._is_busy)

    def _close_excess_connections(self) -> None:
        """Disconnect the newest cameras above the limit that the load monitor has set."""
        connections = [connection for connection in self._connections if connection.is_open]
        connections.sort(key=lambda connection: connection.connect_time_ms)
        limit, min_connect_time = (
            int(self._load_monitor.camera_limit),
            get_monotonic_ms() - _PROBATION_MS,
        )
        for connection in connections[limit:]:
            if connection.connect_time_ms > min_connect_time:
                self._metrics.count_rejection("overloaded")
                reason = f"replica overloaded: this worker admits {limit:,} such cameras for now"
                connection.close(CLOSE_CODE_OVERLOADED, reason)

    def _dequeue_cameras(self) -> dict[CameraState, Connection | None]:
        """Select a tick's cameras, each with its connection, or None if it only needs a commit."""
        connections_by_camera, byte_count = {}, 0
        for name in list(self._ready_names):
            if byte_count > _MAX_TICK_BYTES:
                break
            del self._ready_names[name]
            camera = self.cameras.states.get(name)
            if camera is None:
                continue
            connection = self.cameras.owner_connections.get(name)
            ready_connection = connection if connection and connection.is_ready else None
            should_retry_commit = camera.is_dirty and not self._store.connection.is_failing
            if (ready_connection or should_retry_commit) and not camera.claim_lock.locked():
                connections_by_camera[camera] = ready_connection
                camera.idle_event.clear()
                byte_count += connection.pending_size if connection else 0
        if not self._ready_names:
            self._ready_event.clear()
        return connections_by_camera

    async def _run_tick(self, connections_by_camera: dict[CameraState, Connection | None]) -> None:
        self._is_busy = True
        try:
            ready_connections = {
                camera: connection
                for camera, connection in connections_by_camera.items()
                if connection
            }
            batches = await self._process_messages(ready_connections) if ready_connections else []
            await self.cameras.commit_cameras(list(connections_by_camera))
            for batch in batches:
                if batch.camera.session:  # Otherwise another connection has taken the camera.
                    self._deliver_replies(batch)
        except (Exception, asyncio.CancelledError) as error:
            # The cameras' sessions may be partially updated, so they must resume from the store.
            logger.error("tick failed or was cancelled", exc_info=isinstance(error, Exception))
            for camera in connections_by_camera:
                if owner_connection := self.cameras.owner_connections.get(camera.name):
                    owner_connection.close(WS_1011_INTERNAL_ERROR, _INTERNAL_ERROR_REASON)
                camera.release_session()
            if isinstance(error, asyncio.CancelledError):
                raise
        finally:
            self._is_busy = False
            for camera, ready_connection in connections_by_camera.items():
                camera.idle_event.set()
                if ready_connection is None and camera.name in self.cameras.owner_connections:
                    self._enqueue_camera(camera.name)

    async def _process_messages(
        self, connections_by_camera: dict[CameraState, Connection]
    ) -> list[_CameraBatch]:
        batches = []
        with self._models.acquire_model() as client:
            start_time, now = client.get_streaming_time(), time.monotonic()
            step = SessionStep(self.cameras.table, client.model_spec)
            parsed = [
                _parse_pending_messages(connection, client.model)
                for connection in connections_by_camera.values()
            ]
            messages = iter(clean_messages(list(chain.from_iterable(parsed))))
            for (camera, connection), batch in zip(
                connections_by_camera.items(), parsed, strict=True
            ):
                assert camera.session is not None
                if last_frame := _get_last_frame(batch):
                    camera.reported_problems = last_frame.problems
                    if camera.settings.schedule:
                        camera.apply_settings(last_frame.time)
                pending = [
                    add_message(camera.session, message, step)
                    for message in islice(messages, len(batch))
                ]
                batches.append(_CameraBatch(camera, connection, pending, []))
            scores = await client.score_windows(step.build_windows())
        step.apply_scores(scores)
        video_seconds = []
        for camera, connection, pending, replies in batches:
            replies += [
                build_reply(camera, reply, connection.warnings, self._metrics) for reply in pending
            ]
            video_seconds.append(sum(result.elapsed_seconds for result in _get_results(pending)))
        wait_seconds = now - median(batch.connection.pending_messages[0][0] for batch in batches)
        duration = client.get_streaming_time() - start_time
        tick = TickSample(duration, wait_seconds, median(video_seconds), sum(video_seconds))
        if self._load_monitor.record_tick(tick, len(self._connections)):
            self._close_excess_connections()
        return batches

    def _deliver_replies(self, batch: _CameraBatch) -> None:
        camera, connection, pending, replies = batch
        if camera.is_dirty:  # The copies that the session caches do not get this warning.
            replies = [add_warning(reply, "store_unavailable") for reply in replies]
        connection.send_replies(replies)
        if self._recorder:
            header = _build_header(connection.options, self._models.current.model)
            for result in _get_results(pending):
                self._recorder.enqueue_frame(header, result.frame)


def _get_results(pending: list[PendingReply]) -> list[StreamResult]:
    return [outcome.stream_result for _, outcome in pending if isinstance(outcome, FrameResult)]


def _get_last_frame(messages: Sequence[ParsedMessage | ApiError]) -> ParsedMessage | None:
    for message in reversed(messages):
        if isinstance(message, ParsedMessage) and message.frame_number is not None:
            return message
    return None


def _parse_pending_messages(
    connection: Connection, model: ModelInfo
) -> Sequence[ParsedMessage | ApiError]:
    """Parse the connection's pending messages, up to the per-camera pose limit of a tick."""
    messages = []
    pose_count, max_pose_count = 0, _MAX_BACKLOG_FRACTION * model.batch_size
    for _, content in islice(connection.pending_messages, MAX_IN_FLIGHT_MESSAGES):
        message = parse_message(content, connection.options, model.fps)
        messages.append(message)
        if not isinstance(message, ApiError):
            pose_count += len(message.track_ids)
        if pose_count >= max_pose_count:
            break
    return messages


def _build_header(options: StreamOptions, model: ModelInfo) -> Header:
    return Header.from_camera(options.camera, options.fps or model.fps, options.size)
