"""Attaches a node to its host's pools, and gives node 0 the pools of all hosts."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from draftmesh.config.options import VerifierOptions, target_pools
from draftmesh.kv.attachment import Attachment, PoolClient
from draftmesh.kv.service import Service
from draftmesh.kv.spread import SpreadService
from draftmesh.model.loading import attached
from draftmesh.runtime import process
from draftmesh.runtime.devices import gpus
from draftmesh.runtime.transport.network import Network
from draftmesh.v1.nodes_pb2 import Attached
from verifier_svc.distributed.ranks import Ranks


def attach(options: VerifierOptions, ranks: Ranks, stack: ExitStack) -> list[Attachment]:
    """To all pools at once, since those of size auto wait for each other. The ranks map them."""
    local = options.parallelism.local
    slices, names = local.slices, target_pools(local.pools)
    devices = gpus(options.device, local.ranks)
    first_device = next(iter(devices), None)
    block_bytes = ranks.target.block_bytes // options.parallelism.parts

    def attach_one(rank: int) -> closing[Attachment]:
        pool_devices = devices[rank:][:slices]
        return attached(options, names[rank], block_bytes, slices, pool_devices, first_device)

    others = ThreadPoolExecutor(len(names)).map(attach_one, range(1, len(names)))
    pools = [stack.enter_context(each) for each in [attach_one(0), *others]]
    ranks.map([each for pool in pools for each in pool.slices])
    return pools


def of_all_nodes(
    options: VerifierOptions, local: list[Attachment], others: Sequence[Attached], stack: ExitStack
) -> tuple[Sequence[Service], int]:
    """A service for each scheduler, and the blocks of the smallest pool."""
    clients: list[PoolClient] = [*local]
    for pool in (pool for node in others for pool in node.pools):
        channel = Network(options.mesh_tls_dir).channel(pool.address)
        client = stack.enter_context(
            closing(PoolClient(channel, pool, process.abort, local[0].gpu))
        )
        client.require_reachable()
        clients.append(client)
    blocks = min(client.total_blocks for client in clients)
    return [SpreadService(clients)] if options.parallelism.parts > 1 else clients, blocks
