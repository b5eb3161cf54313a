"""Drafts from the request's predicted output, and realigns with it after the answer deviates."""

from collections import defaultdict

from draftmesh.drafting.proposer import Sequence
from draftmesh.drafting.tree import Tree, pays
from draftmesh.v1.common_pb2 import Budget

_SURE_RUN = 4  # after this many matching tokens, the alignment is trusted
_MAX_LOOK_BACK = 32


def _acceptance(run: int) -> float:
    """The longer the answer has kept to the prediction, the likelier it is to go on."""
    return max(0.2, min(0.995, 1 - 1 / (1 + float(run**1.5))))


class _Alignment:
    """An answer's alignment with its predicted output."""

    def __init__(self, sequence: Sequence) -> None:
        self.expected = list(sequence.request.prediction_token_ids)
        self.cursor = 0  # the next expected token
        self.run = 0  # how many of the answer's last tokens match those before the cursor
        self._trusted = 0  # the cursor when the run was last long
        self._answer_start = self._seen = len(sequence.request.prompt_token_ids)
        self._after: dict[int, list[int]] = defaultdict(list)  # cursors, by the token before them
        for index, token in enumerate(self.expected):
            self._after[token].append(index + 1)

    def follow(self, tokens: list[int]) -> None:
        for token in tokens[self._seen :]:
            if self.expected[self.cursor : self.cursor + 1] == [token]:
                self.cursor, self.run = self.cursor + 1, self.run + 1
            else:
                self.cursor, self.run = self._trusted, 0
            if self.run >= _SURE_RUN:
                self._trusted = self.cursor
        self._seen = len(tokens)
        if self.run < _SURE_RUN:
            self._search(tokens[max(self._answer_start, len(tokens) - _MAX_LOOK_BACK) :])

    def _search(self, tail: list[int]) -> None:
        """Moves the cursor to the longest match of `tail`; on a tie, to the nearest one ahead."""

        def rank(cursor: int) -> tuple[int, bool, int]:
            run = 0
            while (
                run < min(cursor, len(tail)) and self.expected[cursor - 1 - run] == tail[-1 - run]
            ):
                run += 1
            return run, cursor >= self._trusted, -abs(cursor - self._trusted)

        if tail and tail[-1] in self._after:
            self.cursor = max(self._after[tail[-1]], key=rank)
            self.run = rank(self.cursor)[0]


class PredictionProposer:
    def __init__(self) -> None:
        self._alignments: dict[Sequence, _Alignment] = {}

    def open(self, sequence: Sequence) -> None:
        if sequence.request.prediction_token_ids:
            self._alignments[sequence] = _Alignment(sequence)

    def close(self, sequence: Sequence) -> None:
        self._alignments.pop(sequence, None)

    def catch_up(self) -> bool:
        return False

    def propose(self, asks: dict[Sequence, Budget], deadline: float | None) -> dict[Sequence, Tree]:
        chains = {}
        for sequence in asks.keys() & self._alignments.keys():
            alignment, budget = self._alignments[sequence], asks[sequence]
            alignment.follow(sequence.tokens)
            chain = chains[sequence] = Tree()
            reach = 1.0
            for depth, token in enumerate(
                alignment.expected[alignment.cursor : alignment.cursor + budget.tokens]
            ):
                acceptance = _acceptance(alignment.run + depth)
                reach *= acceptance
                if not pays(budget, depth, reach):
                    break
                chain.add(depth - 1, token, acceptance, "prediction")
        return chains
