"""Node 0's side: admits the other nodes, sends them its calls, and ends when one is lost."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

import grpc
from torch import distributed

from draftmesh.config.options import VerifierOptions
from draftmesh.errors import DraftmeshError
from draftmesh.runtime import host, process
from draftmesh.runtime.transport import SERVER_OPTIONS, join_address
from draftmesh.runtime.transport.network import Network
from draftmesh.v1 import nodes_pb2_grpc
from draftmesh.v1.nodes_pb2 import Attached, FollowRequest, FollowResponse, Join
from verifier_svc.distributed import protocol
from verifier_svc.distributed.ranks import Call

log = logging.getLogger(__name__)

_REMINDER_SECONDS = 30
_FAREWELL_SECONDS = 2


@dataclass
class _Node:
    outbox: SimpleQueue[FollowResponse | None] = field(default_factory=SimpleQueue)
    attached: Future[Attached] = field(default_factory=Future)


class Followers(nodes_pb2_grpc.NodeServiceServicer):
    """The nodes after the first. With --nnodes 1 there are none."""

    def __init__(self) -> None:
        self.store_address: str | None = None
        self.draining_since: float | None = None  # when one of them was told to stop
        self._count = 0
        self._settings: dict[str, str] = {}
        self._nodes: dict[int, _Node] = {}
        self._joined = threading.Condition()
        self._leaving = False

    @contextmanager
    def gathered(self, options: VerifierOptions) -> Iterator[None]:
        """Waits until all have joined. They end when the block does."""
        if options.nnodes == 1:
            yield
            return
        self._count, self._settings = options.nnodes - 1, protocol.settings(options)
        address = host.own_address(options.master_addr)
        listener = host.listen(address, 0, "--master-port")
        port = listener.getsockname()[1]
        self._store = distributed.TCPStore(  # type: ignore[attr-defined]
            address,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        self.store_address = join_address(address, port)
        threads = ThreadPoolExecutor(2 * options.nnodes)
        server = grpc.server(threads, options=protocol.impatient(SERVER_OPTIONS))
        nodes_pb2_grpc.add_NodeServiceServicer_to_server(self, server)
        Network(options.mesh_tls_dir).listen(server, join_address(address, options.master_port))
        server.start()
        try:
            self._await_all()
            self._send(FollowResponse(store_address=self.store_address))
            yield
            self._leaving = True
            self._send(None)
            server.stop(_FAREWELL_SECONDS).wait()
        finally:
            self._leaving = True
            server.stop(None).wait()

    def tell(self, call: Call) -> None:
        if self._nodes:
            self._send(FollowResponse(call=protocol.encode(call)))

    def attach(self, fingerprint: str) -> list[Attached]:
        """Has each attach to its pools. In the order of their ranks."""
        self._send(FollowResponse(attach=True))
        replies = [node.attached.result() for _, node in sorted(self._nodes.items())]
        for rank, reply in enumerate(replies, 1):
            if reply.model_fingerprint != fingerprint:
                raise DraftmeshError(
                    f"node {rank} computes differently from node 0; give all nodes the same "
                    "config.json, --max-model-len, --device and --kernels (not auto, if their "
                    "processors differ)"
                )
        return replies

    def Follow(
        self, request_iterator: Iterator[FollowRequest], context: grpc.ServicerContext
    ) -> Iterator[FollowResponse]:
        join, node = next(request_iterator, FollowRequest()).join, _Node()
        with self._joined:
            if problem := self._objection(join):
                log.warning("refused a node: %s", problem)
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, problem)
            self._nodes[join.node_rank] = node
            self._joined.notify()
        listening = (join.node_rank, node, request_iterator)
        threading.Thread(target=self._listen, args=listening, daemon=True).start()
        while (response := node.outbox.get()) is not None:
            yield response

    def _objection(self, join: Join) -> str | None:
        for name, ours in self._settings.items():
            if (theirs := join.settings.get(name, "none")[:100]) != ours:
                return f"the nodes differ in {name}: {theirs!r} here, and {ours!r} on node 0"
        if join.node_rank in self._nodes or not 1 <= join.node_rank <= self._count:
            return f"--node-rank {join.node_rank} is taken; give each node its own"
        return None

    def _await_all(self) -> None:
        with self._joined:
            while not self._joined.wait_for(
                lambda: len(self._nodes) == self._count, _REMINDER_SECONDS
            ):
                absent = [str(n) for n in range(1, self._count + 1) if n not in self._nodes]
                log.warning("waiting for --node-rank %s", ", ".join(absent))

    def _listen(self, rank: int, node: _Node, requests: Iterator[FollowRequest]) -> None:
        with suppress(grpc.RpcError):
            for request in requests:
                if request.draining:
                    self.draining_since = self.draining_since or time.monotonic()
                else:
                    node.attached.set_result(request.attached)
        if not self._leaving:
            process.abort(f"lost node {rank}; restart the verifier on every node")

    def _send(self, response: FollowResponse | None) -> None:
        for node in self._nodes.values():
            node.outbox.put(response)
