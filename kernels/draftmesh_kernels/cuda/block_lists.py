"""The sequences' lists of blocks, kept on the device from one pass to the next."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from draftmesh_kernels.indexing import upload

LEAST_ENTRIES = 1 << 18
_LEAST_ROOM = 64  # entries after a list, into which it can grow
_MOST_ADDED = 8  # blocks between two passes; a list that has grown by more is sent again


@dataclass(slots=True)
class _Held:
    blocks: Sequence[int]  # the span's own list
    sent: int  # how many of them `data` has
    start: int  # in `data`
    capacity: int

    def begins(self, blocks: Sequence[int]) -> bool:
        """A span's list can only grow. Other ranks get a new copy for each pass."""
        if not self.sent <= len(blocks) <= self.capacity:
            return False
        return blocks is self.blocks or blocks[: self.sent] == self.blocks


class BlockLists:
    """A list that has grown since an earlier pass sends only its new blocks.

    An entry is written once, so an earlier pass's lists stay valid. When `data` is full, it is
    replaced, which drops the lists of the sequences that have ended.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._renew(LEAST_ENTRIES)

    def locate(self, lists: Sequence[Sequence[int]]) -> list[int]:
        """Where each starts in `data`."""
        starts: list[int] = []
        places: list[int] = []
        values: list[int] = []
        for blocks in lists:
            if not blocks:
                starts.append(0)
                continue
            held = self._by_last_block.get(blocks[-1])
            if not held or held.blocks is not blocks or held.sent != len(blocks):
                held = self._take_beginning(blocks) or self._add(blocks)
                if self._used > len(self.data):
                    self._renew(max(LEAST_ENTRIES, 4 * sum(map(_capacity, lists))))
                    return self.locate(lists)
                places += range(held.start + held.sent, held.start + len(blocks))
                values += blocks[held.sent :]
                held.blocks, held.sent = blocks, len(blocks)
                self._by_last_block[blocks[-1]] = held
            starts.append(held.start)
        if places:
            where, what = upload(np.array([places, values], np.int32), self._device)
            self.data[where] = what
        return starts

    def _take_beginning(self, blocks: Sequence[int]) -> _Held | None:
        for last in blocks[: -2 - _MOST_ADDED : -1]:
            if (held := self._by_last_block.get(last)) and held.begins(blocks):
                return self._by_last_block.pop(last)
        return None

    def _add(self, blocks: Sequence[int]) -> _Held:
        held = _Held(blocks, 0, self._used, _capacity(blocks))
        self._used += held.capacity
        return held

    def _renew(self, entries: int) -> None:
        self.data = torch.empty(entries, dtype=torch.int32, device=self._device)
        self._by_last_block: dict[int, _Held] = {}
        self._used = 0


def _capacity(blocks: Sequence[int]) -> int:
    return len(blocks) + max(_LEAST_ROOM, len(blocks) // 4)
