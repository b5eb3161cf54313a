"""`ngram`: guesses what followed the longest match of the last few tokens."""

from dataclasses import dataclass, field
from itertools import islice

from draftmesh.drafting.grower import Guess
from draftmesh.drafting.index import NgramIndex, match_ends, spell
from draftmesh.drafting.proposer import Ask, Proposer, Sequence
from draftmesh.drafting.proposers import Context
from draftmesh.drafting.tree import Path

_MAX_CONTINUATIONS = 8
_MAX_OCCURRENCES = 64  # that are searched for different continuations
_PIECE_TOKENS = 256  # indexed at a time, since a request may be waiting
# How often the next token is among the continuations of a match of 1, 2, ... tokens, as measured
# on SmolLM2-1.7B's answers.
_HIT_RATES = (0.3, 0.55, 0.68, 0.72)


@dataclass
class _State:
    text: str
    indexed: int = 0  # leading tokens that other sequences can find
    guessed: dict[Path, list[Guess]] = field(default_factory=dict)  # in this round


class NgramProposer(Proposer[Sequence]):
    name, is_lookup = "ngram", True

    def __init__(
        self, max_match: int, prefer_newest: bool, keep_all: bool, max_entries: int, shared: bool
    ) -> None:
        kept = _MAX_CONTINUATIONS if keep_all else 1
        self.index = NgramIndex(range(1, max_match + 1), max_entries, kept, prefer_newest)
        self._max_match, self._shared = max_match, shared
        self._states: dict[Sequence, _State] = {}

    @classmethod
    def create(cls, context: Context) -> list["NgramProposer"]:
        options = context.options
        newest, keep_all = options.ngram_prefer == "newest", options.ngram_keep == "all"
        shared = options.ngram_pool == "shared"
        return [cls(options.ngram_max_match, newest, keep_all, options.ngram_max_entries, shared)]

    def open(self, sequence: Sequence) -> None:
        self._states[sequence] = _State(spell(sequence.tokens))

    def advance(self, sequence: Sequence, new_tokens: list[int]) -> None:
        self._states[sequence].text += spell(new_tokens)
        self._states[sequence].guessed = {}

    def prepare(self, asks: list[Ask[Sequence]], deadline: float | None) -> None:
        """Searches now, so that the time counts as its own. A model asks again for each pass."""
        for ask in asks:
            ask.draft(only=self)

    def guess(self, sequence: Sequence, path: Path) -> list[Guess]:
        state = self._states[sequence]
        if path not in state.guessed:
            tail = state.text[-self._max_match :] + spell(path)
            state.guessed[path] = self._look_up(hash(sequence.tenant), state.text, tail)
        return state.guessed[path]

    def work_ahead(self) -> bool:
        return self._shared and any(map(self._index_piece, self._states))

    def close(self, sequence: Sequence) -> None:
        while self._shared and self._index_piece(sequence):
            pass
        del self._states[sequence]

    def _look_up(self, scope: int, text: str, tail: str) -> list[Guess]:
        index = self.index
        ends, known = match_ends(text, tail, index.sizes), index.in_others(scope, tail)
        if not (size := max([0, *ends, *known])):
            return []
        found = index.in_text(text, tail[-size:], ends[size]) if size in ends else known[size]
        tokens = [*map(ord, dict.fromkeys(islice(found, _MAX_OCCURRENCES)))][: index.kept]
        # Each continuation is taken to be half as likely as the one preferred to it.
        scale = _HIT_RATES[min(size, len(_HIT_RATES)) - 1] / (1 - 0.5 ** len(tokens))
        return [(token, scale * 0.5**rank, self.name) for rank, token in enumerate(tokens, 1)]

    def _index_piece(self, sequence: Sequence) -> bool:
        state = self._states[sequence]
        piece = range(state.indexed, min(len(state.text), state.indexed + _PIECE_TOKENS))
        for position in piece:
            tail = state.text[max(0, position - self._max_match) : position]
            self.index.add(hash(sequence.tenant), tail, sequence.tokens[position])
        state.indexed = piece.stop
        return bool(piece)
