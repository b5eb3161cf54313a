"""Groups that have a block for every `block_size` tokens: of the whole context, or of a window."""

from abc import abstractmethod

from draftmesh.kv.groups import Groups
from draftmesh.kv.managers import Hit, Manager
from draftmesh.kv.table import BlockTable, Window


class AttentionManager(Manager):
    def __init__(self, groups: Groups) -> None:
        self._groups = groups

    @abstractmethod
    def held(self, table: BlockTable) -> tuple[int, list[int]]:
        """The boundary where the group's blocks start, and the table's own list of them."""

    @abstractmethod
    def wanted_end(self, table: BlockTable, computed: int, slots: int) -> int:
        """The boundary that the group's blocks must reach when the table grows to `slots`."""

    def end(self, table: BlockTable) -> int:
        first, blocks = self.held(table)
        return first + len(blocks)

    def unpublished(self, table: BlockTable, boundary: int) -> dict[int, bytes]:
        """The blocks before `boundary` that are not yet published, with their keys."""
        first, blocks = self.held(table)
        indices = range(max(first, table.published), boundary)
        return {blocks[index - first]: self.key(table.keys[index]) for index in indices}

    def trim(self, table: BlockTable) -> list[int]:
        first, blocks = self.held(table)
        kept = self._groups.blocks_for(len(table.tokens)) - first
        if surplus := blocks[kept:]:
            self._hold(table, first, blocks[:kept])
        return surplus

    @abstractmethod
    def _hold(self, table: BlockTable, first: int, blocks: list[int]) -> None:
        """Gives the table a new list. One that a span has named may only grow."""


class FullManager(AttentionManager):
    def key(self, chain_key: bytes) -> bytes:
        return chain_key

    def hit_keys(self, chain: list[bytes], boundary: int) -> list[bytes]:
        return chain[:boundary]

    def held(self, table: BlockTable) -> tuple[int, list[int]]:
        return 0, table.blocks

    def wanted_end(self, table: BlockTable, computed: int, slots: int) -> int:
        return self._groups.blocks_for(slots)

    def admit(self, table: BlockTable, hit: Hit, blocks: list[int]) -> None:
        table.blocks = blocks

    def commit(self, table: BlockTable) -> list[int]:
        return []

    def release(self, table: BlockTable) -> list[int]:
        blocks, table.blocks = table.blocks, []
        return blocks

    def _hold(self, table: BlockTable, first: int, blocks: list[int]) -> None:
        table.blocks = blocks


class WindowManager(AttentionManager):
    """Holds a window and one prefill chunk. The blocks behind them stay cached until evicted."""

    def __init__(self, groups: Groups, number: int) -> None:
        super().__init__(groups)
        self._number, self._window = number, groups.windows[number]

    def key(self, chain_key: bytes) -> bytes:
        return b"%sw%d" % (chain_key, self._number)

    def hit_keys(self, chain: list[bytes], boundary: int) -> list[bytes]:
        return [self.key(key) for key in chain[self._first_needed(boundary) : boundary]]

    def held(self, table: BlockTable) -> tuple[int, list[int]]:
        first_slot, blocks = table.windows[self._number]
        return first_slot // self._groups.block_size, blocks

    def wanted_end(self, table: BlockTable, computed: int, slots: int) -> int:
        # It holds a whole window from the start, so that an admitted prompt can be finished.
        chunk_end = max(computed, self._window) + self._groups.chunk
        return self._groups.blocks_for(slots if chunk_end >= len(table.tokens) else chunk_end)

    def admit(self, table: BlockTable, hit: Hit, blocks: list[int]) -> None:
        self._hold(table, self._first_needed(hit.boundary), blocks)

    def commit(self, table: BlockTable) -> list[int]:
        """Keeps the window before the last boundary, where a hand-off or the next turn resumes."""
        first, blocks = self.held(table)
        behind = self._first_needed(table.computed // self._groups.block_size) - first
        if behind <= 0:
            return []
        self._hold(table, first + behind, blocks[behind:])
        return blocks[:behind][::-1]  # so that the oldest is evicted first

    def release(self, table: BlockTable) -> list[int]:
        _, blocks = self.held(table)
        self._hold(table, 0, [])
        return blocks

    def _first_needed(self, boundary: int) -> int:
        return max(0, boundary - self._groups.blocks_for(self._window))

    def _hold(self, table: BlockTable, first: int, blocks: list[int]) -> None:
        table.windows[self._number] = Window(first * self._groups.block_size, blocks)
