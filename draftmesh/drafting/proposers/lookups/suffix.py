"""Guesses what followed the text's last tokens before, in itself or in an earlier answer."""

from collections.abc import Callable
from functools import cache
from itertools import islice

from draftmesh.drafting.index import NgramIndex, match_ends
from draftmesh.drafting.ranker import Evidence

MAX_MATCH = 32
_OWN = {size: f"own {size}" for size in (1, 2, 3, 4, 6, 10, 16, MAX_MATCH)}
_EARLIER = {size: f"earlier {size}" for size in (2, 3, 6, 10, 16)}
_OLDER = {1: "older 1", 2: "older 2"}  # for so short a match, two older occurrences count too
_RIVALS = 3  # older occurrences of the longest match, which may have gone on otherwise
_LONG_MATCH = 16  # from here on a copy goes on whatever its tokens are
_MAX_ENTRIES = 170_000  # five for a token; about 40 MB when full


def kind_of(token: bytes) -> str:
    """A copy seldom ends inside a word or a number, and often with a sentence."""
    if token[:1].isalpha():
        return "piece"
    if token[:1] == b" " and token[1:2].isalpha():
        return "word"
    if token.lstrip(b" ")[:1].isdigit():
        return "digit"
    return "stop" if token[:1] in b".!?\n" else "other"


class Suffix:
    name = "suffix"

    def __init__(self, bytes_of: Callable[[int], bytes]) -> None:
        self.index = NgramIndex([*_EARLIER], _MAX_ENTRIES)
        self._kind = cache(lambda token: kind_of(bytes_of(ord(token))))

    def evidence(self, scope: int, text: str, tail: str, prompt_length: int) -> Evidence:
        """For the token after `tail`, which is the end of `text` and any guesses after it."""
        found, longest, best, end = [], 0, "", 0
        for longest, end in match_ends(text, tail, _OWN).items():
            found.append((ord(best := text[end]), _OWN[longest], 1.0))
            if longest in _OLDER:
                older = self._older(text, tail[-longest:], end, 2)
                found += [(ord(token), _OLDER[longest], 1.0) for token in older]
        if longest and (older := self._older(text, tail[-longest:], end, _RIVALS)):
            found.append((ord(best), "disputed", 1 - older.count(best) / len(older)))
            if longest not in _OLDER:
                found += [
                    (ord(token), "rival", 1.0) for token in dict.fromkeys(older) if token != best
                ]
        if end > prompt_length and longest < _LONG_MATCH:  # answers avoid their own phrases
            found.append((ord(best), "in answer", 1.0))
        own = longest
        for size, known in self.index.in_others(scope, tail).items():
            if size > own:  # the index has this text's answer too, which must not count twice
                longest, best = size, known
                found.append((ord(known), _EARLIER[size], 1.0))
        if 0 < longest < _LONG_MATCH:
            found.append((ord(best), "after " + self._kind(tail[-1]), 1.0))
            found.append((ord(best), "next " + self._kind(best), 1.0))
        return found

    def _older(self, text: str, ngram: str, end: int, count: int) -> list[str]:
        return [*islice(self.index.in_text(text, ngram, end - 1), count)]
