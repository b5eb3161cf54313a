from draftmesh.drafting.tree import ROOT, Tree

_SUREST = 0.9  # cap on a draft's claimed hit probability, so one miss never starts a pause
_IMPLAUSIBLE = 0.011  # two misses in a row at the cap (0.1 * 0.1) fall below this
_LONGEST_PAUSE = 8


class DraftBackoff:
    """Pauses a sequence's drafting when drafts are rejected far more often than they predict.

    After each pause it allows a one-token draft. A miss doubles the pause, and a hit ends it.
    """

    def __init__(self) -> None:
        self._chance = 1.0  # of the current run of misses, by the drafts' own estimates
        self._pause = self._steps_left = 0

    def limit(self, tokens: int) -> int:
        return 0 if self._steps_left else min(1, tokens) if self._pause else tokens

    def record(self, tree: Tree, hit: bool) -> None:
        self._steps_left = max(0, self._steps_left - 1)
        if hit:
            self._chance, self._pause = 1, 0
        elif tree:
            pairs = zip(tree.parents, tree.acceptance, strict=True)
            self._chance *= 1 - min(_SUREST, sum(a for parent, a in pairs if parent == ROOT))
            if self._chance < _IMPLAUSIBLE:
                self._pause = self._steps_left = min(_LONGEST_PAUSE, 2 * self._pause or 1)
