"""Guesses what followed the text's last tokens before, in itself or in an earlier answer."""

from verifier_svc.sources.table import Table
from verifier_svc.sources.text import TAIL, Evidence

_OWN = {size: f"own {size}" for size in (1, 2, 3, 4, 6, 10, 16, TAIL)}
_EARLIER = {size: f"earlier {size}" for size in (2, 3, 5, 9, 16)}
_OLDER = {1: "older 1", 2: "older 2"}  # so short a match is worth a second and a third opinion
_SLOTS = 1 << 18  # five for a token; about 30 MB when full


class Suffix:
    name = "suffix"

    def __init__(self) -> None:
        self._answers: Table[int] = Table(_SLOTS)

    def evidence(self, scope: int, text: str, tail: str) -> Evidence:
        """For the token after `tail`, which is the end of `text` and any guesses after it."""
        found, end = [], len(text) - 1
        for size, feature in _OWN.items():
            # A longer match is a shorter one too, so all these searches pass over the text once.
            if size > len(tail) or (at := text.rfind(tail[-size:], 0, end)) < 0:
                break
            end = at + size
            found.append((ord(text[end]), feature, 1.0))
            for _ in range(2 if size in _OLDER else 0):
                if (at := text.rfind(tail[-size:], 0, at + size - 1)) < 0:
                    break
                found.append((ord(text[at + size]), _OLDER[size], 1.0))
        for size, feature in _EARLIER.items():
            if (token := self._answers.get((scope, tail[-size:]))) is not None:
                found.append((token, feature, 1.0))
        return found

    def learn(self, scope: int, tail: str, token: int) -> None:
        for size in _EARLIER:
            self._answers.put((scope, tail[-size:]), token)
