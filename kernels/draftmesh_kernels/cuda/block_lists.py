"""The sequences' lists of blocks, kept on the device from one pass to the next."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from draftmesh_kernels.indexing import upload

LEAST_ENTRIES = 1 << 18
_LEAST_ROOM = 64  # entries after a list, into which it can grow


@dataclass(slots=True)
class _Held:
    blocks: Sequence[int]  # the span's own list, so that no other gets its id
    sent: int  # how many of them `data` has
    start: int  # in `data`
    capacity: int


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
            held = self._by_id.get(id(blocks))
            if not held or len(blocks) > held.capacity:
                held = self._by_id[id(blocks)] = _Held(blocks, 0, self._used, _capacity(blocks))
                self._used += held.capacity
                if self._used > len(self.data):
                    self._renew(max(LEAST_ENTRIES, 4 * sum(map(_capacity, lists))))
                    return self.locate(lists)
            if held.sent < len(blocks):
                places += range(held.start + held.sent, held.start + len(blocks))
                values += blocks[held.sent :]
                held.sent = len(blocks)
            starts.append(held.start)
        if places:
            where, what = upload(np.array([places, values], np.int32), self._device)
            self.data[where] = what
        return starts

    def _renew(self, entries: int) -> None:
        self.data = torch.empty(entries, dtype=torch.int32, device=self._device)
        self._by_id: dict[int, _Held] = {}
        self._used = 0


def _capacity(blocks: Sequence[int]) -> int:
    return len(blocks) + max(_LEAST_ROOM, len(blocks) // 4)
