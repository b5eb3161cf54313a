"""Node 0's side: admits the other nodes, sends them its calls, and ends when one is lost."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch import distributed

from draftmesh.config.options import VerifierOptions
from draftmesh.errors import DraftmeshError
from draftmesh.runtime import host
from draftmesh.runtime.transport import join_address
from draftmesh.runtime.transport.network import Network
from draftmesh.v1.nodes_pb2 import Attached, FollowResponse
from verifier_svc.distributed import protocol
from verifier_svc.distributed.channel import Channel

log = logging.getLogger(__name__)

_REMINDER_SECONDS = 30


class Followers(Channel):
    """The nodes after the first. With --nnodes 1 there are none."""

    def __init__(self) -> None:
        super().__init__("node")
        self.store_address: str | None = None

    @contextmanager
    def gathered(self, options: VerifierOptions) -> Iterator[None]:
        """Waits until all have joined. They end when the block does."""
        if options.nnodes == 1:
            yield
            return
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
        network, master = Network(options.mesh_tls_dir), join_address(address, options.master_port)
        with self.serving(network, master, range(1, options.nnodes), protocol.settings(options)):
            for rank, node in self.followers.items():
                while not node.joined.wait(_REMINDER_SECONDS):
                    log.warning("waiting for --node-rank %d", rank)
            self.send(FollowResponse(store_address=self.store_address))
            yield

    def tell(self, call: bytes) -> None:
        self.send(FollowResponse(call=call))

    def start_attaching(self) -> None:
        """Has each attach to its pools."""
        self.send(FollowResponse(attach=True))

    def attached(self, fingerprint: str) -> list[Attached]:
        """Waits for them. In the order of their ranks."""
        replies = [node.attached.result() for node in self.followers.values()]
        for rank, reply in enumerate(replies, 1):
            if reply.block_fingerprint != fingerprint:
                raise DraftmeshError(
                    f"node {rank} computes differently from node 0; give all nodes the same "
                    "config.json, head, --max-model-len, --device and --exact"
                )
        return replies
