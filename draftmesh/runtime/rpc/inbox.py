"""Queues between a worker's gRPC streams and its engine thread, so no peer can block a step."""

import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

import grpc

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.rpc import OPEN_BYTES, check_hello
from draftmesh.v1.common_pb2 import Hello

_MAX_UNREAD = 1024
_MAX_UNSENT = 4096
_HEARTBEAT_SECONDS = 0.2


class Greeting(Protocol):
    @property
    def hello(self) -> Hello: ...

    def ByteSize(self) -> int: ...


Request = TypeVar("Request", bound=Greeting)
Response = TypeVar("Response")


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


class Inbox(Generic[Request, Response]):
    def __init__(self, hello: Hello, greeting: Response) -> None:
        self._hello = hello
        self._greeting = greeting
        self._queue: queue.Queue[tuple[Stream[Response], Request | None] | None] = queue.Queue(
            _MAX_UNREAD
        )

    def receive(self, timeout: float | None) -> list[tuple[Stream[Response], Request | None]]:
        """What has come, up to OPEN_BYTES, after waiting `timeout` seconds at most for the first.

        A stream's last message is None.
        """
        try:
            first = self._queue.get(timeout=timeout)
        except queue.Empty:
            return []
        rest = (self._queue.get() for _ in range(self._queue.qsize()))
        messages, size = [], 0
        for stream, request in filter(None, itertools.chain([first], rest)):
            messages.append((stream, request))
            if (size := size + (request.ByteSize() if request else 0)) >= OPEN_BYTES:
                break
        return messages

    def peek(self) -> list[Request]:
        """The requests that have come, without consuming them."""
        with self._queue.mutex:
            return [message[1] for message in self._queue.queue if message and message[1]]

    def wake(self) -> None:
        """Ends a wait in `receive`, from any thread."""
        with contextlib.suppress(queue.Full):
            self._queue.put_nowait(None)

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
        yield self._greeting
        due = 0.0
        while True:
            if heartbeat and time.monotonic() >= due:
                due = time.monotonic() + _HEARTBEAT_SECONDS
                yield heartbeat(stream)
            with contextlib.suppress(queue.Empty):
                timeout = max(0, due - time.monotonic()) if heartbeat else None
                if (response := stream.outbox.get(timeout=timeout)) is None:
                    return
                yield response

    def _read(self, requests: Iterator[Request], stream: Stream[Response]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for request in requests:
                self._queue.put((stream, request))
        stream.end()
        self._queue.put((stream, None))
