"""A long-lived stream to a worker, reopened whenever it breaks."""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic

import grpc

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.transport import check_hello
from draftmesh.runtime.transport.frames import socket_path
from draftmesh.runtime.transport.inbox import Request, Response
from draftmesh.runtime.transport.network import Network
from draftmesh.v1.common_pb2 import Hello
from gateway.routing.framed import FramedStream
from gateway.routing.sequence import Sequence

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_TRIES_BEFORE_WARNING = 20
_NOT_STARTED = ("Connection refused", "No such file")


class Link(ABC, Generic[Request, Response]):
    """Messages are built when the stream can take one, so nothing queues behind a slow peer.

    `run` does all the waiting, and calls `received`, `next_request` and `disconnected`.
    """

    peer: str

    def __init__(self, address: str, hello: Hello, on_change: Callable[[], None]) -> None:
        self.address = address
        self.up = False
        self.peer_hello = Hello()
        self.sequences: dict[int, Sequence] = {}  # assigned to it; the relay keeps this
        self._hello = hello
        self._on_change = on_change
        self._write_soon: Callable[[], None] = lambda: None
        self._hang_up: Callable[[], object] = lambda: None
        self._silence = 0.0
        self._failures = 0  # consecutive connection errors, other than "not started"

    @property
    def ready(self) -> bool:
        """Whether it accepts new sequences."""
        return self.up

    @property
    def load(self) -> int:
        return len(self.sequences)

    @property
    def full(self) -> bool:
        return 0 < self.peer_hello.max_num_seqs <= self.load

    @abstractmethod
    def _may_be_silent(self) -> float:
        """Seconds of silence that are expected, on top of the heartbeat timeout."""

    @abstractmethod
    def next_request(self) -> Request | None: ...

    @abstractmethod
    def _call(
        self, channel: grpc.aio.Channel
    ) -> "grpc.aio.StreamStreamCall[Request, Response]": ...

    @abstractmethod
    def _parse(self, data: bytes) -> Response: ...

    @abstractmethod
    def _greeting(self, hello: Hello) -> Request: ...

    @abstractmethod
    def _handle(self, response: Response) -> None: ...

    @abstractmethod
    def _lost(self) -> None: ...

    def tick(self, seconds: float, timeout: float) -> None:
        """Hangs up on a silent peer. Counting ticks keeps a gateway pause from timing it out."""
        self._silence += seconds * self.up
        if self._silence > timeout + self._may_be_silent():
            self._hang_up()

    def received(self, response: Response) -> None:
        self._silence = self._failures = 0
        if self.up:
            self._handle(response)
            return
        check_hello(self._hello, response.hello, self.peer)
        self.peer_hello, self.up = response.hello, True
        self._on_change()

    def disconnected(self) -> None:
        if self.up:
            log.info("lost the %s at %s", self.peer, self.address)
            self.up, self._silence = False, 0
            self._lost()
            self._on_change()

    async def run(self, network: Network) -> None:
        """Raises DraftmeshError if the worker does not belong to this mesh."""
        async with network.aio_channel(self.address) as channel:  # it connects at its first call
            while True:
                try:
                    await (self._in_frames() if network.frames else self._over_grpc(channel))
                except Exception:
                    self.disconnected()
                    raise
                self.disconnected()
                await asyncio.sleep(_RETRY_SECONDS)

    async def _in_frames(self) -> None:
        stream = FramedStream(self._parse, self.received, self.next_request)
        self._hang_up, self._write_soon = stream.hang_up, stream.write_soon
        loop = asyncio.get_running_loop()
        try:
            with contextlib.suppress(ConnectionError, FileNotFoundError):  # it is not listening yet
                await loop.create_unix_connection(lambda: stream, socket_path(self.address))
                await stream.ended
        finally:
            stream.hang_up()

    async def _over_grpc(self, channel: grpc.aio.Channel) -> None:
        call = self._call(channel)
        tasks = [asyncio.create_task(work(call)) for work in (self._read, self._write)]
        self._hang_up = tasks[0].cancel
        try:
            await asyncio.wait(tasks[:1])
        finally:
            call.cancel()
            for task in tasks:
                task.cancel()
        if not tasks[0].cancelled():
            tasks[0].result()

    async def _read(self, call: "grpc.aio.StreamStreamCall[Request, Response]") -> None:
        try:
            async for response in call:
                if response is None:  # how grpc.aio reports one that it cannot parse
                    return
                self.received(response)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise DraftmeshError(f"the {self.peer} refused: {error.details()}") from None
            self._failures += not any(cause in str(error.details()) for cause in _NOT_STARTED)
            if self._failures == _TRIES_BEFORE_WARNING:  # as when the certificates do not match
                log.warning(
                    "cannot reach the %s at %s: %s", self.peer, self.address, error.details()
                )
                self._failures += 1

    async def _write(self, call: "grpc.aio.StreamStreamCall[Request, Response]") -> None:
        has_news = asyncio.Event()
        self._write_soon = has_news.set
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reader sees why
            await call.write(self._greeting(self._hello))
            while True:
                await has_news.wait()
                has_news.clear()
                if (request := self.next_request()) is not None:
                    await call.write(request)
