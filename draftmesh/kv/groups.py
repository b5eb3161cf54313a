"""A model's groups of layers, and how many blocks they take for a sequence."""

from bisect import bisect_right
from dataclasses import dataclass


@dataclass(frozen=True)
class Groups:
    block_size: int
    windows: tuple[int, ...] = ()  # each windowed group's, in tokens
    snapshot_blocks: int = 0  # that a copy of the recurrent state fills
    chunk: int = 0  # the most tokens of one sequence that a step computes

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def blocks_needed(self, tokens: int) -> int:
        """The most that a sequence of that length must hold at a time."""
        blocks, ahead = self.blocks_for(tokens), self.blocks_for(self.chunk) + 1
        windowed = sum(min(blocks, self.blocks_for(window) + ahead) for window in self.windows)
        return blocks + windowed + self.snapshot_blocks

    def longest(self, blocks: int) -> int:
        """The most tokens of one sequence that a pool holds."""
        lengths = range(1, blocks * self.block_size + 1)
        return bisect_right(lengths, blocks, key=self.blocks_needed)
