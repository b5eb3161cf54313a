import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import grpc

from draftmesh import process
from draftmesh.checkpoint import Checkpoint
from draftmesh.checkpoint.heads import find_head
from draftmesh.checkpoint.vocabulary import Vocabulary
from draftmesh.devices import gpus
from draftmesh.errors import DraftmeshError
from draftmesh.models.loading import attached, longest_sequence
from draftmesh.options import VerifierOptions, target_pools
from draftmesh.pool.attachment import Attachment
from draftmesh.pool.blocks import WorkerPool
from draftmesh.rpc import PROTOCOL_VERSION
from draftmesh.rpc.health import Health
from draftmesh.rpc.inbox import Inbox, Stream
from draftmesh.rpc.server import serving
from draftmesh.sampling.sampler import sampler_factory
from draftmesh.v1 import verifier_pb2_grpc
from draftmesh.v1.common_pb2 import Hello
from draftmesh.v1.verifier_pb2 import VerifyRequest, VerifyResponse
from verifier_svc import telemetry
from verifier_svc.engine import Engine
from verifier_svc.pace import Pace
from verifier_svc.pass_cost import PassCost
from verifier_svc.ranks import leading
from verifier_svc.runner import Runner
from verifier_svc.scheduler import Scheduler
from verifier_svc.session import Session
from verifier_svc.target import Target
from verifier_svc.vitals import Vitals

log = logging.getLogger(__name__)

_WARM_UP_ROWS = 8  # of logits, for each sequence


class Servicer(Inbox[VerifyRequest, VerifyResponse], verifier_pb2_grpc.VerifierServiceServicer):
    heartbeat: Callable[[Stream[VerifyResponse]], VerifyResponse]

    def Verify(
        self, request_iterator: Iterator[VerifyRequest], context: grpc.ServicerContext
    ) -> Iterator[VerifyResponse]:
        return self.handle(request_iterator, context, self.heartbeat)


def _attach(
    options: VerifierOptions, target: Target, devices: list[int]
) -> list[closing[Attachment]]:
    """To all pools at once, since those of size auto wait for each other."""
    slices, names = options.layout.slices, target_pools(options.layout.pools)

    def attach(rank: int) -> closing[Attachment]:
        return attached(options, names[rank], target.block_bytes, slices, devices[rank:][:slices])

    others = ThreadPoolExecutor(len(names)).map(attach, range(1, len(names)))
    return [attach(0), *others]


def run(options: VerifierOptions) -> None:
    checkpoint, layout = Checkpoint(options.model, options.revision), options.layout
    checkpoint.require_context(options.max_model_len)
    vocabulary, head = Vocabulary(checkpoint), find_head(options.drafter, checkpoint)
    layout.require_dividing(checkpoint.name, checkpoint.config, head.config if head else None)
    devices = gpus(options.device, layout.ranks)
    max_rows = options.max_num_batched_tokens or (2048 if devices else 256)
    seats = options.max_num_seqs * layout.pools
    with leading(options) as target, ExitStack() as stack:
        if devices:
            target.warm_up(max_rows, _WARM_UP_ROWS * seats, options.block_size)
        cost = PassCost(weights_ns=target.pass_ns(1), row_ns=target.pass_ns(24) / 24)
        services = [stack.enter_context(each) for each in _attach(options, target, devices)]
        target.map([each for service in services for each in service.slices])
        max_length = longest_sequence(options, checkpoint, min(s.total_blocks for s in services))
        if max_length < (options.max_model_len or 0):
            raise DraftmeshError(
                f"the KV cache holds {max_length} tokens, fewer than --max-model-len; "
                "lower that, or give the cache more memory"
            )
        log.info("the context is %d tokens", max_length)
        hello = Hello(
            protocol_version=PROTOCOL_VERSION,
            vocabulary_fingerprint=vocabulary.fingerprint(),
            model_fingerprint=target.fingerprint,
            max_model_len=max_length,
            block_size=options.block_size,
            max_num_seqs=seats,
            layout=str(layout),
        )
        servicer = Servicer(hello, VerifyResponse(hello=hello))
        terminated = process.catch_sigterm()
        vitals = Vitals(lambda: target.model.progress, options.stall_timeout, terminated)
        pools = [WorkerPool(each, target.fingerprint, options.block_size) for each in services]
        schedulers = [Scheduler(pool, options.max_num_seqs, max_rows) for pool in pools]
        telemetry.watch(schedulers)
        engine = Engine(
            servicer,
            schedulers,
            Runner(
                target,
                sampler_factory(vocabulary, target.kernels),
                options.logprobs_mode == "raw_logits",
            ),
            Pace(
                options.draft_tokens,
                options.draft_timeout,
                cost,
                options.draft_branches,
                target.trees,
            ),
            vitals,
            partial(Session, checkpoint.config.vocab_size, max_length),
            options.overlap_rounds,
        )
        servicer.heartbeat = engine.heartbeat
        add_servicer = partial(verifier_pb2_grpc.add_VerifierServiceServicer_to_server, servicer)
        health = Health(is_live=lambda: not vitals.stalled(), is_ready=lambda: not terminated())
        with serving(options, add_servicer, health):
            engine.run(options.drain_timeout)
