"""Guesses the tokens that the target ranked highest when it last saw the same one or two."""

from array import array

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
        # By scope: how often each token has come, and the commonest ones.
        self._counts: LruTable[tuple[dict[int, int], list[int]]] = LruTable(MAX_TENANTS)

    def evidence(self, scope: int, tail: str) -> Evidence:
        found: Evidence = []
        for size, (ranked, share) in _FEATURES.items():
            if entry := self._ranked[size].get((scope, tail[-size:])):
                for token, value in zip(map(int, entry), entry[len(entry) // 2 :], strict=False):
                    found += (token, ranked, 1.0), (token, share, value**0.5)
        return found

    def common(self, scope: int) -> Evidence:
        """The answers' commonest tokens, which are a fair guess after any other."""
        _, commonest = self._counts.get(scope) or ({}, [])
        return [(token, "common", 1.0) for token in commonest]

    def remember(
        self, scope: int, tail: str, tokens: list[int], shares: list[float], accepted: bool
    ) -> None:
        """A rejected row had an unlikely context, so it only fills a gap."""
        entry = array("f", tokens + shares)
        for size, table in self._ranked.items():
            if accepted or table.get((scope, tail[-size:])) is None:
                table.put((scope, tail[-size:]), entry)

    def count(self, scope: int, tokens: list[int]) -> None:
        counts, commonest = self._counts.get(scope) or ({}, [])
        for token in tokens:
            counts[token] = counts.get(token, 0) + 1
        rivals = counts if len(counts) > _COUNTED else dict.fromkeys(commonest + tokens)
        ranked = sorted(rivals, key=counts.__getitem__, reverse=True)
        if len(counts) > _COUNTED:
            counts = {token: counts[token] // 2 for token in ranked[: _COUNTED // 2]}
        self._counts.put(scope, (counts, ranked[:_COMMON]))
