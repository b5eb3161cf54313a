"""Drafts with a small model, all sequences in one batch."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from math import inf
from statistics import median_low
from typing import Any

from drafter_svc.expansions import Expansions, Growth, Lookahead, Row
from drafter_svc.token_map import TokenMap, token_map
from draftmesh.config.drafters import MAX_BRANCHES
from draftmesh.config.options import DRAFT_POOL, DrafterOptions
from draftmesh.drafting.calibration import Calibration
from draftmesh.drafting.proposer import Sequence
from draftmesh.drafting.tree import Tree
from draftmesh.drafting.tree_builder import TreeBuilder, slots_wanted, top_choices
from draftmesh.errors import DraftmeshError
from draftmesh.kv.blocks import WorkerPool
from draftmesh.kv.hybrid import worker_pool
from draftmesh.kv.mapping import map_slice
from draftmesh.kv.table import BlockTable
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from draftmesh.model.decoder import Decoder
from draftmesh.model.layers.cache import Kept, ModelCache
from draftmesh.model.loading import LoadedModel, attached, longest_sequence, settings_for
from draftmesh.runtime.devices import gpus
from draftmesh.runtime.parallelism import Parallelism
from draftmesh.sampling.grammar import GrammarError
from draftmesh.sampling.sampler import Sampler, SamplerFactory, Samplers, sampler_factory
from draftmesh.v1.common_pb2 import Budget
from draftmesh_kernels import Span
from draftmesh_kernels.indexing import take

# Rows in a pass of prefill or of drafting ahead. Few, since a deadline or a request waits for it.
_CHUNK_TOKENS = 32
_WARM_UP_ROWS = 256
_RECORDED_SEQUENCES = 64  # a GPU records the graphs for more when it first needs them
_AHEAD_SLOTS = 192  # of KV for each sequence, for the nodes that are computed ahead
_AHEAD_PRICE = 0.2  # such a node must save this share of a pass's time
_LEAST_AHEAD_ROWS = 8
_PROBING_SHARE = 0.01  # of all time, for chunks of prompts that seem too dear to prefill


@dataclass(eq=False)
class _Cached:
    table: BlockTable  # its tokens are in the draft model's ids
    compiling: Future[Any] | None  # its grammar
    length: int  # of the sequence that `table` holds, in the target's tokens
    expansions: Expansions = field(default_factory=Expansions)
    builder: TreeBuilder | None = None  # of the draft that is being verified
    lookahead: Lookahead | None = None  # past that draft
    answered: float = -inf  # when that draft was finished
    verify_seconds: float = inf  # from the draft before it to the next request

    @property
    def backlog(self) -> int:
        """Tokens left to compute. The last is never committed, so that it can be recomputed."""
        return len(self.table.tokens) - self.table.computed

    def forget_guesses(self) -> None:
        self.expansions, self.builder, self.lookahead = Expansions(), None, None


def _span(table: BlockTable, start: int, end: int, parents: list[int]) -> Span:
    return Span(table.blocks, start, end, parents, windows=table.windows)


class DraftModelProposer:
    """With `ahead` it has cores or a device of its own, and also works while the verifier does.

    Otherwise it works only within a round that asks for it, so the verifier sees its whole cost.
    """

    def __init__(
        self,
        model: Decoder,
        pool: WorkerPool,
        cache: ModelCache,
        max_length: int,
        tokens: TokenMap,
        make_sampler: SamplerFactory,
        ahead: bool = False,
    ) -> None:
        self._model, self._pool, self._cache = model, pool, cache
        self._max_length, self._tokens, self._ahead = max_length, tokens, ahead
        # The verifier's settings and noise, so that the two tend to sample the same token.
        self._sampler = Samplers(make_sampler)
        self._calibration = Calibration()
        self._cached: dict[Sequence, _Cached] = {}  # least recently drafted first
        self._chunk_seconds = deque([0.0], maxlen=5)  # of the latest prefill chunks
        self._probe_due = inf
        self._pass_seconds = 0.0  # of the latest pass within a round
        self._ahead_seconds, self._ahead_rows = 0.0, _CHUNK_TOKENS  # for the next pass ahead

    def open(self, sequence: Sequence) -> None:
        table = BlockTable(sequence.request, self._tokens.to_draft(sequence.tokens))
        compiling = self._sampler.compiling(sequence.request)
        self._cached[sequence] = _Cached(table, compiling, len(sequence.tokens))

    def close(self, sequence: Sequence) -> None:
        self._follow(sequence)  # publishes the KV of accepted draft tokens
        self._pool.release(self._cached.pop(sequence).table)
        if not self._cached:
            self._pool.rest()

    def catch_up(self) -> bool:
        if not self._ahead:
            return False
        for sequence in self._cached:
            self._follow(sequence)
        # Sequences that are decoding come before those that may still be queued.
        for sequence in sorted(
            self._cached, key=lambda s: len(s.tokens) == len(s.request.prompt_token_ids)
        ):
            cached = self._cached[sequence]
            if (
                self._is_behind(cached)
                and self._reserve(cached, 0)
                and self._pool.settle(cached.table)
            ):
                self._prefill_chunk(cached)
                return True
        return self._draft_ahead()

    def propose(self, asks: dict[Sequence, Budget], deadline: float | None) -> dict[Sequence, Tree]:
        for sequence in asks:
            self._follow(sequence)
            cached = self._cached[sequence]
            cached.verify_seconds = time.monotonic() - cached.answered
        if not self._ahead or deadline is None:
            self._prefill(asks, deadline)
        growths = {}
        for sequence in asks:
            if growth := self._start(sequence, asks, deadline):
                growths[self._cached[sequence]] = growth
            elif not sequence.request.prediction_token_ids:  # which is worth asking for anyway
                sequence.prefill_ns = sequence.prefill_ns or 0
        self._pool.keep_spare(len(asks))
        self._grow(growths, deadline)
        drafts = {}
        for sequence in asks:
            if (cached := self._cached[sequence]) in growths:
                builder = cached.builder = growths[cached].builder
                cached.lookahead, cached.answered = None, time.monotonic()
                drafts[sequence] = builder.tree.within(builder.budget)
        return drafts

    def _follow(self, sequence: Sequence) -> None:
        """Takes in the sequence's new tokens. Keeps their KV, and the nodes under them."""
        cached = self._cached[sequence]
        if not (new := sequence.tokens[cached.length :]):
            return
        table, trunk = cached.table, len(cached.table.tokens)
        table.tokens += self._tokens.to_draft(new)
        if cached.builder:
            cached.builder.learn(sequence.tokens)
        if cached.expansions.choices:
            accepted, kept = cached.expansions.reroot(tuple(new))
            self._cache.keep([Kept(_span(table, trunk, trunk, []), accepted + kept)])
            self._pool.commit(table, min(trunk + len(accepted), len(table.tokens) - 1))
        if len(table.tokens) > self._max_length:  # it can get no further draft
            self._pool.release(table)
            cached.forget_guesses()
        cached.length, cached.builder, cached.lookahead = len(sequence.tokens), None, None

    def _is_behind(self, cached: _Cached) -> bool:
        """Whether it needs a prefill. A round's first pass takes a shorter backlog along."""
        return cached.backlog > _CHUNK_TOKENS and len(cached.table.tokens) <= self._max_length

    def _prefill(self, asks: dict[Sequence, Budget], deadline: float | None) -> None:
        """One sequence after another, so that each can reuse the blocks of those before it."""
        behind = [sequence for sequence in asks if self._is_behind(self._cached[sequence])]
        end = inf if deadline is None else deadline
        if len(behind) < len(asks):  # the others need time for their drafts
            end = (time.monotonic() + end) / 2
        chunk_seconds = 0.0  # so that a short deadline still lets one chunk through
        for sequence in sorted(behind, key=lambda each: self._cached[each].backlog):
            cached, started = self._cached[sequence], time.monotonic_ns()
            if not self._prefill_pays(cached, asks[sequence]):
                self._probe(cached)
                continue
            while (
                self._is_behind(cached)
                and time.monotonic() + chunk_seconds < end
                and self._prefill_pays(cached, asks[sequence])
                and self._make_room(cached, 0, asks)
                and self._pool.settle(cached.table, wait=deadline is None)
            ):
                self._prefill_chunk(cached)
                chunk_seconds = median_low(self._chunk_seconds)
            sequence.prefill_ns = time.monotonic_ns() - started

    def _prefill_pays(self, cached: _Cached, budget: Budget) -> bool:
        table, token_ns = cached.table, 1e9 * median_low(self._chunk_seconds) / _CHUNK_TOKENS
        if not budget.HasField("prefill_ns") or cached.backlog * token_ns <= budget.prefill_ns:
            return True
        hit = 0 if table.blocks else self._pool.lookup(table, len(table.tokens) - 1)
        return (cached.backlog - hit - _CHUNK_TOKENS) * token_ns <= budget.prefill_ns

    def _probe(self, cached: _Cached) -> None:
        """Times a chunk now and then, or a slow spell would bar long prompts for good."""
        table, had_blocks = cached.table, bool(cached.table.blocks)
        if time.monotonic() >= self._probe_due and self._reserve(cached, 0):
            if self._pool.settle(table):
                self._prefill_chunk(cached)
            if not had_blocks:
                self._pool.release(table)

    def _prefill_chunk(self, cached: _Cached) -> None:
        if self._is_behind(cached):  # unless the prefix cache has just covered it
            table, started = cached.table, time.monotonic()
            span = _span(table, table.computed, table.computed + _CHUNK_TOKENS, [])
            hidden = self._model.forward(table.tokens[span.start : span.end], [span], self._cache)
            hidden[-1:].cpu()  # waits for the device
            self._chunk_seconds.append(time.monotonic() - started)
            self._probe_due = started + self._chunk_seconds[-1] / _PROBING_SHARE
            self._pool.commit(table, span.end)

    def _start(
        self, sequence: Sequence, asks: dict[Sequence, Budget], deadline: float | None
    ) -> Growth | None:
        """None if the sequence must do without a draft in this round."""
        cached = self._cached[sequence]
        free = self._max_length - len(cached.table.tokens)
        slots = min(slots_wanted(asks[sequence]), free)
        compiling = deadline is not None and cached.compiling and not cached.compiling.done()
        if slots < 0 or cached.backlog > _CHUNK_TOKENS or compiling:
            return None
        if len(cached.expansions) + slots > free:
            cached.forget_guesses()
        if self._make_room(cached, len(cached.expansions) + slots, asks) and self._pool.settle(
            cached.table, wait=deadline is None
        ):
            self._cached[sequence] = self._cached.pop(sequence)
            budget = Budget(chain=not self._cache.trees)
            budget.MergeFrom(asks[sequence])
            with suppress(GrammarError):
                builder = self._builder(sequence, budget, slots, self._sampler(sequence))
                return Growth(builder, cached.expansions)
        return None

    def _builder(
        self, sequence: Sequence, budget: Budget, slots: int, sampler: Sampler
    ) -> TreeBuilder:
        return TreeBuilder(sequence.request, sampler, budget, slots, "model", self._calibration)

    def _grow(self, growths: dict[_Cached, Growth], deadline: float | None) -> None:
        """Computes what the trees lack, until no pass would pay or the deadline nears."""
        end, last_seconds = inf if deadline is None else deadline, 0.0
        while growths:
            share_ns = 1e9 * self._pass_seconds / len(growths)
            rows = {c: its for c, growth in growths.items() if (its := growth.missing(share_ns))}
            if not rows or (started := time.monotonic()) + last_seconds >= end:
                return
            self._expand(rows)
            growths = {cached: growths[cached] for cached in rows}
            last_seconds = self._pass_seconds = self._ahead_seconds = time.monotonic() - started

    def _draft_ahead(self) -> bool:
        """One pass for the likeliest outcomes, if it can end before their requests are due."""
        wanted: list[tuple[float, _Cached, Row]] = []
        started, row_ns = time.monotonic(), 1e9 * _AHEAD_PRICE * self._pass_seconds
        for sequence, cached in self._cached.items():
            due = cached.answered + cached.verify_seconds
            if cached.builder and started + self._ahead_seconds < due:
                cached.lookahead = cached.lookahead or self._look_ahead(sequence, cached.builder)
                slots = min(_AHEAD_SLOTS, self._max_length - len(cached.table.tokens))
                room = max(0, min(self._ahead_rows, slots - len(cached.expansions)))
                missing = list(islice(cached.lookahead.missing(row_ns), room))
                if missing and self._reserve(cached, len(cached.expansions) + len(missing)):
                    wanted += [(chance, cached, row) for chance, row in missing]
        if not wanted:
            return False
        rows: dict[_Cached, list[Row]] = {}
        for _, cached, row in sorted(wanted, key=lambda each: -each[0])[: self._ahead_rows]:
            rows.setdefault(cached, []).append(row)
        self._expand(rows)
        self._ahead_seconds = time.monotonic() - started
        # Where rows are dear, wide passes would leave no time for the trees' depth.
        if self._ahead_seconds > 2 * self._pass_seconds:
            self._ahead_rows = max(_LEAST_AHEAD_ROWS, self._ahead_rows - 2)
        elif len(wanted) >= self._ahead_rows:
            self._ahead_rows = min(_CHUNK_TOKENS, self._ahead_rows + 2)
        return True

    def _look_ahead(self, sequence: Sequence, builder: TreeBuilder) -> Lookahead:
        """It takes the next round's budget to be this round's."""
        budget = builder.budget
        return Lookahead(
            builder.tree.within(budget),
            self._sampler(sequence),
            self._cached[sequence].expansions,
            partial(self._builder, sequence, budget, slots_wanted(budget)),
            set(sequence.request.sampling.stop_token_ids),
            bonus_tokens=MAX_BRANCHES if self._cache.trees else 1,
        )

    def _expand(self, rows: dict[_Cached, list[Row]]) -> None:
        """One batched pass, which gives each row's node its choices."""
        tokens: list[int] = []
        wanted: list[int] = []
        spans = []
        for cached, its in rows.items():
            table, expansions = cached.table, cached.expansions
            if its[0].path:
                new = self._tokens.to_draft(row.path[-1] for row in its)
                for row in its:
                    expansions.place(row.path)
            else:  # the root comes first and alone
                new = table.tokens[table.computed :]
            end = len(table.tokens) + len(expansions)
            spans.append(_span(table, end - len(new), end, expansions.parents))
            tokens += new
            wanted += range(len(tokens) - len(its), len(tokens))
        hidden = self._model.forward(tokens, spans, self._cache)
        logits = self._tokens.to_target(self._model.logits(take(hidden, wanted)))
        samplers = [row.sampler for its in rows.values() for row in its]
        choices = iter(top_choices(samplers, logits, self._model.kernels))
        for cached, its in rows.items():
            cached.expansions.choices |= {row.path: next(choices) for row in its}
            self._pool.commit(cached.table, len(cached.table.tokens) - 1)

    def _reserve(self, cached: _Cached, nodes: int) -> bool:
        table = cached.table
        admitted = table.blocks or self._pool.admit(table, len(table.tokens) - 1)
        return bool(admitted) and self._pool.grow(table, len(table.tokens) + nodes)

    def _make_room(self, cached: _Cached, nodes: int, asks: dict[Sequence, Budget]) -> bool:
        """Takes blocks from sequences that the verifier is not decoding, if it must."""
        idle = (c for other, c in self._cached.items() if c.table.blocks and other not in asks)
        while not self._reserve(cached, nodes):
            victim = next(idle, None)
            if victim is None:
                return False
            self._pool.release(victim.table)
            victim.forget_guesses()
        return True


@contextmanager
def loading(name: str, target: Vocabulary, options: DrafterOptions) -> Iterator[DraftModelProposer]:
    checkpoint = Checkpoint(name)
    if checkpoint.config.state_groups():
        raise DraftmeshError(
            f"{checkpoint.name} has recurrent layers, which a draft model cannot have; "
            "use another --drafter, such as mtp or ngram"
        )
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
    block_bytes, size = sharding.block_bytes(parallelism, regions), options.block_size
    groups = sharding.groups(parallelism, checkpoint.config, block_bytes, size, _CHUNK_TOKENS)
    with attached(options, DRAFT_POOL, block_bytes, 1, devices) as service:
        memory = map_slice(service.slices[0])
        cache = loaded.model.passes.cache(memory, size, whole=memory)
        loaded.model.passes.record(cache, _RECORDED_SEQUENCES)
        yield DraftModelProposer(
            loaded.model,
            worker_pool(service, loaded.fingerprint, groups),
            cache,
            longest_sequence(options, checkpoint, groups, service.total_blocks),
            token_map(target, Vocabulary(checkpoint), settings.kernels.device),
            sampler_factory(target),
            options.draft_ahead,
        )
