"""Delivers each message to the server exactly once and in order, across reconnections."""

import asyncio
import json
import logging
import random
import re
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any, NoReturn

from websockets import CloseCode, ConnectionClosed
from websockets.asyncio.client import ClientConnection

from mocodad.errors import MocodadError
from mocodad_service.backoff import ExponentialBackoff
from mocodad_service.client.connection import UnreachableError
from mocodad_service.protocol.limits import CLOSE_CODE_REPLACED, MAX_IN_FLIGHT_MESSAGES

# A connection is treated as lost if a reply takes longer than this.
_REPLY_TIMEOUT_SECONDS = 10.0
_INITIAL_RETRY_SECONDS = 0.05
_MAX_RETRY_SECONDS = 2.0


class ReplacedError(MocodadError):
    """Another connection has taken the camera."""


class ReliableLink:
    """Numbers and sends the messages from `get_next_message`, and passes replies to `on_reply`.

    A message is kept until its reply arrives, so that it can be resent on a new connection. Set
    `wake_event` when `get_next_message` has more messages. Without `should_wait_for_server`, a
    failed reconnection raises `UnreachableError`.
    """

    def __init__(
        self,
        connect: Callable[[], Awaitable[ClientConnection]],
        get_next_message: Callable[[], dict[str, Any] | None],
        on_reply: Callable[[dict[str, Any]], None],
        log: logging.LoggerAdapter[logging.Logger],
        *,
        should_wait_for_server: bool = True,
    ) -> None:
        self.wake_event = asyncio.Event()
        self._log = log
        self._connect = connect
        self._get_next_message = get_next_message
        self._on_reply = on_reply
        self._in_flight_messages: deque[str] = deque()
        self._sequence_numbers = count()
        self._backoff = ExponentialBackoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        self._should_wait_for_server = should_wait_for_server

    async def run(self, connection: ClientConnection | None) -> NoReturn:
        """Send and reconnect until cancelled. Raise only errors that a retry cannot fix."""
        while True:
            async with connection or await self._reconnect() as open_connection:
                await self._run_connection(open_connection)
            connection = None

    async def _reconnect(self) -> ClientConnection:
        last_reason = None
        while True:
            await asyncio.sleep(self._backoff.get_next_delay() * random.uniform(0.5, 1))
            try:
                connection = await self._connect()
            except UnreachableError as error:
                if not self._should_wait_for_server:
                    raise
                # An overloaded server's message has figures that change with every attempt.
                if (reason := re.sub(r"[\d,]", "", str(error))) != last_reason:
                    last_reason = reason
                    self._log.warning("waiting for the server: %s", error)
            else:
                if last_reason:
                    self._log.info("connected to the server")
                return connection

    async def _run_connection(self, connection: ClientConnection) -> None:
        """Send messages and read replies until the connection is lost."""
        expected_replies = asyncio.Semaphore(0)
        send_task = asyncio.create_task(self._send_messages(connection, expected_replies))
        try:
            while True:
                await expected_replies.acquire()
                async with asyncio.timeout(_REPLY_TIMEOUT_SECONDS):
                    reply = json.loads(await connection.recv())
                self._in_flight_messages.popleft()
                self._backoff.reset_delay()
                self.wake_event.set()
                self._on_reply(reply)
        except TimeoutError:
            self._log.warning("no reply for %g s: reconnecting", _REPLY_TIMEOUT_SECONDS)
        except ConnectionClosed as error:
            if connection.close_code == CLOSE_CODE_REPLACED:
                raise ReplacedError("another connection has taken this camera") from None
            if connection.close_code == CloseCode.MESSAGE_TOO_BIG:
                raise MocodadError(
                    "a frame exceeded the server's message size limit (close code 1009)"
                ) from None
            self._log.warning("the connection was lost (%s): reconnecting", error.rcvd or error)
        finally:
            send_task.cancel()
            await asyncio.gather(send_task, return_exceptions=True)

    async def _send_messages(
        self, connection: ClientConnection, expected_replies: asyncio.Semaphore
    ) -> NoReturn:
        for text in list(self._in_flight_messages):
            expected_replies.release()
            await connection.send(text)
        while True:
            self.wake_event.clear()
            while len(self._in_flight_messages) < MAX_IN_FLIGHT_MESSAGES and (
                message := self._get_next_message()
            ):
                text = json.dumps(
                    {"seq": next(self._sequence_numbers), **message}, separators=(",", ":")
                )
                self._in_flight_messages.append(text)
                expected_replies.release()
                await connection.send(text)
            await self.wake_event.wait()
