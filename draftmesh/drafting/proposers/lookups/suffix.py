"""Guesses what followed the text's last tokens before, in itself or in an earlier answer."""

from itertools import islice

from draftmesh.drafting.index import NgramIndex, match_ends
from draftmesh.drafting.ranker import Evidence

MAX_MATCH = 32
_OWN = {size: f"own {size}" for size in (1, 2, 3, 4, 6, 10, 16, MAX_MATCH)}
_EARLIER = {size: f"earlier {size}" for size in (2, 3, 5, 9, 16)}
_OLDER = {1: "older 1", 2: "older 2"}  # for so short a match, two older occurrences count too
_MAX_ENTRIES = 170_000  # five for a token; about 40 MB when full


class Suffix:
    name = "suffix"

    def __init__(self) -> None:
        self.index = NgramIndex([*_EARLIER], _MAX_ENTRIES)

    def evidence(self, scope: int, text: str, tail: str) -> Evidence:
        """For the token after `tail`, which is the end of `text` and any guesses after it."""
        found = []
        for size, end in match_ends(text, tail, _OWN).items():
            found.append((ord(text[end]), _OWN[size], 1.0))
            if size in _OLDER:
                older = islice(self.index.in_text(text, tail[-size:], end - 1), 2)
                found += [(ord(token), _OLDER[size], 1.0) for token in older]
        for size, known in self.index.in_others(scope, tail).items():
            found.append((ord(known), _EARLIER[size], 1.0))
        return found
