"""What images change in a pass of the text model: embeddings, positions and masks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from draftmesh.kv.table import ImagePlace
from draftmesh_kernels import Attention, KVCache, Span


class ImageRows(NamedTuple):
    """The rows of a pass that are an image's tokens."""

    rows: list[int]
    features: Tensor  # for each, as `ImageEncoder.pieces` gives them
    bidirectional: str  # as in the VisionSpec
    # A pass in parts runs only these layers, and goes on from the last part's result.
    layers: range | None = None
    earlier: Tensor | None = None


def _places(span: Span) -> list[ImagePlace]:
    return [*map(ImagePlace._make, span.images)]


def positions_on_axes(spans: Sequence[Span]) -> list[list[int]]:
    """For M-RoPE: each row's time, its row and its column.

    An image's tokens have one time, and count their rows and columns from it. The text after it
    goes on from the greatest of those.
    """
    places = []
    for span in spans:
        images, skipped = _places(span)[::-1], 0
        for slot in span.positions():  # a tree's nodes are in any order, but after all images
            while images and slot >= images[-1].end:
                image = images.pop()
                skipped += image.rows * image.columns - max(image.rows, image.columns)
            if images and slot >= (image := images[-1]).start:
                time = image.start - skipped
                row, column = divmod(slot - image.start, image.columns)
                places.append((time, time + row, time + column))
            else:
                places.append((slot - skipped,) * 3)
    return [list(axis) for axis in zip(*places, strict=True)]


def cut_at_images(span: Span) -> list[Span]:
    """Into spans that each lie within one image, or outside all."""
    edges = (edge for image in _places(span) for edge in (image.start, image.end))
    spans, start = [], span.start
    for edge in edges:
        if start < edge < span.trunk:
            spans.append(replace(span, start=start, end=edge, parents=()))
            start = edge
    return [*spans, replace(span, start=start)]


def is_in_image(span: Span) -> bool:
    return any(image.start <= span.start < image.end for image in _places(span))


class BidirectionalAttention:
    """Lets a span's rows see one another, with the CPU's kernels, which have only causal masks.

    All rows are stored first. Each query then attends as if it were the span's last row, with a
    window that is longer by the difference. It has been rotated already, so it keeps its position.
    """

    def __init__(self, cache: KVCache, span: Span) -> None:
        causal = cache.attention([span])
        self.rope_and_store, self.store_latents = causal.rope_and_store, causal.store_latents
        self._cache, self._span, self._last = cache, span, replace(span, start=span.end - 1)
        self._prepared: dict[int, Attention] = {}

    def attend(
        self,
        layer: int,
        queries: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows = len(queries)
        if not window:
            return self._of(rows).attend(layer, queries, scale, None, sinks)
        # Those whose window reaches back to slot 0 all see the same keys.
        alike = min(rows, max(1, window - self._span.start))
        results = []
        for first, count in [(0, alike), *((row, 1) for row in range(alike, rows))]:
            own, longer = queries[first : first + count], window + rows - 1 - first
            results.append(self._of(count).attend(layer, own, scale, longer, sinks))
        return torch.cat(results)

    def _of(self, rows: int) -> Attention:
        if rows not in self._prepared:
            self._prepared[rows] = self._cache.attention([self._last] * rows)
        return self._prepared[rows]
