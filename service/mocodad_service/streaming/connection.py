"""A camera's websocket, which queues messages for the engine and sends the engine's replies."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets import Frame, ServerProtocol, State
from websockets.frames import DATA_OPCODES, apply_mask  # type: ignore[attr-defined]

from mocodad_service.metrics import Metrics
from mocodad_service.protocol.framing import FrameSplitter, encode_text_frame
from mocodad_service.protocol.limits import (
    CLOSE_CODE_IDLE,
    CLOSE_CODE_RESTARTING,
    MAX_IN_FLIGHT_MESSAGES,
    MAX_MESSAGE_BYTES,
)
from mocodad_service.protocol.messages import StreamOptions
from mocodad_service.store.sessions import SESSION_SECONDS
from mocodad_service.streaming.ownership import get_monotonic_ms

_CLOSE_TIMEOUT_SECONDS = 1


class HandshakeProtocol(WebSocketsSansIOProtocol):
    """uvicorn's websocket protocol, which a route can find as `websocket.state.protocol`."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.app_state = {**self.app_state, "protocol": self}


class Connection(asyncio.Protocol):
    """One websocket's messages and replies.

    It takes the socket over after the handshake. Through ASGI, each message would wake two tasks.

    Attributes:
        pending_messages: Those that have no reply yet, each with its arrival time.
        warnings: They are added to the next reply.
        malformed_count: The malformed messages before the first valid one.
    """

    def __init__(
        self, options: StreamOptions, metrics: Metrics, on_pending: Callable[[Connection], None]
    ) -> None:
        """`on_pending` is called when there may be messages to process."""
        self.options, self.connect_time_ms = options, get_monotonic_ms()
        self.pending_messages: deque[tuple[float, bytes]] = deque()
        self.warnings: list[str] = []
        self.malformed_count = 0
        self._metrics, self._on_pending = metrics, on_pending
        self._codec = ServerProtocol(state=State.OPEN, max_size=MAX_MESSAGE_BYTES)
        self._splitter, self._fragments = FrameSplitter(MAX_MESSAGE_BYTES), list[bytes]()
        self.pending_size = 0
        self.is_open, self._is_writable, self._is_draining = False, True, False
        self._last_reply_time = time.monotonic()
        self._closing_event, self._closed_event = asyncio.Event(), asyncio.Event()

    @property
    def is_ready(self) -> bool:
        """Whether messages are pending, and the socket is open and has room for their replies."""
        return bool(self.pending_messages) and self._is_writable and self.is_open

    async def run(self, websocket: WebSocket) -> None:
        self._handshake_protocol: Any = websocket.state.protocol
        with suppress(WebSocketDisconnect):
            await websocket.accept()
        transport: asyncio.Transport = self._handshake_protocol.transport
        if transport.is_closing():
            return
        self._transport, self.is_open = transport, True
        transport.set_protocol(self)
        if self._is_draining:
            self.request_drain()
        while self.is_open:
            remaining_seconds = self._last_reply_time + SESSION_SECONDS - time.monotonic()
            if remaining_seconds <= 0:
                reason = f"no message received, or no reply read, for {SESSION_SECONDS} s"
                self.close(CLOSE_CODE_IDLE, f"idle timeout: {reason}")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing_event.wait(), remaining_seconds)
        with suppress(TimeoutError):  # The client may have stopped reading.
            await asyncio.wait_for(self._closed_event.wait(), _CLOSE_TIMEOUT_SECONDS)
        transport.abort()

    def data_received(self, data: bytes) -> None:
        for frame in self._splitter.split_frames(data):
            mask, is_open = frame.mask, self._codec.state is State.OPEN
            if (
                frame.is_whole_message
                and mask
                and frame.payload
                and not self._fragments
                and is_open
            ):
                self._enqueue_message(apply_mask(frame.payload, mask))
            else:
                self._decode_frame(frame.header + frame.payload)
        self._update_flow()
        self._on_pending(self)

    def _decode_frame(self, data: bytes) -> None:
        self._codec.receive_data(data)
        for frame in self._codec.events_received():
            if isinstance(frame, Frame) and frame.opcode in DATA_OPCODES:
                # An empty fragment adds no entry, so a stream of them takes no memory.
                self._fragments += [bytes(frame.data)] if frame.data or not self._fragments else []
                if frame.fin:
                    self._enqueue_message(b"".join(self._fragments))
                    self._fragments.clear()
        self._flush_codec()

    def _enqueue_message(self, content: bytes) -> None:
        if self.is_open and not self._is_draining:
            self.pending_messages.append((time.monotonic(), content))
            self.pending_size += len(content)

    def send_replies(self, replies: list[bytes]) -> None:
        """Send the replies to the oldest pending messages, in order."""
        if not self.is_open or self._transport.is_closing():
            return
        self._transport.write(b"".join(map(encode_text_frame, replies)))
        self._last_reply_time = now = time.monotonic()
        for _ in replies:
            arrival_time, content = self.pending_messages.popleft()
            self.pending_size -= len(content)
            self._metrics.frame_latency.observe(now - arrival_time)
        self._update_flow()
        if self.pending_messages:
            asyncio.get_running_loop().call_soon(self._on_pending, self)
        elif self._is_draining:
            self.request_drain()

    def _flush_codec(self) -> None:
        if not self._transport.is_closing():
            for chunk in self._codec.data_to_send():
                if chunk:
                    self._transport.write(chunk)
                else:
                    self._transport.write_eof()
        if self._codec.state is not State.OPEN or self._codec.parser_exc:
            self._stop_serving()

    def _update_flow(self) -> None:
        """Read from the socket only while the queue has room."""
        is_full = (
            len(self.pending_messages) >= MAX_IN_FLIGHT_MESSAGES
            or self.pending_size >= MAX_MESSAGE_BYTES
            or not self._is_writable
        )
        if is_full and self.is_open:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    def _stop_serving(self) -> None:
        self.is_open = False
        self._closing_event.set()

    def close(self, code: int, reason: str) -> None:
        if self.is_open:
            self._codec.send_close(code, reason)
            self._flush_codec()
            self._update_flow()

    def request_drain(self) -> None:
        """Stop receiving, send the replies to the pending messages, and then close."""
        self._is_draining = True
        if not self.pending_messages:
            self.close(CLOSE_CODE_RESTARTING, "server shutting down: reconnect")

    def pause_writing(self) -> None:
        self._is_writable = False

    def resume_writing(self) -> None:
        self._is_writable = True
        self._update_flow()
        self._on_pending(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_serving()
        self._closed_event.set()
        self._handshake_protocol.connection_lost(exc)
