"""Makes each sequence's draft of all that its sources offer. Nothing else writes a draft."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from draftmesh.drafting.tree import Choices
from verifier_svc.round import Source
from verifier_svc.scheduler import Chunk
from verifier_svc.sequence import Sequence
from verifier_svc.sources.guesses import Guesser, best_tree, guesser_of
from verifier_svc.sources.lookups import Lookup, Lookups

if TYPE_CHECKING:
    from verifier_svc.sources.self_drafter import SelfDrafter

Reserve = Callable[[Sequence, int], int]  # asks for draft slots, and gives how many there are


class Composer:
    def __init__(self, lookups: Lookups | None = None, copy: "SelfDrafter | None" = None) -> None:
        self._lookups, self._copy = lookups, copy
        self._open: WeakKeyDictionary[Sequence, Lookup] = WeakKeyDictionary()

    @property
    def sources(self) -> list[Source]:
        having = {Source.LOOKUP: self._lookups, Source.SELF: self._copy and self._copy.ready()}
        return [source for source, has in having.items() if has]

    def compose(self, sequences: list[Sequence], reserve: Reserve) -> None:
        guessers = {sequence: self._guessers(sequence) for sequence in sequences}
        # The copy reads the target's cache, which must be complete.
        asking = {
            s: its
            for s, its in guessers.items()
            if Source.SELF in s.round.offers and s.stepped_ns and s.backlog == 1
            if not (s.table.load or s.table.restore)
        }
        if self._copy and asking:
            for sequence, guesser in self._copy.draft(asking, reserve).items():
                guessers[sequence].insert(0, guesser)
        for sequence, its in guessers.items():
            offers = sequence.round.offers
            if [source for source in offers if offers[source].tree] == [Source.LOOKUP]:
                sequence.draft = offers[Source.LOOKUP].tree
            else:
                sequence.draft = best_tree(its, sequence.round.budget, sequence.stop_tokens)
            sequence.round.composed = True

    def learn(
        self, chunks: list[Chunk], rank: Callable[[list[Chunk]], list[list[Choices]]]
    ) -> None:
        """Call once the chunks' new tokens are appended. `rank` reads their logits."""
        if self._copy:
            self._copy.learn()
        chunks = [chunk for chunk in chunks if chunk.samples and chunk.sequence in self._open]
        if not (self._lookups and chunks):
            return
        started = time.monotonic_ns()
        ranks = rank(chunks) if self._lookups.recycle else [[] for _ in chunks]
        for chunk, ranked in zip(chunks, ranks, strict=True):
            new = chunk.sequence.tokens[chunk.end :]
            self._open.pop(chunk.sequence).learn(new, chunk.tree, ranked)
        share_ns = (time.monotonic_ns() - started) // len(chunks)
        for chunk in chunks:
            chunk.sequence.round.offers[Source.LOOKUP].ns += share_ns

    def _guessers(self, sequence: Sequence) -> list[Guesser]:
        offers = sequence.round.offers
        # Of a head and the drafter, the one with the likelier first token is believed first.
        trees = [offers[s].tree for s in (Source.HEAD, Source.DRAFTER) if s in offers]
        trees = sorted(filter(None, trees), key=lambda tree: -max(tree.reach()))
        guessers = list(map(guesser_of, trees))
        if self._lookups and (offer := offers.get(Source.LOOKUP)):
            started = time.monotonic_ns()
            if sequence not in self._open:
                self._open[sequence] = self._lookups.after(sequence)
            guessers.append(self._open[sequence])
            offer.tree = best_tree(guessers[-1:], sequence.round.budget, sequence.stop_tokens)
            offer.ns += time.monotonic_ns() - started
        return guessers
