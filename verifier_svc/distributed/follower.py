"""A node after the first: it holds its host's pools, and its ranks repeat node 0's calls."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from queue import SimpleQueue

import grpc

from draftmesh.config.options import VerifierOptions
from draftmesh.runtime import process
from draftmesh.runtime.transport import PEER_OPTIONS, join_address
from draftmesh.runtime.transport.health import Health
from draftmesh.runtime.transport.network import Network
from draftmesh.runtime.transport.server import serving
from draftmesh.v1.nodes_pb2 import Attached, FollowRequest, FollowResponse, Join
from draftmesh.v1.nodes_pb2_grpc import NodeServiceStub
from verifier_svc.distributed import pools, protocol
from verifier_svc.distributed.ranks import loading

log = logging.getLogger(__name__)


def run(options: VerifierOptions) -> None:
    address = join_address(options.master_addr, options.master_port)
    outbox: SimpleQueue[FollowRequest] = SimpleQueue()
    join = Join(node_rank=options.node_rank, settings=protocol.settings(options))
    outbox.put(FollowRequest(join=join))
    channel = Network(options.mesh_tls_dir).channel(address, protocol.impatient(PEER_OPTIONS))
    log.warning("joining node 0 at %s", address)
    stream = NodeServiceStub(channel).Follow(iter(outbox.get, None), wait_for_ready=True)

    # gRPC sees the stream fail only while it is read, and this thread may be in a collective.
    inbox: SimpleQueue[FollowResponse | None] = SimpleQueue()

    def receive() -> None:
        try:
            for response in stream:
                inbox.put(response)
        except grpc.RpcError as error:
            refused = error.code() == grpc.StatusCode.FAILED_PRECONDITION
            lost = "lost node 0; restart the verifier on every node"
            process.abort(error.details() if refused else lost)
        inbox.put(None)

    threading.Thread(target=receive, daemon=True).start()
    responses = iter(inbox.get, None)
    with loading(options, next(responses).store_address) as ranks, ExitStack() as stack:
        for response in responses:
            if not response.attach:
                ranks.repeat(protocol.decode(response.call))
                continue
            attached = [each.attached for each in pools.attach(options, ranks, stack)]
            reply = Attached(model_fingerprint=ranks.target.fingerprint, pools=attached)
            outbox.put(FollowRequest(attached=reply))
            reporting = (process.catch_sigterm(), outbox)
            threading.Thread(target=_report_sigterm, args=reporting, daemon=True).start()
            stack.enter_context(serving(options, lambda server: None, Health()))


def _report_sigterm(
    terminated: Callable[[], float | None], outbox: SimpleQueue[FollowRequest]
) -> None:
    """Node 0 then drains, and ends the stream."""
    while not terminated():
        time.sleep(0.1)
    outbox.put(FollowRequest(draining=True))
