"""The draft model's keys and values: which sequences hold blocks, and when a prompt is read."""

import time
from collections import deque
from collections.abc import Collection
from math import inf
from statistics import median_low

from draftmesh.drafting.budget import is_priced
from draftmesh.drafting.proposer import Ask, Sequence
from draftmesh.kv.coordinator import Coordinator
from draftmesh.kv.table import BlockTable
from draftmesh.model.decoder import Decoder
from draftmesh.model.layers.cache import Kept, ModelCache
from draftmesh_kernels import Span

# Rows in a pass of prefill or of drafting ahead. Few, since a deadline or a request waits for it.
CHUNK_TOKENS = 32
_PROBING_SHARE = 0.01  # of all time, for chunks of prompts that seem too dear to prefill
# Of a long text, a draft model may read only the start, on which attention rests, and the end.
_EXCERPT_START, _LEAST_EXCERPT = 16, 96
_EXCERPT_SHARE = 0.25  # of what its drafts are expected to save. The rest of a text adds no more
MAX_STATES = 16  # sequences for which a draft model with recurrent layers drafts at a time


def span_of(table: BlockTable, start: int, end: int, parents: list[int]) -> Span:
    """A recurrent state stays before the last token, from which each pass starts again."""
    settled = max(0, min(end, len(table.tokens) - 1) - start)
    rows = (table.blocks, start, end, parents)
    return Span(*rows, windows=table.windows, state=table.state, settled=settled)


def uncomputed_tokens(table: BlockTable) -> int:
    """The last token always counts, so that a round can compute its logits."""
    return len(table.tokens) - table.computed


