"""Keeps copies of spans' lists of blocks up to date, with work only for the blocks that are new.

Both ends see the same lists in the same calls, so both forget the same ones.
"""

from collections.abc import Sequence
from typing import Generic, TypeVar

Value = TypeVar("Value")
Growth = tuple[int, int, Sequence[int]]  # a list's key, its earlier length, and its new blocks

_CALLS = 64  # a list is forgotten once it has been unused for one or two times this many


class _Recent(Generic[Value]):
    def __init__(self) -> None:
        self._new: dict[int, Value] = {}
        self._old: dict[int, Value] = {}
        self._calls = 0

    def begin_call(self) -> None:
        self._calls += 1
        if self._calls % _CALLS == 0:
            self._old, self._new = self._new, {}

    def _pop(self, key: int, default: Value) -> Value:
        return self._new.pop(key, self._old.pop(key, default))


class Originals(_Recent[tuple[Sequence[int], int]]):
    """It holds each list, so that no other can get its id."""

    def growth(self, blocks: Sequence[int]) -> Growth:
        _, length = self._pop(key := id(blocks), (blocks, 0))
        self._new[key] = blocks, len(blocks)
        return key, length, blocks[length:]


class Copies(_Recent[list[int]]):
    def grown(self, key: int, length: int, blocks: Sequence[int]) -> list[int]:
        """The same list each time, which a GPU then knows without comparing it."""
        copy = self._new[key] = self._pop(key, [])
        assert len(copy) == length, "the two ends have seen different calls"
        copy += blocks
        return copy
