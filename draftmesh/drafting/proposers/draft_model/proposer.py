"""Drafts with a small model. It keeps the nodes that it has computed from round to round."""

import time
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from math import inf
from typing import Any

from torch import Tensor

from draftmesh.config.drafters import MAX_BRANCHES
from draftmesh.drafting.cost_model import CostModel
from draftmesh.drafting.expansions import Expansions
from draftmesh.drafting.model_proposer import Batch, ModelProposer
from draftmesh.drafting.proposer import Ask, Sequence
from draftmesh.drafting.proposers import Context
from draftmesh.drafting.proposers.draft_model.cache import (
    CHUNK_TOKENS,
    DraftCache,
    span_of,
    uncomputed_tokens,
)
from draftmesh.drafting.proposers.draft_model.loading import load
from draftmesh.drafting.proposers.draft_model.lookahead import Lookahead
from draftmesh.drafting.proposers.draft_model.token_map import SameIds, TokenMap
from draftmesh.drafting.shortlist import Shortlist
from draftmesh.drafting.tree import Path
from draftmesh.kv.table import BlockTable
from draftmesh.model.decoder import Decoder
from draftmesh.sampling.sampler import SamplerFactory, Samplers, sampler_factory
from draftmesh_kernels.indexing import rows_of

_AHEAD_SLOTS = 192  # of KV for each sequence, for the nodes that are computed ahead
_AHEAD_PRICE = 0.2  # such a node must save this share of a pass's time
_LEAST_AHEAD_ROWS = 8


@dataclass
class _State:
    compiling: Future[Any] | None  # its grammar
    lookahead: Lookahead | None = None  # past the draft that is being verified
    answered: float = -inf  # when that draft was finished
    verify_seconds: float = inf  # from the draft before it to the next request


