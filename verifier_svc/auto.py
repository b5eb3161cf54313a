"""`--drafter auto` in a verifier. Under `serve`, the launcher has already chosen."""

import logging
from contextlib import suppress
from dataclasses import replace

import grpc

from draftmesh.config.options import TARGET_POOL, VerifierOptions
from draftmesh.drafting.auto import Auto
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.runtime import host
from draftmesh.runtime.transport.network import Network
from draftmesh.v1.kvcache_pb2 import DescribePoolRequest
from draftmesh.v1.kvcache_pb2_grpc import KVCacheServiceStub

log = logging.getLogger(__name__)


def with_drafters_chosen(options: VerifierOptions, checkpoint: Checkpoint) -> VerifierOptions:
    if not options.drafters.is_auto:
        return options
    auto = Auto(options, checkpoint)
    checkpoint.download()
    free_memory = host.free_memory_bytes()
    choice = next(auto.choices(free_memory))
    if choice != next(auto.choices(0)):  # memory decides, and the pool has yet to take its part
        choice = next(auto.choices(free_memory - _pool_bytes(options)))
    for line in filter(None, (choice.summary, choice.hint)):
        log.info("%s", line)
    return replace(options, drafter=choice.drafters, chosen_by_auto=bool(choice.found))


def without_optional_head(options: VerifierOptions, error: DraftmeshError) -> VerifierOptions:
    """For another try at a start that has failed. Raises the error if there is no such head."""
    head = options.drafters.head
    if not (head and options.has_optional_head):
        raise error
    log.warning("starting again without the head %s, after this: %s", head.argument, error)
    return replace(options, drafter=tuple(str(each) for each in options.drafters if each != head))


def _pool_bytes(options: VerifierOptions) -> int:
    with Network(options.mesh_tls_dir).channel(options.kvcache_address) as channel:
        describe = KVCacheServiceStub(channel).DescribePool
        with suppress(grpc.RpcError):  # attaching to the pool will say what is wrong
            request = DescribePoolRequest(name=TARGET_POOL)
            return int(describe(request, wait_for_ready=True).size_bytes)
    return 0
