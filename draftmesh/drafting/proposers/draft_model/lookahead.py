from collections.abc import Iterator

from draftmesh.drafting.budget import is_priced
from draftmesh.drafting.expansions import Expansions
from draftmesh.drafting.grower import grow
from draftmesh.drafting.proposer import Sequence
from draftmesh.drafting.tree import Path

_OUTCOMES = 24


class Lookahead:
    """Grows the next round's trees for the likeliest outcomes of a draft that is being verified.

    An outcome is an accepted path and a bonus token (arXiv 2603.03251). The model ranks bonus
    tokens under the noise that the verifier will use, so sampling makes them no harder to guess.
    The next round's budget is taken to be this round's.
    """

    def __init__(self, expansions: Expansions[Sequence], bonus_tokens: int) -> None:
        """`bonus_tokens` is how many of a node's choices may be tried."""
        assert expansions.budget
        self._expansions, self._budget = expansions, expansions.budget
        self._stop_tokens, self._bonus_tokens = expansions.sequence.stop_tokens, bonus_tokens
        sent = grow([expansions.guess], self._budget, self._stop_tokens).paths().values()
        self._sent = [path for path in sent if self._stop_tokens.isdisjoint(path)]
        self._outcomes: list[tuple[float, Path]] | None = None  # whose trees are incomplete

    def missing(self, row_ns: float) -> Iterator[tuple[float, Path]]:
        """The nodes that save at least `row_ns`, each with its outcome's probability."""
        if leaves := [path for path in self._sent if path not in self._expansions.choices]:
            yield from ((1, path) for path in leaves)
            return
        if self._outcomes is None:
            self._outcomes = self._likeliest_outcomes()
        least_gain = row_ns / self._budget.token_ns if is_priced(self._budget) else 0
        for probability, stem in list(self._outcomes):
            rows = self._expansions.missing([], stage=False, stem=stem)
            if paths := [row.path for row in rows if row.path == stem or row.gain >= least_gain]:
                yield from ((probability, path) for path in paths)
            else:
                self._outcomes.remove((probability, stem))

    def _likeliest_outcomes(self) -> list[tuple[float, Path]]:
        probabilities: dict[Path, float] = {(): 1}
        for path in self._sent:
            tokens, shares = self._expansions.choices[path]
            for token, share in zip(tokens[: self._bonus_tokens], shares, strict=False):
                if share > 0 and token not in self._stop_tokens:
                    probabilities[(*path, token)] = probabilities[path] * share
        outcomes = [(probabilities[path], path) for path in probabilities.keys() - self._sent]
        return sorted(outcomes, reverse=True)[:_OUTCOMES]
