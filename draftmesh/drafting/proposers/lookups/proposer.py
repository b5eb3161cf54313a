"""Weighs the evidence of `suffix` and `recycle` together, and learns from the outcomes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from draftmesh.config.drafters import LOOKUPS
from draftmesh.drafting.grower import Guess
from draftmesh.drafting.index import spell
from draftmesh.drafting.lru import LruTable
from draftmesh.drafting.proposer import MAX_TENANTS, Ask, Proposer, Sequence
from draftmesh.drafting.proposers.lookups.recycle import RUNNERS_UP, Recycle
from draftmesh.drafting.proposers.lookups.suffix import MAX_MATCH, Suffix
from draftmesh.drafting.ranker import Evidence, Ranker
from draftmesh.drafting.tree import ROOT, Choices, Path
from draftmesh.sampling.noise import noise_key
from draftmesh_kernels.noise import gumbel_of

_MEAN_NOISE = 0.577
# Fitted to answers of SmolLM2-1.7B and granite-3.1-1b-a400m, but for long matches with earlier
# answers, which those lack. They are only where learning starts.
_PRIOR = {
    "bias": -3.3,
    **{"own 1": 0.3, "own 2": 0.5, "own 3": 0.3, "own 4": 0.3, "own 6": 0.6, "own 10": 0.1},
    **{"own 16": 2.6, "own 32": 1.7, "older 1": 0.8, "older 2": 0.5},
    **{"disputed": -1.3, "rival": 1.3, "in answer": -1.3},
    **{"earlier 2": -0.9, "earlier 3": -0.5, "earlier 6": 0.5, "earlier 10": 1, "earlier 16": 4.3},
    **{"after piece": 1.6, "after word": 1.7, "after digit": 1.6, "after stop": 0.5},
    **{"next piece": 2.1, "next word": 0.8, "next digit": 1.6, "next stop": 0.9},
    **{"after other": 1.1, "next other": 1.0},
    **{"ranked 1": 0.5, "share 1": 0.5, "ranked 2": 0.6, "share 2": 0.3, "common": 0.1},
    "noise": 0.8,
}
# From a step's outputs and a count, the target's best tokens after each row that it verified.
TopTokens = Callable[[list[Any], int], list[list[Choices]]]


@dataclass
class _State:
    ranker: Ranker
    text: str = ""  # as of the last round that asked
    # Of this round:
    common: Evidence = field(default_factory=list)
    guessed: dict[Path, tuple[Evidence, list[Guess]]] = field(default_factory=dict)

    def tail(self, path: Path) -> str:
        return self.text[-MAX_MATCH:] + spell(path)


class Lookups(Proposer[Sequence]):
    name, is_lookup = "lookup", True

    def __init__(
        self, names: Collection[str], top_tokens: TopTokens, bytes_of: Callable[[int], bytes]
    ) -> None:
        self._suffix = Suffix(bytes_of) if Suffix.name in names else None
        self._recycle = Recycle() if Recycle.name in names else None
        self._top_tokens = top_tokens
        self._rankers: LruTable[Ranker] = LruTable(MAX_TENANTS)
        self._states: dict[Sequence, _State] = {}

    @classmethod
    def create(cls, context: Any) -> list["Lookups"]:
        names = [name for name in LOOKUPS if name in context.options.drafters]
        runner = context.runner
        return [cls(names, runner.top_tokens, runner.samplers.factory.grammars.bytes_of)]

    def open(self, sequence: Sequence) -> None:
        sampled = bool(sequence.request.sampling.temperature)
        ranker = self._rankers.get_or_create((sequence.tenant, sampled), lambda: Ranker(_PRIOR))
        self._states[sequence] = _State(ranker)

    def guess(self, sequence: Sequence, path: Path) -> list[Guess]:
        state, scope = self._states[sequence], sequence.text_scope
        if guessed := state.guessed.get(path):
            return guessed[1]
        if not state.guessed:
            state.text += spell(sequence.tokens[len(state.text) :])
            state.common = self._recycle.common(scope) if self._recycle else []
        tail, prompt = state.tail(path), len(sequence.request.prompt_token_ids)
        evidence = self._suffix.evidence(scope, state.text, tail, prompt) if self._suffix else []
        matched = {token for token, _, _ in evidence}
        if self._recycle:
            evidence += self._recycle.evidence(scope, tail) + state.common
        if evidence and sequence.request.sampling.temperature:
            evidence += _noise(sequence, evidence, len(path))
        guesses = [
            (token, probability, Suffix.name if token in matched else Recycle.name)
            for token, probability in state.ranker.probabilities(evidence).items()
        ]
        state.guessed[path] = (evidence, guesses)
        return guesses

    def observe(self, outputs: list[Any], asks: list[Ask[Sequence]]) -> None:
        """It learns only from rounds that asked it, so it costs nothing when it is left out."""
        outputs = [o for o in outputs if self._states[o.sequence].guessed and o.new_tokens]
        if self._recycle and outputs:
            self._remember(self._recycle, outputs)
        for output in outputs:
            state, new_tokens = self._states[output.sequence], output.new_tokens
            for depth, token in enumerate(new_tokens):
                if guessed := state.guessed.get(path := tuple(new_tokens[:depth])):
                    state.ranker.learn(guessed[0], token)
                if self._suffix:
                    self._suffix.index.add(output.sequence.text_scope, state.tail(path), token)
            state.guessed = {}

    def close(self, sequence: Sequence) -> None:
        del self._states[sequence]

    def _remember(self, recycle: Recycle, outputs: list[Any]) -> None:
        # Prompt rows are not recycled: they would add 3 to 6% to the tokens a step, and their
        # logits cost the prefill as much.
        for output, rows in zip(outputs, self._top_tokens(outputs, RUNNERS_UP), strict=True):
            state, scope = self._states[output.sequence], output.sequence.text_scope
            recycle.count(scope, output.new_tokens)
            accepted = {ROOT, *output.path}
            for (node, path), row in zip(output.chunk.tree.paths().items(), rows, strict=True):
                recycle.remember(scope, state.tail(path), *row, node in accepted)


def _noise(sequence: Sequence, evidence: Evidence, depth: int) -> Evidence:
    """The verifier's own noise at that position makes some candidates likelier."""
    request, tokens = sequence.request, list({token for token, _, _ in evidence})
    key = noise_key(request.sampling.seed, request.choice, len(sequence.tokens) + depth)
    weight = min(1, request.sampling.temperature)
    noise = zip(tokens, gumbel_of(key, tokens), strict=True)
    return [(token, "noise", weight * (value - _MEAN_NOISE)) for token, value in noise]
