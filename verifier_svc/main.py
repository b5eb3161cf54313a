import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import grpc

from draftmesh.config.drafters import LOOKUPS
from draftmesh.config.options import VerifierOptions, step_rows
from draftmesh.errors import DraftmeshError
from draftmesh.kv.hybrid import worker_pool
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.loading import longest_sequence
from draftmesh.runtime import process
from draftmesh.runtime.devices import gpus
from draftmesh.runtime.transport import PROTOCOL_VERSION, frames
from draftmesh.runtime.transport.health import Health
from draftmesh.runtime.transport.inbox import Inbox, Stream
from draftmesh.runtime.transport.server import serving
from draftmesh.sampling.sampler import sampler_factory
from draftmesh.v1 import verifier_pb2_grpc
from draftmesh.v1.common_pb2 import Hello
from draftmesh.v1.verifier_pb2 import VerifyRequest, VerifyResponse
from verifier_svc import telemetry
from verifier_svc.cost_model import CostModel
from verifier_svc.distributed import follower, pools
from verifier_svc.distributed.leader import Followers
from verifier_svc.distributed.ranks import loading
from verifier_svc.draft_policy import DraftPolicy
from verifier_svc.engine import Engine
from verifier_svc.liveness import Liveness
from verifier_svc.runner import Runner
from verifier_svc.scheduler import Scheduler
from verifier_svc.session import Session
from verifier_svc.sources.composer import Composer
from verifier_svc.sources.lookups import Lookups
from verifier_svc.sources.self_drafter import SelfDrafter

log = logging.getLogger(__name__)

_WARM_UP_ROWS = 8  # of logits, for each sequence


class Servicer(Inbox[VerifyRequest, VerifyResponse], verifier_pb2_grpc.VerifierServiceServicer):
    heartbeat: Callable[[Stream[VerifyResponse]], VerifyResponse]

    def Verify(
        self, request_iterator: Iterator[VerifyRequest], context: grpc.ServicerContext
    ) -> Iterator[VerifyResponse]:
        return self.handle(request_iterator, context, self.heartbeat)


def run(options: VerifierOptions) -> None:
    checkpoint, parallelism = Checkpoint(options.model, options.revision), options.parallelism
    checkpoint.require_context(options.max_model_len)
    head = find_head(options.drafters, checkpoint)
    sharding.require_dividing(
        parallelism, checkpoint.name, checkpoint.config, head.config if head else None
    )
    devices = gpus(options.device, parallelism.local.ranks)
    if options.node_rank:
        follower.run(options)
        return
    vocabulary = Vocabulary(checkpoint)
    vocabulary_fingerprint, samplers = vocabulary.fingerprint(), sampler_factory(vocabulary)
    del vocabulary  # its tokenizer is tens of megabytes
    max_rows = step_rows(options.max_num_batched_tokens, bool(devices))
    max_num_seqs = options.max_num_seqs * parallelism.pools
    followers = Followers()
    with (
        followers.gathered(options),
        loading(options, followers.store_address, followers.tell) as ranks,
        ExitStack() as stack,
    ):
        target = ranks.target
        cost = CostModel(target.pass_ns(1), target.pass_ns(24) / 24, checkpoint.config.weights_read)
        if devices:  # after those passes, whose graphs would free the memory that it reserves
            target.warm_up(max_rows, _WARM_UP_ROWS * max_num_seqs, options.block_size)
        own, others = pools.attach(options, ranks, stack), followers.attach(target.fingerprint)
        services, blocks = pools.of_all_nodes(options, own, others, stack)
        groups = sharding.groups(
            parallelism, checkpoint.config, target.block_bytes, options.block_size, max_rows
        )
        max_length = longest_sequence(options, checkpoint, groups, blocks)
        if max_length < (options.max_model_len or 0):
            raise DraftmeshError(
                f"the KV cache holds {max_length} tokens, fewer than --max-model-len; "
                "lower that, or give the cache more memory"
            )
        log.info("the context is %d tokens", max_length)
        hello = Hello(
            protocol_version=PROTOCOL_VERSION,
            vocabulary_fingerprint=vocabulary_fingerprint,
            model_fingerprint=target.fingerprint,
            max_model_len=max_length,
            block_size=options.block_size,
            max_num_seqs=max_num_seqs,
            layout=str(parallelism),
            adapters=target.adapters,
        )
        servicer = Servicer(hello, VerifyResponse(hello=hello))
        sigterm = process.catch_sigterm()

        def terminated() -> float | None:
            return sigterm() or followers.draining_since

        liveness = Liveness(lambda: target.model.progress, options.stall_timeout, terminated)
        worker_pools = [
            worker_pool(each, target.fingerprint, groups, servicer.wake) for each in services
        ]
        schedulers = [Scheduler(pool, options.max_num_seqs, max_rows) for pool in worker_pools]
        telemetry.watch(schedulers)
        runner = Runner(target, samplers, options.logprobs_mode == "raw_logits")
        names = [name for name in LOOKUPS if name in options.drafters or not options.drafters]
        lookups = Lookups(names) if names else None
        copy = SelfDrafter(target, runner.sampler_of, cost) if "self" in options.drafter else None
        engine = Engine(
            servicer,
            schedulers,
            runner,
            DraftPolicy(
                options.draft_tokens,
                options.draft_timeout,
                cost,
                options.draft_branches,
                target.trees,
            ),
            liveness,
            partial(Session, checkpoint.config.vocab_size, max_length, target.adapters),
            options.overlap_rounds,
            Composer(lookups, copy),
        )
        servicer.heartbeat = engine.heartbeat
        add_servicer = partial(verifier_pb2_grpc.add_VerifierServiceServicer_to_server, servicer)
        health = Health(is_live=lambda: not liveness.stalled(), is_ready=lambda: not terminated())
        gc.freeze()  # a full collection would walk all of torch's objects, between two steps
        stack.enter_context(
            frames.serving(options, servicer, VerifyRequest.FromString, engine.heartbeat)
        )
        with serving(options, add_servicer, health):
            engine.run(options.drain_timeout)
