"""Drafts with a small model, all sequences in one batch."""

import math
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.nn import functional

from draftmesh.drafting.calibration import Calibration
from draftmesh.drafting.proposer import Sequence
from draftmesh.drafting.tree import Tree, moves_along, pays
from draftmesh.drafting.tree_builder import TreeBuilder, grow, slots_wanted
from draftmesh.kv.blocks import WorkerPool
from draftmesh.kv.mapping import map_slice
from draftmesh.kv.table import BlockTable
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.decoder import Decoder
from draftmesh.model.layers.passes import ModelCache
from draftmesh.model.loading import LoadedModel, attached, longest_sequence, settings_for
from draftmesh.runtime.devices import gpus
from draftmesh.runtime.options import DRAFT_POOL, DrafterOptions
from draftmesh.runtime.parallelism import Parallelism
from draftmesh.sampling.grammar import GrammarError
from draftmesh.sampling.sampler import SamplerFactory, Samplers, sampler_factory
from draftmesh.v1.common_pb2 import Budget
from draftmesh_kernels import Span
from draftmesh_kernels.indexing import take

# Prefill chunks are small, because a draft request that arrives during one must wait for it.
_CHUNK_TOKENS = 32
_WARM_UP_ROWS = 256
_HOPEFUL = 0.5  # skip the model when the first node needs a higher acceptance to break even
_READ_AHEAD = 4  # prompts prefilled in advance without evidence that drafting pays


@dataclass
class _Cached:
    table: BlockTable
    compiling: Future[Any] | None  # its grammar
    builder: TreeBuilder | None = None  # last round's tree, whose KV follows the sequence's
    wanted: bool = True  # prefill it between rounds
    paying: bool = False  # its latest budget made drafting worthwhile


