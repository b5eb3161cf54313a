"""A gateway's stream to a worker without gRPC, for the services that `serve` runs on one host.

The same messages go over a Unix socket, each after its length. Python's gRPC passes a message
through several threads, which on caches that a model's pass has emptied takes most of a round's
overhead. Here the engine's own thread reads and writes. The worker's greeting comes first.
"""

import logging
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

from google.protobuf.message import DecodeError

from draftmesh.config.options import InnerOptions
from draftmesh.runtime.transport.inbox import Inbox, Message, Request, Response, Stream

log = logging.getLogger(__name__)
Parsed = TypeVar("Parsed")

_LENGTH = struct.Struct("<I")
_READ_BYTES = 64 << 10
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


class _Connection(Stream[Response], Generic[Request, Response]):
    """The worker's end. Its own thread sends heartbeats, and what the socket had no room for."""

    def __init__(self, peer: socket.socket, parse: Callable[[bytes], Request]) -> None:
        super().__init__(self._hang_up)
        self._peer = peer
        self._unpacker = Unpacker(parse)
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

    def write_rest(self, heartbeat: Callable[[Stream[Response]], Response] | None) -> None:
        with suppress(OSError):  # the shutdown below tells the gateway
            for response in self.unsent(heartbeat):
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
            if data := self._peer.recv(_READ_BYTES):
                return self._unpacker.feed(data)
        self._hang_up()
        self.end()
        return None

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
def serving(
    options: InnerOptions,
    inbox: Inbox[Request, Response],
    parse: Callable[[bytes], Request],
    heartbeat: Callable[[Stream[Response]], Response] | None = None,
) -> Iterator[None]:
    """Under `serve`, takes its gateway's streams while the block runs."""
    if not options.run_dir:
        yield
        return
    path = socket_path(options.listen)
    writers: list[threading.Thread] = []

    def accept() -> None:
        for peer in _accepted(server):
            connection = _Connection[Request, Response](peer, parse)
            connection.send(inbox.greeting)
            inbox.watch(peer, connection, connection.read)
            writer = threading.Thread(target=connection.write_rest, args=(heartbeat,), daemon=True)
            writer.start()
            writers[:] = [*filter(threading.Thread.is_alive, writers), writer]

    Path(path).unlink(missing_ok=True)  # left by a killed process
    with socket.create_server(path, family=socket.AF_UNIX) as server:
        threading.Thread(target=accept, daemon=True).start()
        yield
    for writer in writers:
        writer.join(_LAST_BYTES_SECONDS)
