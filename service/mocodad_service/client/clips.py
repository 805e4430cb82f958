"""Streams a clip to a server as a camera would, for `replay` and `demo`."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

from mocodad.errors import MocodadError
from mocodad.poses.clip import Clip
from mocodad.poses.messages import FLUSH_MESSAGE, to_messages
from mocodad_service.client.connection import connect_camera
from mocodad_service.client.link import ReliableLink
from mocodad_service.protocol.limits import MAX_IN_FLIGHT_MESSAGES
from mocodad_service.tasks import run_until_first_ends

logger = logging.getLogger(__name__)


async def stream_clip(
    url: str,
    camera: str,
    clip: Clip,
    on_reply: Callable[[dict[str, Any]], None],
    *,
    token: str | None = None,
    is_paced: bool = True,
) -> None:
    """Send a clip and a flush, at the clip's frame rate if `is_paced`, and wait for every reply.

    Resume the session if the connection is lost. Raise `UnreachableError` if connecting fails.
    """
    queue = asyncio.Queue[dict[str, Any]](MAX_IN_FLIGHT_MESSAGES)

    async def enqueue_messages() -> None:
        interval = clip.frame_interval if is_paced else 0
        due_time = time.monotonic()
        for message in chain(to_messages(clip), [FLUSH_MESSAGE]):
            await asyncio.sleep(due_time - time.monotonic())
            due_time = max(due_time + interval, time.monotonic())
            await queue.put(message)
            link.wake_event.set()
        await queue.join()

    def get_next_message() -> dict[str, Any] | None:
        return None if queue.empty() else queue.get_nowait()

    def handle_reply(reply: dict[str, Any]) -> None:
        if "error" in reply:
            raise MocodadError(f"the server rejected a frame: {reply['error']['message']}")
        on_reply(reply)
        queue.task_done()

    width, height = clip.size or (None, None)
    query = {"fps": clip.fps, "width": width, "height": height, "session": uuid.uuid4().hex}
    connect = partial(connect_camera, url, camera, query, token)
    log = logging.LoggerAdapter(logger, {"camera": camera})
    link = ReliableLink(connect, get_next_message, handle_reply, log, should_wait_for_server=False)
    await run_until_first_ends([link.run(await connect()), enqueue_messages()])
