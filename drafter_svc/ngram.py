"""Drafts by looking up what followed the last few tokens before."""

import heapq
import time
from collections.abc import Hashable

from drafter_svc.ngram_index import NgramIndex
from draftmesh.drafting.proposer import Sequence
from draftmesh.drafting.tree import ROOT, Tree, pays
from draftmesh.v1.common_pb2 import Budget

_PIECE_TOKENS = 256  # tokens indexed between deadline checks
# How often the next token is among the continuations of a match of 1, 2, ... tokens, as measured
# on SmolLM2-1.7B's answers.
_CHANCE_BY_MATCH = (0.3, 0.55, 0.68, 0.72)


class NgramProposer:
    def __init__(self, index: NgramIndex, shared: bool) -> None:
        self._index = index
        self._shared = shared
        self._indexed: dict[Sequence, int] = {}

    def open(self, sequence: Sequence) -> None:
        self._indexed[sequence] = 0

    def close(self, sequence: Sequence) -> None:
        indexed = self._indexed.pop(sequence)
        if self._shared:
            self._index.add(self._scope(sequence), sequence.tokens, indexed, len(sequence.tokens))
        else:
            self._index.remove(self._scope(sequence), sequence.tokens[:indexed])

    def catch_up(self) -> bool:
        return any(self._index_piece(sequence) for sequence in self._indexed)

    def propose(self, asks: dict[Sequence, Budget], deadline: float | None) -> dict[Sequence, Tree]:
        for sequence in asks:
            while self._index_piece(sequence) and (deadline is None or time.monotonic() < deadline):
                pass
        return {sequence: self._grow(sequence, budget) for sequence, budget in asks.items()}

    def _scope(self, sequence: Sequence) -> Hashable:
        return sequence.request.cache_salt if self._shared else sequence

    def _index_piece(self, sequence: Sequence) -> bool:
        start = self._indexed[sequence]
        end = self._indexed[sequence] = min(len(sequence.tokens), start + _PIECE_TOKENS)
        self._index.add(self._scope(sequence), sequence.tokens, start, end)
        return end > start

    def _grow(self, sequence: Sequence, budget: Budget) -> Tree:
        """Adds the likeliest continuation of any path, until the budget is spent."""
        tree = Tree()
        # -reach, parent, the path's last tokens, acceptance
        candidates: list[tuple[float, int, list[int], float]] = []
        node, reach, tail = ROOT, 1.0, sequence.tokens[-self._index.max_match :]
        while True:
            size, continuations = self._index.lookup(self._scope(sequence), tail)
            for rank, token in enumerate(continuations):
                # Each continuation is taken to be half as likely as the one preferred to it.
                share = 0.5 ** (rank + 1) / (1 - 0.5 ** len(continuations))
                acceptance = share * _CHANCE_BY_MATCH[min(size, len(_CHANCE_BY_MATCH)) - 1]
                heapq.heappush(candidates, (-reach * acceptance, node, [*tail, token], acceptance))
            if not candidates or not pays(budget, len(tree), -candidates[0][0]):
                return tree
            negated, parent, tail, acceptance = heapq.heappop(candidates)
            node, reach = tree.add(parent, tail[-1], acceptance, "ngram"), -negated
