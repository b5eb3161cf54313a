"""A sequence's tokens as a string, a character each, which Python can search and hash quickly."""

from collections.abc import Iterable

from draftmesh.v1.common_pb2 import Open

TAIL = 32  # the most tokens that any lookup matches
Evidence = list[tuple[int, str, float]]  # a token, a feature that speaks for it, and its value


def spell(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


class Text:
    def __init__(self, request: Open, tokens: list[int]) -> None:
        """`tokens` is the sequence's own list."""
        # Sequences learn from each other only where they could share cached blocks.
        self.scope = hash((request.cache_salt, request.cache_nonce, request.adapter))
        self._tokens, self._spelt = tokens, ""

    def current(self) -> str:
        self._spelt += spell(self._tokens[len(self._spelt) :])
        return self._spelt
