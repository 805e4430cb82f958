"""Groups `/score` requests, and passes them to the parser process and then to the model."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, NoReturn

from mocodad.errors import MocodadError
from mocodad_service.inference.client import ModelClient
from mocodad_service.inference.process import RpcProcess, start_process
from mocodad_service.inference.reload import ModelManager
from mocodad_service.metrics import Metrics
from mocodad_service.protocol.errors import ApiError

logger = logging.getLogger(__name__)

# Limits on the requests in flight: their number, and the total size of their bodies.
_MAX_IN_FLIGHT_REQUESTS = 512
_MAX_IN_FLIGHT_BYTES = 96 * 2**20
# One group is parsed while another is scored and a third is received.
_MAX_CONCURRENT_GROUPS = 3
_TARGET_GROUP_BYTES = 2**20
# Cameras must wait while a batch of requests' windows is scored. So when any camera is connected,
# such a batch is only this fraction of the model's batch size.
_BATCH_FRACTION_WITH_CAMERAS = 1 / 8
_PARSER_TIMEOUT_SECONDS = 60
_BACKLOG_CHECK_SECONDS = 0.1

type GroupId = tuple[int, int]


class _Request(NamedTuple):
    body_chunks: list[bytes]
    is_disconnected: Callable[[], Awaitable[bool]]
    reply: asyncio.Future[bytes | ApiError]


class RequestBatcher:
    """Scores `/score` requests in groups. `count_cameras` returns how many are connected."""

    def __init__(
        self, models: ModelManager, count_cameras: Callable[[], int], metrics: Metrics
    ) -> None:
        self._models, self._count_cameras = models, count_cameras
        self._unscored_counts_by_group: dict[GroupId, int] = {}
        metrics.queue_depth.set_function(lambda: sum(self._unscored_counts_by_group.values()))
        self._queue: deque[_Request] = deque()
        self._request_queued, self._scoring_lock = asyncio.Event(), asyncio.Lock()
        self._in_flight_count = self._in_flight_bytes = 0

    @contextmanager
    def admit_request(self) -> Iterator[Callable[[int], None]]:
        """Admit a request, or raise `ApiError` if the server is overloaded.

        Yields a function to call with the size of each chunk of the body, which may raise too.
        """
        reserved_bytes = 0

        def acquire_bytes(byte_count: int) -> None:
            nonlocal reserved_bytes
            total_bytes = self._in_flight_bytes + byte_count
            if (
                self._in_flight_count > _MAX_IN_FLIGHT_REQUESTS
                or total_bytes > _MAX_IN_FLIGHT_BYTES
            ):
                raise ApiError(
                    "overloaded",
                    f"too many requests in flight: {self._in_flight_count} (limit "
                    f"{_MAX_IN_FLIGHT_REQUESTS}), with {total_bytes:,} body bytes (limit "
                    f"{_MAX_IN_FLIGHT_BYTES:,}); retry later",
                )
            reserved_bytes += byte_count
            self._in_flight_bytes = total_bytes

        self._in_flight_count += 1
        try:
            acquire_bytes(0)
            yield acquire_bytes
        finally:
            self._in_flight_count -= 1
            self._in_flight_bytes -= reserved_bytes

    async def score_request(
        self, body_chunks: list[bytes], is_disconnected: Callable[[], Awaitable[bool]]
    ) -> bytes:
        request = _Request(body_chunks, is_disconnected, asyncio.Future())
        self._queue.append(request)
        self._request_queued.set()
        reply = await request.reply
        if isinstance(reply, ApiError):
            raise reply
        return reply

    async def run(self, parser_index: int) -> None:
        """Serve requests with one parser process, until it exits or times out.

        Each parser after the first starts only once the earlier ones fall behind.
        """
        while parser_index and self._in_flight_bytes < parser_index * _TARGET_GROUP_BYTES:  # noqa: ASYNC110 (rare)
            await asyncio.sleep(_BACKLOG_CHECK_SECONDS)
        async with (
            start_process("inference.requests", "request parser process") as parser,
            asyncio.TaskGroup() as task_group,
        ):
            parser.timeout_seconds = _PARSER_TIMEOUT_SECONDS
            tasks = [
                task_group.create_task(self._serve_groups((parser_index, index), parser))
                for index in range(_MAX_CONCURRENT_GROUPS)
            ]
            exit_error = await asyncio.shield(parser.exit_task)
            logger.error("%s; restarting it", exit_error)
            for task in tasks:
                task.cancel()

    async def _serve_groups(self, group_id: GroupId, parser: RpcProcess) -> NoReturn:
        while True:
            while not self._queue:
                self._request_queued.clear()
                await self._request_queued.wait()
            requests = self._dequeue_group()
            fallback_error = ApiError("overloaded", "scoring was interrupted: retry the request")
            replies: list[bytes | ApiError] = [fallback_error] * len(requests)
            try:
                with self._models.acquire_model() as client:
                    replies = await self._score_group(requests, parser, group_id, client) or replies
            except MocodadError as error:
                logger.error("failed to score a request group", extra={"reason": error})
            finally:
                for request, reply in zip(requests, replies, strict=True):
                    if not request.reply.done():
                        request.reply.set_result(reply)

    def _dequeue_group(self) -> list[_Request]:
        requests: list[_Request] = []
        group_bytes, target_count = 0, self._in_flight_count / _MAX_CONCURRENT_GROUPS
        while self._queue and group_bytes < _TARGET_GROUP_BYTES and len(requests) <= target_count:
            requests.append(self._queue.popleft())
            group_bytes += sum(map(len, requests[-1].body_chunks))
        return requests

    async def _score_group(
        self, requests: list[_Request], parser: RpcProcess, group_id: GroupId, client: ModelClient
    ) -> list[bytes | ApiError]:
        """Score a group one batch at a time, so that groups interleave, and return its replies.

        Returns an empty list if all its clients have disconnected, or the model process has exited.
        """
        model, scores = client.model, list[float]()
        batch_fraction = _BATCH_FRACTION_WITH_CAMERAS if self._count_cameras() else 1
        batch_size = max(int(model.batch_size * batch_fraction), 1)
        bodies = [request.body_chunks for request in requests]
        window_count, batch = await parser.call_method(
            "parse_group", group_id, bodies, model.fps, batch_size
        )
        try:
            while True:
                self._unscored_counts_by_group[group_id] = window_count - len(scores)
                async with self._scoring_lock if self._count_cameras() else nullcontext():
                    scores += await client.score_windows(batch, is_http_request=True)
                if client.process.exit_task.done():
                    return []
                if len(scores) == window_count:
                    spec = client.model_spec
                    return list(await parser.call_method("encode_replies", group_id, spec, scores))
                if all([await request.is_disconnected() for request in requests]):
                    return []
                batch = await parser.call_method("get_batch", group_id, len(scores), batch_size)
        finally:
            del self._unscored_counts_by_group[group_id]
