"""A node after the first: it holds its host's pools, and its ranks repeat node 0's calls."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from draftmesh.config.options import VerifierOptions
from draftmesh.runtime import process
from draftmesh.runtime.transport import join_address
from draftmesh.runtime.transport.health import Health
from draftmesh.runtime.transport.network import Network
from draftmesh.runtime.transport.server import serving
from draftmesh.v1.nodes_pb2 import Attached, FollowRequest, Join
from verifier_svc.distributed import pools, protocol
from verifier_svc.distributed.channel import follow
from verifier_svc.distributed.ranks import loading

log = logging.getLogger(__name__)


def run(options: VerifierOptions) -> None:
    address = join_address(options.master_addr, options.master_port)
    join = Join(rank=options.node_rank, settings=protocol.settings(options))
    log.warning("joining node 0 at %s", address)
    send, responses = follow(Network(options.mesh_tls_dir), address, join, process.abort)
    with loading(options, next(responses).store_address) as ranks, ExitStack() as stack:
        for response in responses:
            if not response.attach:
                ranks.repeat(response.call)
                continue
            attached = [each.attached for each in pools.attach(options, ranks, stack)]
            reply = Attached(block_fingerprint=ranks.target.block_fingerprint, pools=attached)
            send(FollowRequest(attached=reply))
            reporting = (process.catch_sigterm(), send)
            threading.Thread(target=_report_sigterm, args=reporting, daemon=True).start()
            stack.enter_context(serving(options, lambda server: None, Health()))


def _report_sigterm(
    terminated: Callable[[], float | None], send: Callable[[FollowRequest], None]
) -> None:
    """Node 0 then drains, and ends the stream."""
    while not terminated():
        time.sleep(0.1)
    send(FollowRequest(draining=True))
