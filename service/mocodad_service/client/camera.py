"""The client for one camera. By default, sending never blocks the caller's video loop."""

import asyncio
import logging
import os
import threading
import uuid
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, Self

from mocodad.errors import MocodadError
from mocodad_service.client.connection import connect_to_any, to_http_url
from mocodad_service.client.link import ReliableLink
from mocodad_service.client.poses import read_poses

logger = logging.getLogger(__name__)


class Camera:
    """Sends frames from a background thread, which reconnects and resends automatically.

    The send queue and the reply queue each hold `backlog` entries, and drop the oldest when full.
    With `wait`, which suits a video file, `send` blocks while the send queue is full instead.

    If `url` is a list, the client fails over to the next URL. The constructor raises if no server
    is reachable, unless `retry` is set. `token` defaults to `MOCODAD_TOKEN`. The other
    options are the websocket's query parameters, which docs/api.md describes.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        name: str,
        *,
        fps: float | None = None,
        width: int | None = None,
        height: int | None = None,
        skeleton: str | None = None,
        associate: bool = False,
        token: str | None = None,
        backlog: int = 10_000,
        wait: bool = False,
        retry: bool = False,
    ) -> None:
        if backlog < 1:
            raise MocodadError(f"expected a backlog of at least 1 frame, got {backlog}")
        self.dropped = 0
        self.latest: dict[str, Any] | None = None
        self._should_associate = associate
        self._max_backlog = backlog
        self._should_wait = wait
        self._pending_messages: deque[dict[str, Any]] = deque()
        self._replies: deque[dict[str, Any]] = deque(maxlen=backlog + 1)
        self._next_frame_number = self._in_flight_count = 0
        self._logged_keys: set[str] = set()
        self._condition = threading.Condition()
        self._error: BaseException | None = None

        query = {"fps": fps, "width": width, "height": height, "skeleton": skeleton}
        options = query | {"associate": associate or None, "session": uuid.uuid4().hex}
        token = token or os.environ.get("MOCODAD_TOKEN")
        urls = deque(map(to_http_url, [url] if isinstance(url, str) else url))
        self._connect = partial(connect_to_any, urls, str(name), options, token)
        self._log = logging.LoggerAdapter(logger, {"camera": name})
        self._link = ReliableLink(self._connect, self._pop_message, self._handle_reply, self._log)
        self._task: asyncio.Task[None] | None = None
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._run_link(retry)), daemon=True
        )
        with self._condition:
            self._thread.start()
            self._condition.wait_for(lambda: self._task or self._error)
            self._raise_if_failed()

    def send(
        self,
        poses: Any,
        track_ids: Any = None,
        *,
        frame: int | None = None,
        time: float | None = None,
        problems: Sequence[str] = (),
    ) -> None:
        """Queue a frame, empty or not: an Ultralytics `Results`, or keypoints with their IDs.

        Keypoints are (people, joints, 2 or 3), or supervision's `KeyPoints`.
        `frame` defaults to the previous number plus 1.
        `problems` are any of `black`, `frozen` and `low_fps`, if the frame's video has them.
        """
        frame_number = self._next_frame_number if frame is None else int(frame)
        message: dict[str, Any] = {
            "frame": frame_number,
            "poses": read_poses(poses, track_ids, require_ids=not self._should_associate),
        }
        if problems:
            message["problems"] = list(problems)
        self._enqueue_message(message if time is None else message | {"time": float(time)})
        self._next_frame_number = frame_number + 1

    def replies(self) -> list[dict[str, Any]]:
        """Return the replies received since the previous call, in order."""
        return [self._replies.popleft() for _ in range(len(self._replies))]

    def flush(self, timeout: float = 30) -> None:
        """Finalise all scores, and wait for every reply, for up to `timeout` seconds each."""
        self._enqueue_message({"flush": True}, timeout)
        with self._condition:
            while self._pending_messages or self._in_flight_count:
                self._wait_for_change(timeout)

    def close(self) -> None:
        """Flush, and disconnect."""
        try:
            if self._error is None:
                self.flush()
            elif isinstance(self._error, Exception):
                raise self._error
        finally:
            self.disconnect()

    def disconnect(self) -> None:
        """Disconnect without flushing, so the camera's open incidents do not end."""
        if self._task:
            with suppress(RuntimeError):  # The thread's event loop has already ended.
                self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        _: TracebackType | None,
    ) -> None:
        if error is None:
            self.close()
        else:
            self.disconnect()

    def _enqueue_message(self, message: dict[str, Any], timeout: float | None = None) -> None:
        with self._condition:
            self._raise_if_failed()
            should_block = self._should_wait or "flush" in message
            while len(self._pending_messages) >= self._max_backlog and should_block:
                self._wait_for_change(timeout)
            if len(self._pending_messages) >= self._max_backlog:
                self._pending_messages.popleft()
                self.dropped += 1
                self._warn_once(f"backlog={self._max_backlog} is full: dropping the oldest frames")
            self._pending_messages.append(message)
            self._loop.call_soon_threadsafe(self._link.wake_event.set)

    def _wait_for_change(self, timeout: float | None) -> None:
        self._raise_if_failed()
        if not self._condition.wait(timeout):
            unanswered_count = len(self._pending_messages) + self._in_flight_count
            raise MocodadError(
                f"no reply for {timeout:g} s, with {unanswered_count:,} messages unanswered"
            )

    def _raise_if_failed(self) -> None:
        if isinstance(self._error, Exception):
            raise self._error
        if self._error:  # `disconnect` cancelled the task.
            raise MocodadError("this camera is closed")

    def _warn_once(self, message: str, key: str | None = None) -> None:
        """Log `message` once per `key`, which defaults to the message."""
        key = key or message
        if key not in self._logged_keys:
            self._logged_keys.add(key)
            self._log.warning("%s", message)

    # The methods below run on the background thread.

    async def _run_link(self, should_retry: bool) -> None:
        try:
            connection = None if should_retry else await self._connect()
            with self._condition:
                self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
                self._condition.notify_all()
            await self._link.run(connection)
        except (Exception, asyncio.CancelledError) as error:
            with self._condition:
                self._error = error
                self._condition.notify_all()

    def _pop_message(self) -> dict[str, Any] | None:
        with self._condition:
            if not self._pending_messages:
                return None
            message = self._pending_messages.popleft()
            self._in_flight_count += 1
            self._condition.notify_all()
        return message | {"poses": message["poses"].to_json()} if "poses" in message else message

    def _handle_reply(self, reply: dict[str, Any]) -> None:
        if error := reply.get("error"):
            self._warn_once(f"the server rejected a frame: {error['message']}", error["code"])
        for warning in reply.get("warnings", ()):
            self._warn_once(f"server warning {warning}: see docs/api.md")
        if "frame" in reply:
            self.latest = reply
        self._replies.append(reply)
        with self._condition:
            self._in_flight_count -= 1
            self._condition.notify_all()
