"""A long-lived stream to a worker, reopened whenever it breaks."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic

from draftmesh.runtime.transport import check_hello
from draftmesh.runtime.transport.inbox import Request, Response
from draftmesh.runtime.transport.interface import Caller, Connection, Method
from draftmesh.v1.common_pb2 import Hello
from gateway.routing.sequence import Sequence

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_TRIES_BEFORE_WARNING = 20
Connect = Callable[[str, Caller[Any, Any]], Connection]  # to an address


class Link(ABC, Generic[Request, Response]):
    """Messages are built when the stream can take one, so nothing queues behind a slow peer.

    `run` does all the waiting, and calls `received`, `next_request` and `disconnected`.
    """

    method: Method[Request, Response]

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
    def _expected_silence(self) -> float:
        """Seconds of silence that are expected, on top of the heartbeat timeout."""

    @abstractmethod
    def next_request(self) -> Request | None: ...

    @abstractmethod
    def _handle(self, response: Response) -> None: ...

    @abstractmethod
    def _lost(self) -> None: ...

    def tick(self, seconds: float, timeout: float) -> None:
        """Hangs up on a silent peer. Counting ticks keeps a gateway pause from timing it out."""
        self._silence += seconds * self.up
        if self._silence > timeout + self._expected_silence():
            self._hang_up()

    def received(self, response: Response) -> None:
        self._silence = self._failures = 0
        if self.up:
            self._handle(response)
            return
        check_hello(self._hello, response.hello, self.method.peer)
        self.peer_hello, self.up = response.hello, True
        self._on_change()

    def disconnected(self) -> None:
        if self.up:
            log.info("lost the %s at %s", self.method.peer, self.address)
            self.up, self._silence = False, 0
            self._lost()
            self._on_change()

    async def run(self, connect: Connect) -> None:
        """Raises DraftmeshError if the worker does not belong to this mesh."""
        caller = Caller(self.method, self._hello, self.received, self.next_request)
        while True:
            connection = connect(self.address, caller)
            self._hang_up, self._write_soon = connection.hang_up, connection.write_soon
            try:
                problem = await connection.run()
            except Exception:
                self.disconnected()
                raise
            self.disconnected()
            self._failures += bool(problem)
            if problem and self._failures == _TRIES_BEFORE_WARNING:  # as for a wrong certificate
                log.warning(
                    "cannot reach the %s at %s: %s", self.method.peer, self.address, problem
                )
            await asyncio.sleep(_RETRY_SECONDS)
