"""A pool's bytes, in host memory or on devices."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]  # numpy copies without the GIL


class Sliceable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Self: ...


Span = TypeVar("Span", bound=Sliceable)  # contiguous bytes, as one kind of memory names them


@dataclass(frozen=True)
class BlockLayout:
    block_bytes: int
    slices: int = 1
    devices: tuple[str, ...] = ()  # UUIDs, one a slice; none for host memory

    def __post_init__(self) -> None:
        if self.slices < 1 or self.block_bytes % self.slices:
            raise ValueError(f"{self.block_bytes} bytes do not make {self.slices} equal slices")
        if len(self.devices) not in (0, self.slices):
            raise ValueError(f"{self.slices} slices need a device each, or none")


class Memory(Protocol[Span]):
    """Each call has finished with the memory when it returns or raises."""

    size_bytes: int
    handles: Sequence[bytes]  # for CUDA IPC, one a slice; none for host memory

    def reserve(self, offset: int, size_bytes: int) -> None:
        """Commits physical memory before its first use, or raises Exhausted."""

    def spans(self, block: int, block_bytes: int) -> list[Span]:
        """A block's bytes, in order."""

    def copy(self, targets: Sequence[Span], sources: Sequence[Span]) -> None:
        """From memory of the same kind."""

    def gathered(self, spans: Sequence[Span]) -> AbstractContextManager[Bytes]:
        """The spans' bytes, concatenated in host memory. At most `pieces.PIECE_BYTES`."""

    def scatter(self, spans: Sequence[Span], data: Bytes) -> None:
        """The reverse of `gathered`."""


def spans_of(memory: Memory[Span], blocks: Sequence[int], block_bytes: int) -> list[Span]:
    for block in blocks:
        if not 0 <= block < memory.size_bytes // block_bytes:
            raise ValueError(f"it names block {block}, which its pool does not have")
    return [span for block in blocks for span in memory.spans(block, block_bytes)]
