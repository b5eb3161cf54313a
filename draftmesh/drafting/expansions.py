"""The nodes that a model has computed past one sequence's end, and those that it should next.

A node's choices depend only on the text up to it. So a tree comes out the same whether its nodes
were computed in this round or ahead of it, and only the missing ones need a pass.
"""

from itertools import takewhile
from typing import Generic, NamedTuple

from draftmesh.drafting.budget import branches, is_priced, prices
from draftmesh.drafting.calibration import Calibration, Candidate, candidates, joint_evidence
from draftmesh.drafting.grower import Guess, Guesser, grow, merge_guesses
from draftmesh.drafting.proposer import S
from draftmesh.drafting.ranker import Evidence
from draftmesh.drafting.tree import ROOT, Choices, Path
from draftmesh.sampling.sampler import Sampler
from draftmesh.v1.common_pb2 import Budget

# Where other proposers guess on below an accepted node, it brings this many tokens on average.
_TOKENS_PER_HIT = 1.4
_SURE = 0.97  # a model adds nothing to guesses that are together this likely
# A drafting model's rows are cheaper than the target's, so it also tries less likely guesses.
_EXTRA_ROWS, _PRICE_SHARE, _LEAST_PATH_PROB = 2, 0.5, 0.015


class Row(NamedTuple):
    """A node that the model has yet to compute."""

    path: Path
    path_prob: float
    gain: float  # the accepted tokens that its choices are expected to add


