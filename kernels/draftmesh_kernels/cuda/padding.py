"""Which passes are replayed from a graph, and the few sizes that they are padded to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from draftmesh_kernels.cuda.tables import branches
from draftmesh_kernels.interface import CacheShape, Span

BATCHES = (1, 4, 16, 32, 64, 128)
WIDTHS = (1, 4, 8, 16, 32)
MAX_BATCH = BATCHES[-1]
MAX_ROWS = 512  # beyond these, the arithmetic hides the cost of launching it
_FREE_ROWS = 256  # about as many as a GPU multiplies in the time that it takes to read the weights
_MAX_TRUNK_ROWS = 16  # more than this are a prefill chunk


@dataclass(frozen=True)
class Size:
    batch: int
    width: int  # the rows of every span, which lets FlashInfer choose the tile that fits them
    masked: bool

    @property
    def rows(self) -> int:
        return self.batch * self.width


def sizes(sequences: int, masks: bool) -> list[Size]:
    """All that a pass of at most that many can be padded to, the largest first."""
    batches = BATCHES[: 1 + sum(batch < sequences for batch in BATCHES)]
    every = [Size(batch, width, False) for batch in batches for width in WIDTHS]
    every += [replace(size, masked=True) for size in every if masks and size.width > 1]
    return sorted((size for size in every if size.rows <= MAX_ROWS), key=lambda size: -size.rows)


def padded_size(spans: Sequence[Span], shape: CacheShape, masks: bool) -> Size | None:
    """None for a pass that is better run eagerly. `masks` says whether a tree needs one."""
    if any(s.start <= shape.first_slot or s.trunk - s.start > _MAX_TRUNK_ROWS for s in spans):
        return None
    rows, masked = [span.end - span.start for span in spans], masks and any(map(branches, spans))
    batch = next((batch for batch in BATCHES if batch >= len(spans)), 0)
    width = next((width for width in WIDTHS if width >= max(1 + masked, *rows)), 0)
    size = Size(batch, width, masked)
    return size if 0 < size.rows <= min(MAX_ROWS, max(_FREE_ROWS, 2 * sum(rows))) else None


def padded(spans: Sequence[Span], size: Size, shape: CacheShape) -> list[Span] | None:
    """A short span starts earlier, and more spans fill the batch. None if one has too few slots.

    The added rows store nothing. The added spans read block 0, and any NaN stays in their rows.
    """
    if any(span.end - size.width < shape.first_slot for span in spans):
        return None
    end = shape.first_slot + size.width
    parents = [-1, -1] if size.masked and not spans else []  # so that a recording has a mask
    filler = Span([0] * -(-end // shape.block_size), shape.first_slot, end, parents)
    widened = [
        Span(s.blocks, s.end - size.width, s.end, s.parents, dropped=s.dropped) for s in spans
    ]
    return widened + [filler] * (size.batch - len(spans))


def real_rows(spans: Sequence[Span], size: Size) -> list[int]:
    """Where the spans' rows lie among the padded ones."""
    ends = range(size.width, size.rows + 1, size.width)
    pairs = zip(spans, ends, strict=False)
    return [row for span, end in pairs for row in range(end - span.end + span.start, end)]
