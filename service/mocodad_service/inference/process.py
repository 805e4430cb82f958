"""Remote procedure calls between this service's processes. Calls and results are pickled."""

import asyncio
import logging
import os
import pickle
import socket
import struct
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import cache
from typing import IO, Any

from mocodad.errors import MocodadError
from mocodad_service.logs import configure_logging
from mocodad_service.signals import register_stop_handler

STREAM_BUFFER_BYTES = 2**22

# Precedes each response. A length of 0 is a heartbeat: the call is still in progress.
_LENGTH_PREFIX = struct.Struct("<Q")
_WATCHDOG_INTERVAL_SECONDS = 0.5
# Allows for loading a model from a slow disk.
_STARTUP_TIMEOUT_SECONDS = 300.0

type TargetFactory = Callable[[Callable[[], None]], object]
"""Builds the object to call, from a function that sends a heartbeat during a long call."""


class ProcessExitedError(MocodadError):
    pass


class RpcClient:
    """A connection to a process that responds to calls in order. Calls may overlap.

    `kill_process` is called if a call is pending and no response or heartbeat comes for
    `timeout_seconds`. `exit_task` completes when the connection ends, with an error as its result.
    """

    def __init__(
        self,
        name: str,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        kill_process: Callable[[], None],
    ) -> None:
        self.timeout_seconds = _STARTUP_TIMEOUT_SECONDS
        self._name, self._reader, self._writer = name, reader, writer
        self._kill_process = kill_process
        self._pending_calls: deque[asyncio.Future[Any]] = deque()
        self._unresponsive_seconds = 0.0
        self.exit_task = asyncio.create_task(self._read_responses())

    @property
    def is_responsive(self) -> bool:
        return not self.exit_task.done() and self._unresponsive_seconds < self.timeout_seconds / 2

    async def call_method(self, method_name: str, *arguments: object) -> Any:
        if self.exit_task.done():
            raise self.exit_task.result().with_traceback(None)
        response = await self._send_call(method_name, *arguments)
        if isinstance(response, MocodadError):
            raise response
        return response

    def kill_process(self) -> None:
        with suppress(ProcessLookupError):
            self._kill_process()

    def _send_call(self, method_name: str | None, *arguments: object) -> asyncio.Future[Any]:
        if not self._writer.is_closing():
            # `dump` passes large bytes on as they are, where `dumps` would copy them.
            pickle.dump((method_name, arguments), self._writer, pickle.HIGHEST_PROTOCOL)
        future = asyncio.Future[Any]()
        self._pending_calls.append(future)
        return future

    async def _describe_exit(self) -> str:
        self._writer.close()
        return "exited"

    async def _read_responses(self) -> ProcessExitedError:
        watchdog_task = asyncio.create_task(self._run_watchdog())
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                [length] = _LENGTH_PREFIX.unpack(
                    await self._reader.readexactly(_LENGTH_PREFIX.size)
                )
                if length:
                    self._resolve_oldest_call(pickle.loads(await self._reader.readexactly(length)))
                self._unresponsive_seconds = 0
        watchdog_task.cancel()
        message = f"{self._name} {await self._describe_exit()}"
        if self._unresponsive_seconds >= self.timeout_seconds:
            message = f"{self._name} timed out after {self.timeout_seconds:g} s"
        while self._pending_calls:
            self._resolve_oldest_call(ProcessExitedError(message))
        return ProcessExitedError(message)

    async def _run_watchdog(self) -> None:
        """Kill the process when it times out.

        Time is counted in intervals, so that a stall of the server does not count as a timeout.
        """
        while self._unresponsive_seconds < self.timeout_seconds:
            await asyncio.sleep(_WATCHDOG_INTERVAL_SECONDS)
            if self._pending_calls:
                self._unresponsive_seconds += _WATCHDOG_INTERVAL_SECONDS
            else:
                self._send_call(None)  # Ping an idle process, so that a hang is detected.
        self.kill_process()

    def _resolve_oldest_call(self, response: object) -> None:
        future = self._pending_calls.popleft()
        if not future.cancelled():
            future.set_result(response)