class Expansions(Generic[S]):
    """The nodes' keys and values follow the sequence's, in the order of `paths`."""

    def __init__(self, sequence: S, source: str, calibration: Calibration, fresh: Calibration):
        """A fixed budget goes by the `fresh` calibration, which never learns."""
        self.sequence = sequence
        self.budget: Budget | None = None  # while the model drafts in a round
        self.max_nodes = 0
        self._source, self._learnt, self._fresh = source, calibration, fresh
        self._sampled = bool(sequence.request.sampling.temperature)
        # Of this round:
        self._calibration, self._widened = fresh, Budget()
        self._samplers: dict[Path, Sampler] = {}
        self._lookups: list[Guesser] = []
        self._evidence: dict[Path, Evidence] = {}  # for the guesses, if lookups had a say
        self.clear()

    def clear(self) -> None:
        self.choices: dict[Path, Choices] = {}
        self.paths: list[Path] = []
        self.parents: list[int] = []
        self._slots: dict[Path, int] = {(): ROOT}
        self._guesses: dict[Path, list[Guess]] = {}
        self.budget = None

    def begin_round(
        self, budget: Budget, sampler: Sampler, slots: int, lookups: list[Guesser]
    ) -> None:
        """`slots` is how many nodes there is room for, the computed ones included."""
        self.budget, self.max_nodes = budget, slots
        self._samplers, self._guesses, self._evidence = {(): sampler}, {}, {}
        self._lookups = lookups if is_priced(budget) else []
        self._calibration = self._learnt if is_priced(budget) else self._fresh
        self._widened = _widened(budget)

    def sampler(self, path: Path) -> Sampler:
        """The verifier's own settings and noise, so that the two tend to sample the same token."""
        if path not in self._samplers:
            self._samplers[path] = self.sampler(path[:-1]).after(path[-1])
        return self._samplers[path]

    def guess(self, path: Path) -> list[Guess]:
        if path not in self._guesses and self.budget and self.choices_after(path):
            acceptance = self._calibration.acceptance
            own = {token: acceptance(kind, share) for token, kind, share in self._candidates(path)}
            if self._lookups:
                own = self._weighed_with_lookups(path, own)
            best = [*own][: branches(self.budget)]
            self._guesses[path] = [(token, own[token], self._source) for token in best]
        return self._guesses.get(path, [])

    def choices_after(self, path: Path) -> Choices | None:
        return self.choices.get(path)

    def missing(self, others: list[Guesser], stage: bool, stem: Path = ()) -> list[Row]:
        """The nodes without choices in the best tree below `stem`, likeliest first.

        If it may `stage` them, these include the `others`' guesses, and guesses below those.
        """
        assert self.budget
        budget, stops = self.budget, self.sequence.stop_tokens
        guessers: list[Guesser] = [(lambda path: self.guess(stem + path)) if stem else self.guess]
        guessers += others
        # Another's guess could be outside the grammar, or make a chain branch.
        stage = stage and bool(others) and not (self.sequence.request.grammar or budget.chain)
        tree = grow(guessers, self._widened if stage else budget, stops)
        path_probs = tree.path_probs()
        bar = _bar(budget, path_probs)
        first_choice = self._calibration.first_choice
        tokens_per_hit = _TOKENS_PER_HIT if others else 1
        rows_below = (tokens_per_hit - 1) * bar * is_priced(budget)  # what the others' guesses cost
        rows = []
        confirmed: dict[Path, float] = {}  # each row's path probability, if the model agrees
        for path_prob, path in zip([1.0, *path_probs], tree.paths().values(), strict=True):
            ends = path and (path[-1] in stops or len(path) >= budget.tokens)
            if ends or self.choices_after(stem + path):
                continue
            if path and not stage and all(path[-1] != own[0] for own in guessers[0](path[:-1])):
                continue
            parent_prob = confirmed.get(path[:-1]) if path else None
            prob = parent_prob * first_choice**0.5 if parent_prob else path_prob
            if prob > 0 and prob >= bar:
                confirmed[path] = prob
                guessed = [prob * each for each, _ in merge_guesses(others, path).values()]
                unguessed = prob - sum([each for each in guessed if each >= bar]) / _SURE
                gain = first_choice * max(0, tokens_per_hit * unguessed - bar - rows_below)
                if gain or stage or not path:
                    rows.append(Row(stem + path, path_prob, gain * min(1, path_prob / prob)))
        return rows[: self.max_nodes - len(self.paths) + (() not in self.choices)]

    def place(self, path: Path) -> None:
        """Gives a node the next slot. The root has its own, in the sequence."""
        if path:
            self._slots[path] = len(self.paths)
            self.paths.append(path)
            self.parents.append(self._slots[path[:-1]])

    def end_round(self, new_tokens: list[int]) -> None:
        """Calibrates on the tokens that the target has gone on to commit."""
        if self.budget and is_priced(self.budget):
            for depth, outcome in enumerate(new_tokens):
                for token, kind, share in self._candidates(tuple(new_tokens[:depth])):
                    self._learnt.record(kind, share, token == outcome)
                if evidence := self._evidence.get(tuple(new_tokens[:depth])):
                    self._learnt.with_lookups.learn(evidence, outcome)
        self.budget, self._samplers, self._guesses = None, {}, {}

    def reroot(self, tokens: Path) -> tuple[list[int], list[int]]:
        """Keeps only what lies under these tokens.

        Returns the former slots of the nodes that carry them, and of those that stay.
        """
        slots, choices, depth = self._slots, self.choices, len(tokens)
        steps = (tokens[:end] for end in range(1, depth + 1))
        accepted = [slots[path] for path in takewhile(slots.__contains__, steps)]
        self.clear()
        for path in (path for path in choices if path[:depth] == tokens):
            self.choices[path[depth:]] = choices[path]
            self.place(path[depth:])
        return accepted, [slots[tokens + path] for path in self.paths]

    def _weighed_with_lookups(self, path: Path, own: dict[int, float]) -> dict[int, float]:
        """Likeliest first. A lookup knows the whole text, and how the target went on in it."""
        looked_up = {token: p for token, (p, _) in merge_guesses(self._lookups, path).items()}
        self._evidence[path] = joint_evidence(own, looked_up)
        joint = self._learnt.with_lookups.probabilities(self._evidence[path])
        return {token: joint[token] for token in sorted(own, key=joint.__getitem__, reverse=True)}

    def _candidates(self, path: Path) -> list[Candidate]:
        tokens, shares = self.choices_after(path) or ([], [])
        return candidates(tokens, shares, self._sampled)


def slots_wanted(budget: Budget, with_others: bool = False) -> int:
    """One for each guess, and as many again for the nodes that a tree goes on to prune."""
    if with_others:
        return 2 * (budget.tokens + _EXTRA_ROWS * is_priced(budget))
    return budget.tokens if branches(budget) == 1 else 2 * budget.tokens


def _widened(budget: Budget) -> Budget:
    if not is_priced(budget):
        return budget
    shares = [max(_LEAST_PATH_PROB, _PRICE_SHARE * price) for price in prices(budget)]
    shares += shares[-1:] * _EXTRA_ROWS
    return Budget(tokens=len(shares), min_acceptance=shares, token_ns=budget.token_ns)


def _bar(budget: Budget, path_probs: list[float]) -> float:
    """What a new node must beat to join the draft: the weakest node, or one more row's price."""
    weakest = 1.0
    for price, path_prob in zip(prices(budget), [*path_probs, -1], strict=False):
        if path_prob < price:
            return min(weakest, price)
        weakest = path_prob
    return weakest
