"""Keeps runs of tokens out of an answer, by banning a run's last token after the rest of it."""

import copy
from collections.abc import Sequence

from draftmesh.v1.common_pb2 import TokenIds


class BadWords:
    """Immutable, so that a sampler and its forks can share one."""

    def __init__(self, words: Sequence[TokenIds]) -> None:
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}  # by the tokens before them
        for word in words:
            *start, last = word.token_ids
            self._last_tokens.setdefault(tuple(start), []).append(last)
        self._longest_start = max(map(len, self._last_tokens))
        self._tail: tuple[int, ...] = ()  # the answer's last tokens

    def after(self, token: int) -> "BadWords":
        twin = copy.copy(self)
        twin._tail = (*self._tail, token)[len(self._tail) == self._longest_start :]
        return twin

    def banned(self) -> list[int]:
        """The tokens that would complete a word."""
        endings = (self._tail[start:] for start in range(len(self._tail) + 1))
        return [token for ending in endings for token in self._last_tokens.get(ending, ())]
