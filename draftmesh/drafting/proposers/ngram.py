"""`ngram`: guesses what followed the longest match of the last few tokens."""

from itertools import islice
from operator import itemgetter

from draftmesh.drafting.grower import Guess
from draftmesh.drafting.index import NgramIndex, spell
from draftmesh.drafting.proposer import Proposer, Sequence
from draftmesh.drafting.proposers import Context
from draftmesh.drafting.tree import Path

_MAX_CONTINUATIONS = 8
_MAX_OCCURRENCES = 64  # that are searched for different continuations
_PIECE_TOKENS = 256  # indexed at a time, since a request may be waiting
# How often the next token is among the continuations of a match of 1, 2, ... tokens, as measured
# on SmolLM2-1.7B's answers.
_HIT_RATES = (0.3, 0.55, 0.68, 0.72)


class NgramProposer(Proposer[Sequence]):
    name, is_lookup = "ngram", True

    def __init__(
        self, max_match: int, prefer_newest: bool, keep_all: bool, max_entries: int, shared: bool
    ) -> None:
        kept = _MAX_CONTINUATIONS if keep_all else 1
        self.index = NgramIndex(range(1, max_match + 1), max_entries, kept, prefer_newest)
        self._max_match, self._shared = max_match, shared
        self._texts: dict[Sequence, str] = {}
        self._indexed: dict[Sequence, int] = {}  # leading tokens that other sequences can find

    @classmethod
    def create(cls, context: Context) -> list["NgramProposer"]:
        options = context.options
        newest, keep_all = options.ngram_prefer == "newest", options.ngram_keep == "all"
        shared = options.ngram_pool == "shared"
        return [cls(options.ngram_max_match, newest, keep_all, options.ngram_max_entries, shared)]

    def open(self, sequence: Sequence) -> None:
        self._texts[sequence], self._indexed[sequence] = spell(sequence.tokens), 0

    def advance(self, sequence: Sequence, new_tokens: list[int]) -> None:
        self._texts[sequence] += spell(new_tokens)

    def guess(self, sequence: Sequence, path: Path) -> list[Guess]:
        index, text = self.index, self._texts[sequence]
        tail = text[-self._max_match :] + spell(path)
        matches = [
            *index.in_text(text, tail, index.sizes),
            *index.in_others(hash(sequence.tenant), tail),
        ]
        if not matches:
            return []
        size, found = max(matches, key=itemgetter(0))
        tokens = [*dict.fromkeys(islice(found, _MAX_OCCURRENCES))][: index.kept]
        # Each continuation is taken to be half as likely as the one preferred to it.
        scale = _HIT_RATES[min(size, len(_HIT_RATES)) - 1] / (1 - 0.5 ** len(tokens))
        return [(token, scale * 0.5**rank, self.name) for rank, token in enumerate(tokens, 1)]

    def work_ahead(self) -> bool:
        return any(map(self._index_piece, self._texts))

    def close(self, sequence: Sequence) -> None:
        while self._index_piece(sequence):
            pass
        del self._texts[sequence], self._indexed[sequence]

    def _index_piece(self, sequence: Sequence) -> bool:
        text, start = self._texts[sequence], self._indexed[sequence]
        piece = range(start, min(len(text), start + _PIECE_TOKENS) if self._shared else start)
        for position in piece:
            tail = text[max(0, position - self._max_match) : position]
            self.index.add(hash(sequence.tenant), tail, sequence.tokens[position])
        self._indexed[sequence] = piece.stop
        return bool(piece)
