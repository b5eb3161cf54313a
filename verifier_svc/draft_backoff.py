from draftmesh.drafting.tree import ROOT, Tree

_SUREST = 0.9  # so that no single miss loses it
_IMPLAUSIBLE = 0.011  # two misses of the surest
_LONGEST_PAUSE = 8


class DraftBackoff:
    """Stops a sequence's drafts when they miss far more often than they say that they will.

    It then takes one node after each pause, until one is right.
    """

    def __init__(self) -> None:
        self._chance = 1.0  # by the drafts' own account, of all the misses since the last hit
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
