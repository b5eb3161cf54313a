"""Queues between a worker's streams and its engine thread, so no peer can block a step."""

import contextlib
import os
import queue
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

import grpc

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.transport import OPEN_BYTES, check_hello
from draftmesh.v1.common_pb2 import Hello

_MAX_UNREAD = 1024
_MAX_UNSENT = 4096
_HEARTBEAT_SECONDS = 0.2


class Message(Protocol):
    @property
    def hello(self) -> Hello: ...

    def ByteSize(self) -> int: ...

    def SerializeToString(self) -> bytes: ...


Request = TypeVar("Request", bound=Message)
Response = TypeVar("Response", bound=Message)


class Stream(Generic[Response]):
    """The sending half of one gateway's stream."""

    def __init__(self, cancel: Callable[[], object]) -> None:
        self.outbox: queue.SimpleQueue[Response | None] = queue.SimpleQueue()
        self._cancel = cancel

    def send(self, response: Response) -> None:
        """Never blocks: a gateway that has stopped reading loses its stream."""
        if self.outbox.qsize() < _MAX_UNSENT:
            self.outbox.put(response)
        else:
            self._cancel()

    def end(self) -> None:
        """Closes the stream once its queued responses have been sent."""
        self.outbox.put(None)

    def unsent(
        self, heartbeat: "Callable[[Stream[Response]], Response] | None"
    ) -> Iterator[Response]:
        """For the thread that writes: the queued responses. It sends the heartbeats meanwhile."""
        due = 0.0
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

    def __init__(self, hello: Hello, greeting: Response) -> None:
        self._hello = hello
        self.greeting = greeting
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

    def handle(
        self,
        requests: Iterator[Request],
        context: grpc.ServicerContext,
        heartbeat: Callable[[Stream[Response]], Response] | None = None,
    ) -> Iterator[Response]:
        """The body of the streaming method."""
        first = next(requests, None)
        if first is None:
            return
        try:
            check_hello(self._hello, first.hello, "gateway")
        except DraftmeshError as error:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        stream: Stream[Response] = Stream(context.cancel)
        threading.Thread(target=self._read, args=(requests, stream), daemon=True).start()
        yield self.greeting
        yield from stream.unsent(heartbeat)

    def _read(self, requests: Iterator[Request], stream: Stream[Response]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for request in requests:
                self._queue.put((stream, request))
                self.wake()
        stream.end()
        self._queue.put((stream, None))
        self.wake()

    def _collect(self, timeout: float | None) -> None:
        if len(self._unread) >= _MAX_UNREAD:
            return
        for key, _ in self._selector.select(timeout):
            if key.fd == self._woken:
                self._awake = bool(os.read(self._woken, _MAX_UNREAD))
                continue
            peer, stream, read = key.data
            if (requests := read()) is None:
                self._selector.unregister(key.fd)
                peer.close()
                requests = [None]
            self._unread += [(stream, request) for request in requests]
        self._unread += [self._queue.get() for _ in range(self._queue.qsize())]
