"""Which passes are replayed from a graph, and the batch that they are padded to."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftmesh_kernels.cuda.tables import branches
from draftmesh_kernels.interface import CacheShape, Span

MAX_BATCH = 128
MAX_ROWS = 512  # beyond these, the arithmetic hides the cost of launching it
_FREE_ROWS = 128  # about as many as a GPU multiplies in the time that it takes to read the weights
_MAX_TRUNK_ROWS = 16  # more than this are a prefill chunk


@dataclass(frozen=True)
class Size:
    batch: int
    width: int  # the longest span's rows: in verifying, one more than its draft
    masked: bool

    @property
    def rows(self) -> int:
        return self.batch * self.width


def padded_size(spans: Sequence[Span], shape: CacheShape) -> Size | None:
    """None for a pass that is better run eagerly."""
    if any(s.start <= shape.first_slot or s.trunk - s.start > _MAX_TRUNK_ROWS for s in spans):
        return None
    rows = [span.end - span.start for span in spans]
    least = len(spans) + (min(rows) < max(rows))  # the rows left over need a span
    batch = 1 << (least - 1).bit_length() if least <= 16 else -(-least // 16) * 16
    size = Size(batch, max(rows), any(map(branches, spans)))
    if batch > MAX_BATCH or size.rows > min(MAX_ROWS, max(_FREE_ROWS, 2 * sum(rows))):
        return None
    return size


def fillers(spans: Sequence[Span], size: Size, shape: CacheShape) -> list[Span]:
    """Spans that bring these to `size`. They read one real block over and over, and store nothing.

    That block may hold NaN, which stays in their rows. None is empty, as MLA's plan wants.
    """
    count = size.batch - len(spans)
    spare = size.rows - sum(span.end - span.start for span in spans)
    ends = [shape.first_slot + (spare + index) // count for index in range(count)]
    block = spans[0].blocks[0]
    return [Span([block] * -(-end // shape.block_size), shape.first_slot, end) for end in ends]
