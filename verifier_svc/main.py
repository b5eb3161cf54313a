import gc
import logging
import sys
from contextlib import ExitStack
from functools import partial

from draftmesh.config.options import VerifierOptions, step_rows, target_pools
from draftmesh.drafting.cost_model import CostModel
from draftmesh.errors import DraftmeshError
from draftmesh.kv.coordinator import Coordinator
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.model.checkpoint.pooling import PoolingCheckpoint, open_checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.loading import longest_sequence
from draftmesh.runtime import process
from draftmesh.runtime.devices import gpus
from draftmesh.runtime.transport import PROTOCOL_VERSION
from draftmesh.runtime.transport.health import Health
from draftmesh.runtime.transport.inbox import Inbox
from draftmesh.runtime.transport.interface import VERIFY
from draftmesh.runtime.transport.network import Network
from draftmesh.runtime.transport.streams import serving_streams
from draftmesh.sampling.sampler import SamplerFactory, sampler_factory
from draftmesh.v1.common_pb2 import Hello, Resources
from draftmesh.v1.verifier_pb2 import VerifyRequest, VerifyResponse
from draftmesh_kernels.interface import max_uncommitted_rows
from verifier_svc import telemetry
from verifier_svc.auto import with_drafters_chosen, without_optional_head
from verifier_svc.cache_usage import CacheUsage
from verifier_svc.changes import Changes, weights_hello
from verifier_svc.distributed import follower, pools
from verifier_svc.distributed.leader import Followers
from verifier_svc.distributed.ranks import loading
from verifier_svc.engine import Engine
from verifier_svc.images import Images
from verifier_svc.liveness import Liveness
from verifier_svc.pooling import main as pooling
from verifier_svc.proposers import Context, create_proposers
from verifier_svc.runner import Runner
from verifier_svc.scheduler import Scheduler
from verifier_svc.sequence import Sequence
from verifier_svc.session import Session
from verifier_svc.speculation.policy import DraftPolicy
from verifier_svc.speculation.speculator import Speculator
from verifier_svc.target import Target
from verifier_svc.warm_up import warm_up

log = logging.getLogger(__name__)


def run(options: VerifierOptions) -> None:
    checkpoint = open_checkpoint(options)
    if isinstance(checkpoint, PoolingCheckpoint):
        return pooling.run(options, checkpoint)
    checkpoint.require_context(options.max_model_len)
    options = with_drafters_chosen(options, checkpoint)
    while True:
        try:
            return _serve(options, checkpoint)
        except DraftmeshError as error:
            options = without_optional_head(options, error)


def _serve(options: VerifierOptions, checkpoint: Checkpoint) -> None:
    head, parallelism = find_head(options.drafters, checkpoint), options.parallelism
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
    uncommitted = max_uncommitted_rows(options.max_num_seqs) if devices else sys.maxsize
    followers = Followers()
    with (
        followers.gathered(options),
        loading(options, followers.store_address, followers.tell) as ranks,
        ExitStack() as stack,
    ):
        target, vision = ranks.target, ranks.target.vision
        cost = CostModel.measured(target.pass_ns, checkpoint.config.weights_read)
        if devices:  # after those passes, whose graphs would free the memory that it reserves
            warm_up(target, max_rows, uncommitted)
        followers.start_attaching()  # first, since all ranks record their graphs together
        own = pools.attach(options, ranks, stack)
        others = followers.attached(target.block_fingerprint)
        services, blocks = pools.of_all_nodes(options, own, others, stack)
        chunk = max(max_rows, vision.indivisible_tokens if vision else 0)
        groups = sharding.groups(
            parallelism, checkpoint.config, target.block_bytes, options.block_size, chunk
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
            max_model_len=max_length,
            block_size=options.block_size,
            max_num_seqs=max_num_seqs,
            layout=str(parallelism),
            cache_blocks=blocks * len(services),
            resources=Resources(
                device=str(target.kernels.device),
                kernels=target.kernels.name,
                cache_bytes=blocks * len(services) * target.block_bytes,
            ),
            passes_peer_messages=True,
            image_input=vision.input if vision else None,
        )
        hello.MergeFrom(weights_hello(options, target, target.adapter_set))
        del target  # new weights may replace it, so only `ranks` keeps it
        inbox = Inbox[VerifyRequest, VerifyResponse]()
        sigterm = process.catch_sigterm()

        def terminated() -> float | None:
            return sigterm() or followers.draining_since

        liveness = Liveness(lambda: ranks.target.progress, options.stall_timeout, terminated)
        make_pool = partial(Coordinator, fingerprint=hello.block_fingerprint, groups=groups)
        schedulers = [
            Scheduler(
                make_pool(each, on_loaded=inbox.wake), options.max_num_seqs, max_rows, uncommitted
            )
            for each in services
        ]
        telemetry.watch(schedulers)
        steppers = partial(_steppers, options, samplers, cost, schedulers)
        make_session = partial(Session, checkpoint.config.vocab_size, max_length, vision)
        engine = Engine(inbox, schedulers, *steppers(ranks.target), liveness, make_session)
        kvcache = Network(options.mesh_tls_dir).channel(options.kvcache_address)
        engine.cache_usage = CacheUsage(kvcache, target_pools(parallelism.local.pools)).read

        def on_new_target() -> None:
            for scheduler in schedulers:
                scheduler.pool.set_fingerprint(ranks.target.block_fingerprint)
            engine.step_with(*steppers(ranks.target))

        changes = Changes(options, ranks.targets, hello, engine, on_new_target)
        health = Health(is_live=lambda: not liveness.stalled(), is_ready=lambda: not terminated())
        gc.freeze()  # a full collection would walk all of torch's objects, between two steps
        with serving_streams(options, VERIFY, hello, inbox, health, engine.heartbeat):
            engine.run(options.drain_timeout, changes.advance)


def _steppers(
    options: VerifierOptions,
    samplers: SamplerFactory,
    cost: CostModel,
    schedulers: list[Scheduler],
    target: Target,
) -> tuple[Runner, Speculator]:
    """The parts of the engine that belong to one target."""
    encoder, row_weights = target.image_encoder, target.checkpoint.config.weights_read(1)
    images = Images(encoder, cost, row_weights) if encoder else None
    runner = Runner(target, samplers, options.logprobs_mode, images)

    def reserve(sequence: Sequence, nodes: int) -> int:
        return schedulers[sequence.dp_rank].reserve(sequence, nodes)

    policy = DraftPolicy(
        options.draft_tokens, options.draft_timeout, cost, options.draft_branches, target.trees
    )
    proposers = create_proposers(Context(options, target, runner, cost, reserve))
    vocab_size = target.checkpoint.config.vocab_size
    return runner, Speculator(policy, vocab_size, proposers, options.overlap_rounds)