class DraftCache:
    def __init__(
        self, model: Decoder, pool: Coordinator, memory: ModelCache, max_length: int
    ) -> None:
        self.pool, self.memory, self.max_length = pool, memory, max_length
        # Their tokens are in the draft model's ids. The least recently drafted come first.
        self.tables: dict[Sequence, BlockTable] = {}
        self._model = model
        self._chunk_seconds = deque([0.0], maxlen=5)  # of the latest prefill chunks
        self._probe_due = inf

    def keep(self, table: BlockTable, trunk: int, accepted: list[int], kept: list[int]) -> None:
        """Commits the accepted nodes after the first `trunk` tokens, and moves up the kept ones."""
        self.memory.keep([Kept(span_of(table, trunk, trunk, []), accepted + kept)])
        self.pool.commit(table, min(trunk + len(accepted), len(table.tokens) - 1))

    def reserve(self, table: BlockTable, nodes: int, wait: bool = False) -> bool:
        """Whether the table has slots for that many nodes, and no tier is still filling it."""
        admitted = table.blocks or self._admit(table)
        if not (admitted and self.pool.grow(table, len(table.tokens) + nodes)):
            return False
        # A load that lacks a block releases the table. Admitted again, it hits what has come.
        return self.pool.finish_load(table, wait) or (not table.load and self.reserve(table, nodes))

    def make_room(
        self, table: BlockTable, nodes: int, asked: Collection[Sequence], wait: bool
    ) -> bool:
        """As `reserve`, with the blocks of sequences that are not `asked` for, if it must."""
        idle = (each for other, each in self.tables.items() if each.blocks and other not in asked)
        while not self.reserve(table, nodes, wait):
            if table.load or (victim := next(idle, None)) is None:
                return False
            self.pool.release(victim)
        return True

    def needs_prefill(self, table: BlockTable) -> bool:
        """A round's first pass takes fewer tokens along."""
        return uncomputed_tokens(table) > CHUNK_TOKENS and len(table.tokens) <= self.max_length

    def cut_to_excerpt(self, ask: Ask[Sequence]) -> None:
        """If the text has outgrown the model's context, or if reading all of it would not pay."""
        table, budget, most = self.tables[ask.sequence], ask.budget, self.max_length // 2
        is_long = len(table.tokens) > self.max_length
        if budget.HasField("prefill_ns") and is_priced(budget):
            token_ns = self._token_ns() or inf
            paying = max(_LEAST_EXCERPT, int(_EXCERPT_SHARE * budget.prefill_ns / token_ns))
            unread = uncomputed_tokens(table) - CHUNK_TOKENS
            if unread > paying and not table.blocks:
                unread -= self.pool.lookup(table, len(table.tokens) - 1)
            is_long, most = is_long or unread > paying, min(most, paying)
        if is_long and most >= _LEAST_EXCERPT:
            self.pool.release(table)
            excerpt = table.tokens[:_EXCERPT_START] + table.tokens[_EXCERPT_START - most :]
            self.tables[ask.sequence] = BlockTable(table.request, excerpt)

    def prefill(self, asks: list[Ask[Sequence]], deadline: float | None) -> None:
        """One sequence after another, so that each can reuse the blocks of those before it."""
        asked = {ask.sequence for ask in asks}
        behind = [ask for ask in asks if self.needs_prefill(self.tables[ask.sequence])]
        end = inf if deadline is None else deadline
        if len(behind) < len(asks):  # the others need time for their drafts
            end = (time.monotonic() + end) / 2
        chunk_seconds = 0.0  # so that a short deadline still lets one chunk through
        for ask in sorted(behind, key=lambda ask: uncomputed_tokens(self.tables[ask.sequence])):
            table, started = self.tables[ask.sequence], time.monotonic_ns()
            if not self._prefill_pays(table, ask):
                self._probe(table)
                continue
            while (
                self.needs_prefill(table)
                and time.monotonic() + chunk_seconds < end
                and self._prefill_pays(table, ask)
                and self.make_room(table, 0, asked, wait=deadline is None)
            ):
                self._prefill_chunk(table)
                chunk_seconds = median_low(self._chunk_seconds)
            ask.prefill_ns = time.monotonic_ns() - started

    def prefill_ahead(self) -> bool:
        """One chunk, if any is due. Sequences that decode come before those that may be queued."""
        for sequence in sorted(
            self.tables, key=lambda each: len(each.tokens) == len(each.request.prompt_token_ids)
        ):
            if self.needs_prefill(table := self.tables[sequence]) and self.reserve(table, 0):
                self._prefill_chunk(table)
                return True
        return False

    def _admit(self, table: BlockTable) -> bool:
        if self.memory.states and sum(bool(t.blocks) for t in self.tables.values()) >= MAX_STATES:
            return False
        return self.pool.admit(table, len(table.tokens) - 1)

    def _token_ns(self) -> float:
        """Of a prefill; 0 until it has been timed."""
        return 1e9 * median_low(self._chunk_seconds) / CHUNK_TOKENS

    def _prefill_pays(self, table: BlockTable, ask: Ask[Sequence]) -> bool:
        budget, token_ns = ask.budget, self._token_ns()
        tokens = uncomputed_tokens(table)
        if not budget.HasField("prefill_ns") or tokens * token_ns <= budget.prefill_ns:
            return True
        hit = 0 if table.blocks else self.pool.lookup(table, len(table.tokens) - 1)
        return (tokens - hit - CHUNK_TOKENS) * token_ns <= budget.prefill_ns

    def _probe(self, table: BlockTable) -> None:
        """Times a chunk now and then, so that long prompts are tried again after a slow period."""
        if time.monotonic() >= self._probe_due:
            had_blocks = bool(table.blocks)
            if self.reserve(table, 0):
                self._prefill_chunk(table)
            if not had_blocks:
                self.pool.release(table)

    def _prefill_chunk(self, table: BlockTable) -> None:
        if self.needs_prefill(table):  # unless the prefix cache has just covered it
            started = time.monotonic()
            span = span_of(table, table.computed, table.computed + CHUNK_TOKENS, [])
            hidden = self._model.forward(table.tokens[span.start : span.end], [span], self.memory)
            hidden[-1:].cpu()  # waits for the device
            self._chunk_seconds.append(time.monotonic() - started)
            self._probe_due = started + self._chunk_seconds[-1] / _PROBING_SHARE
            self.pool.commit(table, span.end)