class DraftModelProposer:
    def __init__(
        self,
        model: Decoder,
        pool: WorkerPool,
        cache: ModelCache,
        max_length: int,
        target_vocab_size: int,
        make_sampler: SamplerFactory,
    ) -> None:
        self._model, self._pool, self._cache = model, pool, cache
        self._max_length = max_length
        self._target_vocab_size = target_vocab_size
        # The verifier's settings and noise, so that the two tend to sample the same token.
        self._sampler = Samplers(make_sampler)
        self._calibration = Calibration()
        self._cached: dict[Sequence, _Cached] = {}  # least recently drafted first

    def open(self, sequence: Sequence) -> None:
        self._cached[sequence] = _Cached(
            BlockTable(sequence.request, sequence.tokens), self._sampler.compiling(sequence.request)
        )
        # Under heavy load drafts do not pay, and prefilling would only take cores from the
        # verifier.
        unproven = [cached for cached in self._cached.values() if not cached.paying]
        paying = len(self._cached) - len(unproven)
        if len(unproven) > paying + _READ_AHEAD:
            for cached in unproven:
                cached.wanted = False

    def close(self, sequence: Sequence) -> None:
        self._backlog(sequence)  # publishes the KV of accepted draft tokens
        self._pool.release(self._cached.pop(sequence).table)
        if not self._cached:
            self._pool.rest()

    def catch_up(self) -> bool:
        # Sequences that are decoding come before those that may still be queued.
        for sequence in sorted(
            self._cached, key=lambda s: len(s.tokens) == len(s.request.prompt_token_ids)
        ):
            length = len(sequence.tokens)
            if (
                self._cached[sequence].wanted
                and length <= self._max_length
                and self._backlog(sequence) > 1
                and not self._prefix_in_flight(sequence)
                and self._reserve(sequence, length)
                and self._pool.settle(self._cached[sequence].table)
            ):
                self._compute_chunk(sequence)
                return True
        return False

    def propose(self, asks: dict[Sequence, Budget], deadline: float | None) -> dict[Sequence, Tree]:
        slots = {sequence: self._prepare(sequence, asks, deadline) for sequence in asks}
        self._pool.keep_spare(len(asks))
        owners: dict[TreeBuilder, Sequence] = {}
        for sequence, room in slots.items():
            budget = Budget(chain=not self._cache.trees)
            budget.MergeFrom(asks[sequence])
            with suppress(GrammarError):
                if room is not None:
                    sampler = self._sampler(sequence)
                    owners[
                        TreeBuilder(
                            sequence.request, sampler, budget, room, "model", self._calibration
                        )
                    ] = sequence
        grow(
            list(owners),
            lambda some: self._logits_after(some, owners),
            self._model.kernels,
            deadline,
        )
        return {
            sequence: builder.tree.within(builder.budget) for builder, sequence in owners.items()
        }

    def _prepare(
        self, sequence: Sequence, asks: dict[Sequence, Budget], deadline: float | None
    ) -> int | None:
        """Returns the slots available for its draft tokens, or None to skip it this round."""
        cached = self._cached[sequence] = self._cached.pop(sequence)
        cached.wanted = False
        slots = min(slots_wanted(asks[sequence]), self._max_length - len(sequence.tokens))
        cached.paying = slots >= 0 and pays(asks[sequence], 0, _HOPEFUL)
        if not cached.paying:
            return None
        compiling = cached.compiling is not None and not cached.compiling.done()
        cached.wanted = deadline is not None and (compiling or self._prefix_in_flight(sequence))
        if cached.wanted or not self._make_room(sequence, len(sequence.tokens) + slots, asks):
            return None
        if not self._pool.settle(cached.table, wait=deadline is None):
            cached.wanted = True
            return None
        while deadline is None and self._backlog(sequence) > _CHUNK_TOKENS:
            self._compute_chunk(sequence)
        cached.wanted = self._backlog(sequence) > _CHUNK_TOKENS
        return None if cached.wanted else slots

    def _logits_after(
        self, builders: list[TreeBuilder], owners: dict[TreeBuilder, Sequence]
    ) -> Tensor:
        """One batched pass over each builder's uncomputed tokens. Returns its frontier's logits."""
        tokens: list[int] = []
        wanted: list[int] = []
        spans = []
        for builder in builders:
            sequence, nodes = owners[builder], builder.computed
            table, end = self._cached[sequence].table, builder.length + len(nodes)
            new = nodes.tokens[builder.new.start :] if nodes else sequence.tokens[table.computed :]
            spans.append(Span(table.blocks, end - len(new), end, nodes.parents))
            tokens += new
            wanted += range(len(tokens) - len(builder.frontier), len(tokens))
        hidden = self._forward(tokens, spans)
        for builder in builders:
            cached = self._cached[owners[builder]]
            # The last token is left uncommitted, so that its logits can be recomputed.
            self._pool.commit(cached.table, builder.length - 1)
            cached.builder = builder
        logits = self._model.logits(take(hidden, wanted))
        # Either model may pad its vocabulary with ids that the other lacks.
        return functional.pad(
            logits, (0, self._target_vocab_size - logits.shape[1]), value=-math.inf
        )

    def _compute_chunk(self, sequence: Sequence) -> None:
        table = self._cached[sequence].table
        start = table.computed
        end = min(start + _CHUNK_TOKENS, len(sequence.tokens) - 1)
        if end > start:  # else the prefix cache covered it all
            self._forward(sequence.tokens[start:end], [Span(table.blocks, start, end)])
            self._pool.commit(table, end)

    def _forward(self, tokens: list[int], spans: list[Span]) -> Tensor:
        known = [token if token < self._model.config.vocab_size else 0 for token in tokens]
        return self._model.forward(known, spans, self._cache)

    def _backlog(self, sequence: Sequence) -> int:
        """Commits the KV of accepted draft tokens. Returns the tokens left to compute (>= 1)."""
        cached, tokens = self._cached[sequence], sequence.tokens
        builder, cached.builder = cached.builder, None
        if builder and len(tokens) > builder.length:
            builder.learn(tokens)
            path = builder.computed.path(tokens[builder.length : -1])
            self._cache.move(moves_along(path, cached.table.blocks, builder.length))
            self._pool.commit(cached.table, builder.length + len(path))
        return len(tokens) - cached.table.computed

    def _prefix_in_flight(self, sequence: Sequence) -> bool:
        """Whether another sequence is prefilling a prefix that this one should wait to reuse."""
        table = self._cached[sequence].table
        reading = (
            other.table
            for other in self._cached.values()
            if other.wanted and other.table.blocks
            if other.table.computed < len(other.table.tokens) - 1
        )
        return not table.blocks and self._pool.prefix_in_flight(
            table, len(table.tokens) - 1, reading
        )

    def _reserve(self, sequence: Sequence, slots: int) -> bool:
        table = self._cached[sequence].table
        admitted = table.blocks or self._pool.admit(table, len(table.tokens) - 1)
        return bool(admitted) and self._pool.grow(table, slots)

    def _make_room(self, sequence: Sequence, slots: int, asks: dict[Sequence, Budget]) -> bool:
        """Takes blocks from sequences that the verifier is not decoding, if it must."""
        idle = (c for other, c in self._cached.items() if c.table.blocks and other not in asks)
        while not self._reserve(sequence, slots):
            victim = next(idle, None)
            if victim is None:
                return False
            self._pool.release(victim.table)
            victim.builder, victim.wanted = None, False
        return True


@contextmanager
def loading(name: str, target: Vocabulary, options: DrafterOptions) -> Iterator[DraftModelProposer]:
    checkpoint = Checkpoint(name)
    target.require_compatible(Vocabulary(checkpoint))
    settings = settings_for(options, checkpoint)
    # A cheaper draft model loses more in acceptance than it saves. For SmolLM2-1.7B, int8 gave 3.35
    # tokens a step, int4 layers 3.07, and a vocabulary cut to 16,384 ids 3.22.
    # The target as its own draft model is a correctness check, so `auto` does not quantize it.
    if options.draft_quantization != "auto" or not checkpoint.location.samefile(target.location):
        settings = replace(
            settings, quantization=options.draft_quantization.replace("auto", "int8")
        )
    loaded, parallelism = LoadedModel(checkpoint, settings), Parallelism()
    if devices := gpus(options.device):
        loaded.warm_up(_WARM_UP_ROWS, _WARM_UP_ROWS, options.block_size)
    regions = sharding.regions(
        parallelism, checkpoint.config, None, settings.cache_dtype, options.block_size
    )
    with attached(
        options, DRAFT_POOL, sharding.block_bytes(parallelism, regions), 1, devices
    ) as service:
        memory = map_slice(service.slices[0])[:, regions[0]]
        yield DraftModelProposer(
            loaded.model,
            WorkerPool(service, loaded.fingerprint, options.block_size),
            loaded.model.passes.cache(memory, options.block_size),
            longest_sequence(options, checkpoint, service.total_blocks),
            target.size,
            sampler_factory(target),
        )