class DraftModel(ModelProposer[Sequence]):
    """With `ahead` it has cores or a device of its own, and also works while the verifier does.

    Otherwise it works only within a round that asks for it, so the verifier sees its whole cost.
    """

    name = "model"

    def __init__(
        self,
        model: Decoder,
        cache: DraftCache,
        tokens: TokenMap,
        cost: CostModel,
        make_sampler: SamplerFactory,
        ahead: bool = False,
    ) -> None:
        super().__init__(model.kernels, Samplers(make_sampler), cost)
        self.stages_guesses = isinstance(tokens, SameIds)  # or a guess could be several tokens
        self.recomputes_nodes = bool(cache.memory.states)  # a recurrent layer keeps none of them
        self._model, self._cache, self._tokens, self._ahead = model, cache, tokens, ahead
        if isinstance(tokens, SameIds):
            self._shortlist = Shortlist.if_it_pays(model, model.config)
        self._states: dict[Sequence, _State] = {}
        self._asked: set[Sequence] = set()
        self._may_wait = False  # this round has no deadline
        self._ahead_seconds, self._ahead_rows = 0.0, CHUNK_TOKENS  # for the next pass ahead

    @classmethod
    def create(cls, context: Context) -> list["DraftModel"]:
        make_sampler = sampler_factory(context.vocabulary)
        return [cls(*load(context), make_sampler, context.options.draft_ahead)]

    def open(self, sequence: Sequence) -> None:
        super().open(sequence)
        tokens = self._tokens.to_draft(sequence.tokens)
        self._cache.tables[sequence] = BlockTable(sequence.request, tokens)
        self._states[sequence] = _State(self._samplers.compiling(sequence.request))

    def advance(self, sequence: Sequence, new_tokens: list[int]) -> None:
        """Keeps the keys and values of accepted nodes, and the nodes under them."""
        table, expansions = self._cache.tables[sequence], self._expansions[sequence]
        trunk = len(table.tokens)
        table.tokens += self._tokens.to_draft(new_tokens)
        expansions.end_round(new_tokens)
        if self.recomputes_nodes:
            expansions.clear()
        elif expansions.choices:
            self._cache.keep(table, trunk, *expansions.reroot(tuple(new_tokens)))
        if len(table.tokens) > self._cache.max_length:  # it can get no further draft
            self._cache.pool.release(table)
            expansions.clear()
        self._states[sequence].lookahead = None

    def prepare(self, asks: list[Ask[Sequence]], deadline: float | None) -> None:
        self._asked, self._may_wait = {ask.sequence for ask in asks}, deadline is None
        for ask in asks:
            state = self._states[ask.sequence]
            state.verify_seconds = time.monotonic() - state.answered
            ask.budget.chain |= not self._cache.memory.trees
            if not self._ahead:
                self._cache.cut_to_excerpt(ask)
                if not self._cache.tables[ask.sequence].blocks:
                    self._expansions[ask.sequence].clear()
        if not self._ahead or deadline is None:
            self._cache.prefill(asks, deadline)
        drafting = self._begin_rounds(asks)
        for sequence, table in self._cache.tables.items():
            if not table.blocks:  # another sequence has taken them
                self._expansions[sequence].clear()
        self._cache.pool.keep_spare(len(asks))
        if self._run_passes(drafting, deadline):
            self._ahead_seconds = self._pass_seconds
        for ask in asks:
            if self._expansions[ask.sequence] in drafting:
                state = self._states[ask.sequence]
                state.lookahead, state.answered = None, time.monotonic()
            else:
                ask.prefill_ns = ask.prefill_ns or 0

    def work_ahead(self) -> bool:
        return self._ahead and (
            self._cache.prefill_ahead() or (not self.recomputes_nodes and self._draft_ahead())
        )

    def close(self, sequence: Sequence) -> None:
        super().close(sequence)
        self._samplers.close(sequence)
        del self._states[sequence]
        self._cache.pool.release(self._cache.tables.pop(sequence))
        if not self._states:
            self._cache.pool.release_spares()

    def _reserve(self, sequence: Sequence, nodes: int) -> int:
        cache, expansions = self._cache, self._expansions[sequence]
        table, compiling = cache.tables[sequence], self._states[sequence].compiling
        free = cache.max_length - len(table.tokens)
        nodes = min(nodes, free)
        is_compiling = compiling and not self._may_wait and not compiling.done()
        if nodes < 0 or uncomputed_tokens(table) > CHUNK_TOKENS or is_compiling:
            return -1
        if len(expansions.paths) + nodes > free:
            expansions.clear()
        if not cache.make_room(table, len(expansions.paths) + nodes, self._asked, self._may_wait):
            return -1
        if cache.needs_prefill(table):  # a tier has lost a block of its hit
            return -1
        cache.tables[sequence] = cache.tables.pop(sequence)
        return nodes

    def _logits(self, batch: Batch[Sequence]) -> Tensor:
        tokens: list[int] = []
        wanted: list[int] = []
        spans, tables = [], [self._cache.tables[each.sequence] for each in batch]
        for table, (expansions, paths) in zip(tables, batch.items(), strict=True):
            new = [] if paths[0] and not self.recomputes_nodes else table.tokens[table.computed :]
            nodes = expansions.paths if self.recomputes_nodes else paths
            new += self._tokens.to_draft(path[-1] for path in nodes if path)
            end = len(table.tokens) + len(expansions.paths)
            spans.append(span_of(table, end - len(new), end, expansions.parents))
            tokens += new
            wanted += range(len(tokens) - len(paths), len(tokens))
        hidden = self._model.forward(tokens, spans, self._cache.memory)
        for table in tables:
            self._cache.pool.commit(table, len(table.tokens) - 1)
        output = self._short_output(batch) or self._model.output_logits
        return self._tokens.to_target(output(self._model.normed(rows_of(hidden, wanted))))

    def _draft_ahead(self) -> bool:
        """One pass for the likeliest outcomes, if it can end before their requests are due."""
        end = time.monotonic() + self._ahead_seconds
        wanted = [
            (probability, self._expansions[sequence], path)
            for sequence, state in self._states.items()
            if self._expansions[sequence].budget and end < state.answered + state.verify_seconds
            for probability, path in self._wanted_ahead(self._expansions[sequence], state)
        ]
        if not wanted:
            return False
        batch: Batch[Sequence] = {}
        for _, expansions, path in sorted(wanted, key=lambda each: -each[0])[: self._ahead_rows]:
            batch.setdefault(expansions, []).append(path)
        self._ahead_seconds = self._expand(batch)
        # Where rows are dear, wide passes would leave no time for the trees' depth.
        if self._ahead_seconds > 2 * self._pass_seconds:
            self._ahead_rows = max(_LEAST_AHEAD_ROWS, self._ahead_rows - 2)
        elif len(wanted) >= self._ahead_rows:
            self._ahead_rows = min(CHUNK_TOKENS, self._ahead_rows + 2)
        return True

    def _wanted_ahead(
        self, expansions: Expansions[Sequence], state: _State
    ) -> list[tuple[float, Path]]:
        """The next nodes, if they can have slots."""
        cache, table = self._cache, self._cache.tables[expansions.sequence]
        bonus_tokens = MAX_BRANCHES if cache.memory.trees else 1
        state.lookahead = state.lookahead or Lookahead(expansions, bonus_tokens)
        expansions.max_nodes = min(_AHEAD_SLOTS, cache.max_length - len(table.tokens))
        room = max(0, min(self._ahead_rows, expansions.max_nodes - len(expansions.paths)))
        rows = [*islice(state.lookahead.missing(1e9 * _AHEAD_PRICE * self._pass_seconds), room)]
        return rows if rows and cache.reserve(table, len(expansions.paths) + len(rows)) else []
