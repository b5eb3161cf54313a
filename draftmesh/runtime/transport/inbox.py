"""Queues between a worker's streams and its engine thread, so no peer can block a step."""

import contextlib
import os
import queue
import selectors
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, Self, TypeVar

from draftmesh.runtime.transport import OPEN_BYTES
from draftmesh.v1.common_pb2 import Hello

_MAX_UNREAD = 1024
_MAX_UNSENT = 4096
_HEARTBEAT_SECONDS = 0.2


class Message(Protocol):
    def __init__(self, *, hello: Hello) -> None: ...

    @classmethod
    def FromString(cls, data: bytes, /) -> Self: ...

    @property
    def hello(self) -> Hello: ...

    def ByteSize(self) -> int: ...

    def SerializeToString(self) -> bytes: ...


Request = TypeVar("Request", bound=Message)
Response = TypeVar("Response", bound=Message)
Heartbeat = Callable[["Stream[Response]"], Response]


class Stream(Generic[Response]):
    """The sending half of one gateway's stream."""

    def __init__(
        self, cancel: Callable[[], object], heartbeat: Heartbeat[Response] | None = None
    ) -> None:
        self.outbox: queue.SimpleQueue[Response | None] = queue.SimpleQueue()
        self._cancel = cancel
        self._heartbeat = heartbeat

    def send(self, response: Response) -> None:
        """Never blocks: a gateway that has stopped reading loses its stream."""
        if self.outbox.qsize() < _MAX_UNSENT:
            self.outbox.put(response)
        else:
            self._cancel()

    def end(self) -> None:
        """Closes the stream once its queued responses have been sent."""
        if self._heartbeat:  # so that the gateway can tell a drain from a crash
            self.send(self._heartbeat(self))
        self.outbox.put(None)

    def unsent(self) -> Iterator[Response]:
        """For the thread that writes: the queued responses. It sends the heartbeats meanwhile."""
        heartbeat, due = self._heartbeat, 0.0
        while True:
            if heartbeat and time.monotonic() >= due:
                due = time.monotonic() + _HEARTBEAT_SECONDS
                self.send(heartbeat(self))
            with contextlib.suppress(queue.Empty):
                timeout = max(0, due - time.monotonic()) if heartbeat else None
                if (response := self.outbox.get(timeout=timeout)) is None:
                    return
                yield response


class Inbox(Generic[Request, Response]):
    """gRPC's threads queue their requests here. Streams in frames are read by the engine itself."""

    def __init__(self) -> None:
        self._queue: queue.Queue[tuple[Stream[Response], Request | None]] = queue.Queue(_MAX_UNREAD)
        self._unread: deque[tuple[Stream[Response], Request | None]] = deque()
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._waker, False)
        self._awake = False  # `peek` has taken a wake-up that is meant for `receive`
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._woken, selectors.EVENT_READ)

    def receive(self, timeout: float | None) -> list[tuple[Stream[Response], Request | None]]:
        """What has come, up to OPEN_BYTES, after waiting `timeout` seconds at most for the first.

        A stream's last message is None.
        """
        self._collect(0 if self._unread or self._awake else timeout)
        self._awake = False
        messages, size = [], 0
        while self._unread and size < OPEN_BYTES:
            stream, request = self._unread.popleft()
            messages.append((stream, request))
            size += request.ByteSize() if request else 0
        return messages

    def peek(self) -> list[Request]:
        """The requests that have come, without consuming them."""
        self._collect(0)
        return [request for _, request in self._unread if request]

    def wake(self) -> None:
        """Ends a wait in `receive`, from any thread."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._waker, b".")

    def watch(
        self,
        peer: socket.socket,
        stream: Stream[Response],
        read: Callable[[], list[Request] | None],
    ) -> None:
        """The engine's thread calls `read` when the socket has data, and closes it on None."""
        self._selector.register(peer, selectors.EVENT_READ, (peer, stream, read))

    def put(self, stream: Stream[Response], request: Request | None) -> None:
        """From a transport's own thread. Blocks while the engine is far behind."""
        self._queue.put((stream, request))
        self.wake()

    def _collect(self, timeout: float | None) -> None:
        if len(self._unread) >= _MAX_UNREAD:
            return
        for key, _ in self._selector.select(timeout):
            if key.fd == self._woken:
                self._awake = bool(os.read(self._woken, _MAX_UNREAD))
                self._unread += [self._queue.get() for _ in range(self._queue.qsize())]
                continue
            peer, stream, read = key.data
            if (requests := read()) is None:
                self._selector.unregister(key.fd)
                peer.close()
                requests = [None]
            self._unread += [(stream, request) for request in requests]
