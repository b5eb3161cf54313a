"""Guesses what followed the text's last tokens before, in itself or in an earlier answer."""

from itertools import islice

from draftmesh.drafting.index import NgramIndex
from draftmesh.drafting.proposers.lookups.ranker import Evidence

MAX_MATCH = 32
_OWN = {size: f"own {size}" for size in (1, 2, 3, 4, 6, 10, 16, MAX_MATCH)}
_EARLIER = {size: f"earlier {size}" for size in (2, 3, 5, 9, 16)}
_OLDER = {1: "older 1", 2: "older 2"}  # for so short a match, two older occurrences count too
_MAX_ENTRIES = 170_000  # five for a token; about 35 MB when full


class Suffix:
    name = "suffix"

    def __init__(self) -> None:
        self.index = NgramIndex([*_EARLIER], _MAX_ENTRIES)

    def evidence(self, scope: int, text: str, tail: str) -> Evidence:
        """For the token after `tail`, which is the end of `text` and any guesses after it."""
        found = []
        for size, tokens in self.index.in_text(text, tail, [*_OWN]):
            found.append((next(tokens), _OWN[size], 1.0))
            if size in _OLDER:
                found += [(token, _OLDER[size], 1.0) for token in islice(tokens, 2)]
        for size, tokens in self.index.in_others(scope, tail):
            found.append((next(tokens), _EARLIER[size], 1.0))
        return found
