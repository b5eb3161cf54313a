"""Which passes are replayed from a graph, and the few sizes that they are padded to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from draftmesh_kernels.cuda.spans import Extents, extents, needs_mask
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
    rows = []
    for span in spans:
        rows.append(count := span.end - span.start)
        if span.start <= shape.first_slot or count - len(span.parents) > _MAX_TRUNK_ROWS:
            return None
    masked = masks and any(map(needs_mask, spans))
    batch = next((batch for batch in BATCHES if batch >= len(spans)), 0)
    width = next((width for width in WIDTHS if width >= max(1 + masked, *rows)), 0)
    size = Size(batch, width, masked)
    return size if 0 < size.rows <= min(MAX_ROWS, max(_FREE_ROWS, 2 * sum(rows))) else None


def padded(spans: Sequence[Span], size: Size, shape: CacheShape) -> Extents | None:
    """None if a span has too few slots to start that much earlier."""
    if spans and min([span.end for span in spans]) - size.width < shape.first_slot:
        return None
    return extents(spans, shape.first_slot, size.batch, size.width)


def real_rows(spans: Sequence[Span], size: Size) -> NDArray[np.int64]:
    """Where the spans' rows lie among the padded ones."""
    added = np.array([size.width - span.end + span.start for span in spans], np.int64)
    return np.flatnonzero(np.arange(size.width) >= added[:, None])
