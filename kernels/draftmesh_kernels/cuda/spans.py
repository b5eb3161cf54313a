"""What the host works out from a pass's spans. None of it grows with the context."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftmesh_kernels.interface import Span


class AsLastRow(Span):
    """A plain span in which every row attends as the last one does."""


class Extents(NamedTuple):
    """Entry i has the rows of slots `[firsts[i], ends[i])`. Those before `starts[i]` are padding.

    An entry that is all padding reads block 0. It fills a batch, or stands for an absent span.
    """

    firsts: NDArray[np.int32]
    starts: NDArray[np.int32]
    ends: NDArray[np.int32]


def extents(spans: Sequence[Span], first_slot: int, batch: int = 0, width: int = 0) -> Extents:
    """With a width, a short span starts earlier. With a batch, more entries follow the spans'."""
    bounds: list[int] = []
    for span in spans:
        rows = width or span.end - span.start
        if span.absent:
            bounds += (first_slot, first_slot + rows, first_slot + rows)
        else:
            bounds += (span.end - rows, span.start, span.end)
    bounds += (first_slot, first_slot + width, first_slot + width) * (batch - len(spans))
    return Extents(*np.array(bounds, np.int32).reshape(-1, 3).T)


def folded(spans: Sequence[Span], first_slot: int) -> Sequence[Span]:
    """Makes one span of a row that is repeated, so that its keys are read once."""
    if len(set(map(id, spans))) == len(spans):
        return spans
    result: list[Span] = []
    for _, run in groupby(spans, id):
        span, *_ = alike = list(run)
        start = span.end - len(alike)
        if len(alike) == 1 or span.end - span.start > 1 or span.parents or start < first_slot:
            result += alike
        else:
            kept = (span.blocks, start, span.end)
            result.append(AsLastRow(*kept, dropped=span.dropped, absent=span.absent))
    return result


def needs_mask(span: Span) -> bool:
    if not span.parents:
        return span.bidirectional or isinstance(span, AsLastRow)
    return list(span.parents) != list(range(-1, len(span.parents) - 1))
