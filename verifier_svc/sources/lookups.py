"""`suffix` and `recycle` together: guesses that need no model."""

from collections.abc import Collection
from weakref import WeakKeyDictionary

from draftmesh.drafting.tree import ROOT, Choices, Path, Tree
from draftmesh.sampling.noise import noise_key
from draftmesh_kernels.noise import gumbel_of
from verifier_svc.sequence import Sequence
from verifier_svc.sources.guesses import Guess
from verifier_svc.sources.ranker import Ranker
from verifier_svc.sources.recycle import Recycle
from verifier_svc.sources.suffix import Suffix
from verifier_svc.sources.text import TAIL, Evidence, Text, spell

_MEAN_NOISE = 0.577


class Lookups:
    def __init__(self, names: Collection[str]) -> None:
        self.suffix = Suffix() if Suffix.name in names else None
        self.recycle = Recycle() if Recycle.name in names else None
        self._rankers = {sampled: Ranker() for sampled in (False, True)}
        self._texts: WeakKeyDictionary[Sequence, Text] = WeakKeyDictionary()

    def after(self, sequence: Sequence) -> "Lookup":
        if sequence not in self._texts:
            self._texts[sequence] = Text(sequence.request, sequence.tokens)
        ranker = self._rankers[bool(sequence.request.sampling.temperature)]
        return Lookup(self, ranker, sequence, self._texts[sequence])


class Lookup:
    """Guesses for one sequence in one round, and then learns from the outcome."""

    def __init__(self, lookups: Lookups, ranker: Ranker, sequence: Sequence, text: Text) -> None:
        self._suffix, self._recycle, self._ranker = lookups.suffix, lookups.recycle, ranker
        self._request, self._scope, self._text = sequence.request, text.scope, text.current()
        self._common = self._recycle.common(self._scope) if self._recycle else []
        self._seen: dict[Path, tuple[Evidence, list[Guess]]] = {}

    def __call__(self, path: Path) -> list[Guess]:
        if path not in self._seen:
            tail, suffix, recycle = self._tail(path), self._suffix, self._recycle
            evidence = suffix.evidence(self._scope, self._text, tail) if suffix else []
            matched = {token for token, _, _ in evidence}
            evidence += recycle.evidence(self._scope, tail) + self._common if recycle else []
            evidence += self._noise(evidence, len(path))
            guesses = [
                (token, chance, Suffix.name if token in matched else Recycle.name)
                for token, chance in self._ranker.chances(evidence).items()
            ]
            self._seen[path] = (evidence, guesses)
        return self._seen[path][1]

    def learn(self, new: list[int], tree: Tree, ranked: list[Choices]) -> None:
        """`ranked` is the target's view after the last token and after each of the tree's nodes."""
        for depth, token in enumerate(new):
            if seen := self._seen.get(path := tuple(new[:depth])):
                self._ranker.learn(seen[0], token)
            if self._suffix:
                self._suffix.learn(self._scope, self._tail(path), token)
        if self._recycle:
            self._recycle.count(self._scope, new)
            accepted = {ROOT, *tree.path(new)}
            for (node, path), row in zip(tree.paths().items(), ranked, strict=True):
                self._recycle.remember(self._scope, self._tail(path), *row, node in accepted)

    def _tail(self, path: Path) -> str:
        return self._text[-TAIL:] + spell(path)

    def _noise(self, evidence: Evidence, depth: int) -> Evidence:
        """The verifier's own noise at that position makes some candidates likelier."""
        request, tokens = self._request, list({token for token, _, _ in evidence})
        if not (strength := min(1, request.sampling.temperature)) or not tokens:
            return []
        key = noise_key(request.sampling.seed, request.choice, len(self._text) + depth)
        values = strength * (gumbel_of(key, tokens) - _MEAN_NOISE)
        return [(t, "noise", value) for t, value in zip(tokens, values.tolist(), strict=True)]
