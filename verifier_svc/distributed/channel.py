"""The stream that carries rank 0's calls: to the other nodes, and on each host to its ranks."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NoReturn

import grpc

from draftmesh.runtime import process
from draftmesh.runtime.transport import PEER_OPTIONS, SERVER_OPTIONS
from draftmesh.runtime.transport.network import Network
from draftmesh.v1 import nodes_pb2_grpc
from draftmesh.v1.nodes_pb2 import Attached, FollowRequest, FollowResponse, Join

log = logging.getLogger(__name__)

_FAREWELL_SECONDS = 2
# A collective would wait half an hour for a host that has vanished. This finds out in 10 s.
_KEEPALIVE = {
    "grpc.keepalive_time_ms": 2000,
    "grpc.keepalive_timeout_ms": 8000,
    "grpc.http2.ping_timeout_ms": 8000,
    "grpc.http2.min_ping_interval_without_data_ms": 1000,
}


@dataclass
class Follower:
    joined: threading.Event = field(default_factory=threading.Event)
    outbox: SimpleQueue[FollowResponse | None] = field(default_factory=SimpleQueue)
    attached: Future[Attached] = field(default_factory=Future)


class Channel(nodes_pb2_grpc.NodeServiceServicer):
    """The leader's end. If a follower is lost, this process ends."""

    def __init__(self, kind: str) -> None:
        self.followers: dict[int, Follower] = {}  # by node rank, or by rank
        self.draining_since: float | None = None  # when one of them was told to stop
        self._kind = kind  # "node" or "rank"
        self._settings: dict[str, str] = {}
        self._lock = threading.Lock()
        self._leaving = False

    @contextmanager
    def serving(
        self, network: Network, address: str, ranks: range, settings: dict[str, str]
    ) -> Iterator[None]:
        """Admits the followers that have these settings. Their streams end when the block does."""
        self.followers, self._settings = {rank: Follower() for rank in ranks}, settings
        options = [*(dict(SERVER_OPTIONS) | _KEEPALIVE).items()]
        server = grpc.server(ThreadPoolExecutor(2 * len(ranks) + 2), options=options)
        nodes_pb2_grpc.add_NodeServiceServicer_to_server(self, server)
        network.listen(server, address)
        server.start()
        try:
            yield
            self._leaving = True
            self.send(None)
            server.stop(_FAREWELL_SECONDS).wait()
        finally:
            self._leaving = True
            server.stop(None).wait()

    def send(self, response: FollowResponse | None) -> None:
        """To all. One that has yet to join gets it then."""
        for follower in self.followers.values():
            follower.outbox.put(response)

    def lost(self, rank: int, reason: str = "") -> None:
        with self._lock:  # so that only the first reason is reported
            if not self._leaving:
                where = " on every node" if self._kind == "node" else ""
                process.abort(reason or f"lost {self._kind} {rank}; restart the verifier{where}")

    def Follow(
        self, request_iterator: Iterator[FollowRequest], context: grpc.ServicerContext
    ) -> Iterator[FollowResponse]:
        join = next(request_iterator, FollowRequest()).join
        with self._lock:
            if problem := self._objection(join):
                log.warning("refused a %s: %s", self._kind, problem)
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
            self.followers[join.rank].joined.set()
        threading.Thread(target=self._read, args=(join.rank, request_iterator), daemon=True).start()
        yield from iter(self.followers[join.rank].outbox.get, None)

    def _objection(self, join: Join) -> str | None:
        for name, ours in self._settings.items():
            if (theirs := join.settings.get(name, "none")[:100]) != ours:
                return f"the nodes differ in {name}: {theirs!r} here, and {ours!r} on node 0"
        if join.rank not in self.followers or self.followers[join.rank].joined.is_set():
            return f"--node-rank {join.rank} is taken; give each node its own"
        return None

    def _read(self, rank: int, requests: Iterator[FollowRequest]) -> None:
        with suppress(grpc.RpcError):
            for request in requests:
                if request.draining:
                    self.draining_since = self.draining_since or time.monotonic()
                elif request.failure:
                    self.lost(rank, request.failure)
                else:
                    self.followers[rank].attached.set_result(request.attached)
        self.lost(rank)


def follow(
    network: Network, address: str, join: Join, on_lost: Callable[[str], NoReturn]
) -> tuple[Callable[[FollowRequest], None], Iterator[FollowResponse]]:
    """A follower's end: a function that sends to the leader, and what the leader sends."""
    outbox: SimpleQueue[FollowRequest] = SimpleQueue()
    inbox: SimpleQueue[FollowResponse | None] = SimpleQueue()
    outbox.put(FollowRequest(join=join))

    # gRPC sees the stream fail only while it is read, and the main thread may be in a collective.
    def read() -> None:
        channel = network.channel(address, [*(dict(PEER_OPTIONS) | _KEEPALIVE).items()])
        stub = nodes_pb2_grpc.NodeServiceStub(channel)
        try:
            for response in stub.Follow(iter(outbox.get, None), wait_for_ready=True):
                inbox.put(response)
        except grpc.RpcError as error:
            refused = error.code() == grpc.StatusCode.FAILED_PRECONDITION
            lost = "lost node 0; restart the verifier on every node"
            on_lost(str(error.details()) if refused else lost)
        inbox.put(None)

    threading.Thread(target=read, daemon=True).start()
    return outbox.put, iter(inbox.get, None)
