"""Guesses the tokens that the target ranked highest when it last saw the same one or two."""

from array import array
from collections import Counter

from draftmesh.drafting.lru import LruTable
from draftmesh.drafting.proposer import MAX_TENANTS
from draftmesh.drafting.ranker import Evidence

RUNNERS_UP = 6
_FEATURES = {size: (f"ranked {size}", f"share {size}") for size in (1, 2)}
_MAX_ENTRIES = 50_000  # for each size; about 30 MB in all when full
_COMMON, _COUNTED = 4, 256


class Recycle:
    name = "recycle"

    def __init__(self) -> None:
        # An entry has the tokens, then their shares. float32 holds any id exactly.
        self._ranked = {size: LruTable["array[float]"](_MAX_ENTRIES) for size in _FEATURES}
        self._counts: LruTable[Counter[int]] = LruTable(MAX_TENANTS)

    def evidence(self, scope: int, tail: str) -> Evidence:
        found = []
        for size, (ranked, share) in _FEATURES.items():
            entry = self._ranked[size].get((scope, tail[-size:])) or array("f")
            for token, value in zip(entry, entry[len(entry) // 2 :], strict=False):
                found += [(int(token), ranked, 1.0), (int(token), share, value**0.5)]
        return found

    def common(self, scope: int) -> Evidence:
        """The answers' commonest tokens, which are a fair guess after any other."""
        counts = self._counts.get(scope) or Counter()
        return [(token, "common", 1.0) for token, _ in counts.most_common(_COMMON)]

    def remember(
        self, scope: int, tail: str, tokens: list[int], shares: list[float], accepted: bool
    ) -> None:
        """A rejected row had an unlikely context, so it only fills a gap."""
        entry = array("f", tokens + shares)
        for size, table in self._ranked.items():
            if accepted or table.get((scope, tail[-size:])) is None:
                table.put((scope, tail[-size:]), entry)

    def count(self, scope: int, tokens: list[int]) -> None:
        counts = self._counts.get(scope) or Counter()
        counts.update(tokens)
        if len(counts) > _COUNTED:
            counts = Counter({token: n // 2 for token, n in counts.most_common(_COUNTED // 2)})
        self._counts.put(scope, counts)
