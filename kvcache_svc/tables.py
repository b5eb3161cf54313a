"""Tables whose every operation is quick at any size.

A dict now and then rehashes all its entries: at a million, that held a pool's lock for 0.4 s.
"""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

_SHARDS = 1024


class Index(Mapping[bytes, int]):
    """From keys to blocks, as many small dicts."""

    def __init__(self) -> None:
        self._shards: list[dict[bytes, int]] = [{} for _ in range(_SHARDS)]

    def leading(self, keys: Iterable[bytes]) -> list[int]:
        """The keys' blocks, up to the first that is missing."""
        blocks, shards = [], self._shards
        for key in keys:
            if (block := shards[hash(key) % _SHARDS].get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def setdefault(self, key: bytes, block: int) -> int:
        return self._shards[hash(key) % _SHARDS].setdefault(key, block)

    def pop_all(self, keys: Iterable[bytes]) -> list[int]:
        return [self._shards[hash(key) % _SHARDS].pop(key) for key in keys]

    def __contains__(self, key: object) -> bool:
        return key in self._shards[hash(key) % _SHARDS]

    def __getitem__(self, key: bytes) -> int:
        return self._shards[hash(key) % _SHARDS][key]

    def __iter__(self) -> Iterator[bytes]:
        return chain.from_iterable(self._shards)

    def __len__(self) -> int:
        return sum(map(len, self._shards))


class Line(Mapping[int, bytes]):
    """An LRU list of blocks and their keys, oldest first."""

    def __init__(self) -> None:
        # A circular doubly linked list, indexed by block id + 1. Entry 0 is the sentinel.
        self._next, self._previous = array("l", [0]), array("l", [0])
        self._keys: list[bytes | None] = [None]
        self._length = 0

    def append(self, block: int, key: bytes) -> None:
        entry, last = block + 1, self._previous[0]
        while len(self._keys) <= entry:
            self._next.append(0)
            self._previous.append(0)
            self._keys.append(None)
        self._previous[entry], self._next[entry], self._keys[entry] = last, 0, key
        self._next[last] = self._previous[0] = entry
        self._length += 1

    def remove(self, blocks: Iterable[int]) -> list[bytes]:
        """Returns the keys of those that were in the line."""
        removed, keys, following, preceding = [], self._keys, self._next, self._previous
        for block in blocks:
            if (entry := block + 1) < len(keys) and (key := keys[entry]) is not None:
                before, after = preceding[entry], following[entry]
                following[before], preceding[after], keys[entry] = after, before, None
                removed.append(key)
        self._length -= len(removed)
        return removed

    def __getitem__(self, block: int) -> bytes:
        if block + 1 >= len(self._keys) or (key := self._keys[block + 1]) is None:
            raise KeyError(block)
        return key

    def __iter__(self) -> Iterator[int]:
        entry = 0
        while entry := self._next[entry]:
            yield entry - 1

    def __len__(self) -> int:
        return self._length
