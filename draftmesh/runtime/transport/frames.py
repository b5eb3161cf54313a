"""A gateway's stream to a worker without gRPC, for the services that `serve` runs on one host.

The same messages go over a Unix socket, each after its length. Python's gRPC passes a message
through several threads, which on caches that a model's pass has emptied takes most of a round's
overhead. Here the engine's own thread reads and writes. The worker's greeting comes first.
"""

import asyncio
import logging
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar, cast

from google.protobuf.message import DecodeError

from draftmesh.runtime.transport.inbox import Message, Request, Response, Stream
from draftmesh.runtime.transport.interface import Caller, Worker

log = logging.getLogger(__name__)
Parsed = TypeVar("Parsed")

_LENGTH = struct.Struct("<I")
_READ_BYTES = 64 << 10
# A step reads the rest of a long message for this long, since the drafts behind it wait too.
_LONG_READ_SECONDS = 0.01
_ACCEPT_RETRY_SECONDS = 1
_LAST_BYTES_SECONDS = 1  # for the gateway to read the final responses after a drain


def socket_path(address: str) -> str:
    """Beside the worker's gRPC socket."""
    return address.removeprefix("unix:") + ".pipe"


def pack(message: Message) -> bytes:
    data = message.SerializeToString()
    return _LENGTH.pack(len(data)) + data


class Unpacker(Generic[Parsed]):
    def __init__(self, parse: Callable[[bytes], Parsed]) -> None:
        self._parse = parse
        self._unread = bytearray()

    @property
    def in_long_message(self) -> bool:
        return len(self._unread) >= _READ_BYTES

    def feed(self, data: bytes) -> list[Parsed]:
        """The messages that `data` completes. Raises DecodeError."""
        unread, messages = self._unread, []
        unread += data
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if end > len(unread):
                break
            messages.append(self._parse(bytes(unread[_LENGTH.size : end])))
            del unread[:end]
        return messages


class _FramedStream(Stream[Response], Generic[Request, Response]):
    """The worker's end. Its own thread sends heartbeats, and what the socket had no room for."""

    def __init__(self, peer: socket.socket, worker: Worker[Request, Response]) -> None:
        super().__init__(self._hang_up, worker.heartbeat)
        self._peer = peer
        self._unpacker = Unpacker(worker.method.request.FromString)
        self._lock = threading.Lock()
        self._queued = 0  # responses that the thread has yet to finish
        self._sent = 0  # bytes of the first of them

    def send(self, response: Response) -> None:
        with self._lock, suppress(OSError):  # `read` sees that the gateway is gone
            if not self._queued:
                data, self._sent = pack(response), 0
                with suppress(BlockingIOError):
                    self._sent = self._peer.send(data, socket.MSG_DONTWAIT)
                if self._sent == len(data):
                    return
            self._queued += 1
            super().send(response)

    def write_rest(self) -> None:
        with suppress(OSError):  # the shutdown below tells the gateway
            for response in self.unsent():
                self._peer.sendall(pack(response)[self._sent :])
                with self._lock:
                    self._queued, self._sent = self._queued - 1, 0
        with suppress(OSError, ValueError):  # the socket has been closed
            # A write to a closed socket would make the gateway drop what it has not read yet.
            self._peer.shutdown(socket.SHUT_WR)
            hang_up = select.poll()
            hang_up.register(self._peer, select.POLLHUP)
            hang_up.poll(1000 * _LAST_BYTES_SECONDS)

    def read(self) -> list[Request] | None:
        """None once the stream has ended."""
        with suppress(OSError, DecodeError):
            deadline = time.monotonic() + _LONG_READ_SECONDS
            while data := self._peer.recv(_READ_BYTES):
                requests = self._unpacker.feed(data)
                if requests or not (self._unpacker.in_long_message and self._readable(deadline)):
                    return requests
        self._hang_up()
        self.end()
        return None

    def _readable(self, deadline: float) -> bool:
        waiting, seconds = select.poll(), deadline - time.monotonic()
        waiting.register(self._peer, select.POLLIN)
        return seconds > 0 and bool(waiting.poll(1000 * seconds))

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._peer.shutdown(socket.SHUT_RDWR)


def _accepted(server: socket.socket) -> Iterator[socket.socket]:
    """Until the server is closed. An error, such as too many open files, may pass."""
    while True:
        try:
            yield server.accept()[0]
        except OSError as error:
            if server.fileno() < 0:
                return
            log.warning("cannot take a gateway's stream: %s; trying again", error.strerror)
            time.sleep(_ACCEPT_RETRY_SECONDS)


@contextmanager
def accepting(address: str, worker: Worker[Request, Response]) -> Iterator[None]:
    path = socket_path(address)
    writers: list[threading.Thread] = []

    def accept() -> None:
        for peer in _accepted(server):
            stream = _FramedStream(peer, worker)
            stream.send(worker.method.response(hello=worker.hello))
            worker.streams.add(stream)
            worker.inbox.watch(peer, stream, stream.read)
            writer = threading.Thread(target=stream.write_rest, daemon=True)
            writer.start()
            writers[:] = [*filter(threading.Thread.is_alive, writers), writer]

    Path(path).unlink(missing_ok=True)  # left by a killed process
    with socket.create_server(path, family=socket.AF_UNIX) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield
    for writer in writers:
        writer.join(_LAST_BYTES_SECONDS)


class FramedConnection(asyncio.Protocol, Generic[Request, Response]):
    """The gateway's end. It relays from callbacks, since waking a task would delay every round."""

    def __init__(self, address: str, caller: Caller[Request, Response]) -> None:
        self._path = socket_path(address)
        self._caller = caller
        self._loop = asyncio.get_running_loop()
        self._ended = self._loop.create_future()  # has the error, if the caller raised one
        self._unpacker = Unpacker(caller.method.response.FromString)
        self._transport: asyncio.Transport | None = None
        self._due = self._full = False

    async def run(self) -> str | None:
        try:
            await self._loop.create_unix_connection(lambda: self, self._path)
        except (ConnectionError, FileNotFoundError):
            return None
        except OSError as error:
            return error.strerror
        try:
            await self._ended
        finally:
            self.hang_up()
        return None

    def write_soon(self) -> None:
        """What else comes in this turn of the event loop joins the same message."""
        if not self._due:
            self._due = True
            self._loop.call_soon(self._write)

    def hang_up(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if not self._ended.done():
            self._ended.set_result(None)

    def data_received(self, data: bytes) -> None:
        try:
            for response in self._unpacker.feed(data):
                self._caller.received(response)
        except Exception as error:
            self._fail(error)

    def pause_writing(self) -> None:
        self._full = True

    def resume_writing(self) -> None:
        self._full = False
        self.write_soon()

    def _write(self) -> None:
        self._due, transport = False, self._transport
        if transport is None or transport.is_closing() or self._full:
            return
        try:
            if (request := self._caller.next_request()) is not None:
                transport.write(pack(request))
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        """Has `run` raise it. The event loop would only log it."""
        self._ended.set_exception(error)
        self.hang_up()