class RpcProcess(RpcClient):
    """A child process, called through its standard input. It exits early only on failure."""

    def __init__(
        self, name: str, process: asyncio.subprocess.Process, channel: socket.socket
    ) -> None:
        assert process.stdout is not None
        assert process.stdin is not None
        super().__init__(name, process.stdout, process.stdin, process.kill)
        self.pid, self._process, self._channel = process.pid, process, channel

    async def call_with_socket(
        self, sock: socket.socket, method_name: str, *arguments: object
    ) -> Any:
        """Hand `sock` over to the child, where the method must call `receive_socket`."""
        with sock, suppress(ConnectionError):  # The call reports a child that has exited.
            socket.send_fds(self._channel, [b"\0"], [sock.fileno()])
        return await self.call_method(method_name, *arguments)

    async def _describe_exit(self) -> str:
        self._channel.close()  # This closes any sockets that the child had not received.
        return f"exited with status {await self._process.wait()}"


@asynccontextmanager
async def start_process(module: str, name: str) -> AsyncIterator[RpcProcess]:
    """Run a `module` of the service that calls `serve_parent`. `name` appears in its errors."""
    pipe, (channel, child_channel) = asyncio.subprocess.PIPE, socket.socketpair()
    channel.setblocking(False)
    with child_channel:
        descriptor = child_channel.fileno()
        # -P keeps the working directory off the import path.
        command = sys.executable, "-P", "-m", f"mocodad_service.{module}", str(descriptor)
        child = await asyncio.create_subprocess_exec(
            *command,
            stdin=pipe,
            stdout=pipe,
            limit=STREAM_BUFFER_BYTES,
            start_new_session=True,
            pass_fds=() if sys.platform == "win32" else [descriptor],
        )
    process = RpcProcess(name, child, channel)
    try:
        yield process
    finally:
        process.kill_process()  # It has no persistent state.
        await asyncio.wait([process.exit_task])


def start_model_process() -> AbstractAsyncContextManager[RpcProcess]:
    return start_process("inference.model", "model process")


@cache
def _open_channel() -> socket.socket:
    return socket.socket(fileno=int(sys.argv[1]))


def receive_socket() -> socket.socket:
    """In a child process, return the socket of the current `call_with_socket`."""
    _, [descriptor], *_ = socket.recv_fds(_open_channel(), 1, 1)
    return socket.socket(fileno=descriptor)


def serve_parent(create_target: TargetFactory) -> None:
    """Serve calls in the child process until stdin closes, so that it never outlives the server."""
    # Ignore stop signals. A supervisor may signal every process at once, while the server still
    # needs this one to complete its pending calls.
    register_stop_handler(lambda *_: None)
    configure_logging()
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Redirect stdout to stderr, so that a library's output stays off the pipe.
    serve_calls(create_target, sys.stdin.buffer, pipe)


def serve_calls(create_target: TargetFactory, reader: IO[bytes], writer: IO[bytes]) -> None:
    """Serve an `RpcClient` until it disconnects."""
    call_start_time = 0.0

    def send_payload(payload: bytes) -> None:
        writer.write(_LENGTH_PREFIX.pack(len(payload)) + payload)
        writer.flush()

    def send_heartbeat() -> None:
        if time.monotonic() > call_start_time + _WATCHDOG_INTERVAL_SECONDS:
            send_payload(b"")

    with suppress(ConnectionError, EOFError, pickle.UnpicklingError), reader, writer:
        target = create_target(send_heartbeat)
        while True:
            method_name, arguments = pickle.load(reader)
            call_start_time = time.monotonic()
            response = _dispatch_call(target, method_name, arguments)
            send_payload(pickle.dumps(response, pickle.HIGHEST_PROTOCOL))


def _dispatch_call(
    target: object, method_name: str | None, arguments: tuple[object, ...]
) -> object:
    """Return the method's result, or a `MocodadError` if it raises. None is a ping."""
    if method_name is None:
        return None
    try:
        return getattr(target, method_name)(*arguments)
    except MocodadError as error:
        return error
    except Exception as error:
        logging.exception("method call failed", extra={"method": method_name})
        return MocodadError(f"`{method_name}` failed with {type(error).__name__}: see the log")
