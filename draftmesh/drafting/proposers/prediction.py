"""Drafts from the request's predicted output, and realigns with it after the answer deviates."""

from draftmesh.drafting.grower import Guess
from draftmesh.drafting.index import spell
from draftmesh.drafting.proposer import Proposer, Sequence
from draftmesh.drafting.tree import Path

_SURE_RUN = 4  # after this many matching tokens, the alignment is trusted
_MAX_LOOK_BACK = 32


class _Alignment:
    """An answer's alignment with its predicted output."""

    def __init__(self, expected: str) -> None:
        self.expected = expected
        self.cursor = 0  # the next expected token
        self.run = 0  # how many of the answer's last tokens match those before the cursor
        self._trusted = 0  # the cursor when the run was last long
        self._tail = ""  # of the answer

    def follow(self, new: str) -> None:
        for token in new:
            if self.expected.startswith(token, self.cursor):
                self.cursor, self.run = self.cursor + 1, self.run + 1
            else:
                self.cursor, self.run = self._trusted, 0
            if self.run >= _SURE_RUN:
                self._trusted = self.cursor
        self._tail = (self._tail + new)[-_MAX_LOOK_BACK:]
        if self.run < _SURE_RUN:
            self._search()

    def _search(self) -> None:
        """Moves the cursor to the tail's longest match: the nearest ahead, or else behind."""
        # A longer match is a shorter one too, so each search goes on from where the last ended.
        ahead = behind = self._trusted
        for size in range(1, len(self._tail) + 1):
            ngram = self._tail[-size:]
            if (start := self.expected.find(ngram, max(0, ahead - size))) >= 0:
                ahead = start + size
            elif (start := self.expected.rfind(ngram, 0, behind)) >= 0:
                ahead, behind = len(self.expected), start + size
            else:
                return
            self.cursor, self.run = start + size, size


class PredictionProposer(Proposer[Sequence]):
    name, is_per_request = "prediction", True

    def __init__(self) -> None:
        self._alignments: dict[Sequence, _Alignment] = {}

    def open(self, sequence: Sequence) -> None:
        if predicted := sequence.request.prediction_token_ids:
            self._alignments[sequence] = _Alignment(spell(predicted))
            self.advance(sequence, sequence.request.generated_token_ids[:])

    def advance(self, sequence: Sequence, new_tokens: list[int]) -> None:
        if alignment := self._alignments.get(sequence):
            alignment.follow(spell(new_tokens))

    def drafts_for(self, sequence: Sequence) -> bool:
        return sequence in self._alignments

    def guess(self, sequence: Sequence, path: Path) -> list[Guess]:
        alignment = self._alignments[sequence]
        ahead = alignment.expected[alignment.cursor : alignment.cursor + len(path) + 1]
        if len(ahead) <= len(path) or ahead[:-1] != spell(path):
            return []
        # The longer the answer has kept to the prediction, the likelier it is to go on.
        acceptance = 1 - 1 / (1 + (alignment.run + len(path)) ** 1.5)
        return [(ord(ahead[-1]), max(0.2, min(0.998, acceptance)), self.name)]

    def close(self, sequence: Sequence) -> None:
        self._alignments.pop(sequence, None)
