"""A manager for each kind of cache: full attention, a sliding window, recurrent state.

A boundary counts blocks from a sequence's start. A chain is the keys of its full-attention blocks.
"""

from typing import NamedTuple, Protocol

from draftmesh.kv.table import BlockTable


class Hit(NamedTuple):
    boundary: int  # after which every group can go on
    matched: int  # the chain's leading blocks that exist. Past the boundary, another group's don't.
    cached: list[bytes]  # the keys that the hit needs from the pool
    stored: list[bytes]  # and from the tiers


class Manager(Protocol):
    """Keeps one group's part of each block table. The caller releases the blocks it returns."""

    def key(self, chain_key: bytes) -> bytes:
        """A key that the group needs for a hit that ends with that block."""

    def hit_keys(self, chain: list[bytes], boundary: int) -> list[bytes]:
        """All keys that the group needs to go on after `boundary`."""

    def admit(self, table: BlockTable, hit: Hit, blocks: list[int]) -> None:
        """Starts a table with the blocks of `hit_keys`."""

    def commit(self, table: BlockTable) -> list[int]:
        """Removes the blocks that are not needed after `table.computed`."""

    def trim(self, table: BlockTable) -> list[int]:
        """Removes the blocks that the table's committed tokens can do without."""

    def release(self, table: BlockTable) -> list[int]:
        """Removes all blocks."""
