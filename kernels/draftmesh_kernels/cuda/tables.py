"""Spans as the arrays that kernels read: page tables, masks and places. All on the host."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftmesh_kernels.interface import CacheShape, Span


@dataclass(frozen=True)
class PageTable:
    """Span i has `pages[page_starts[i] : page_starts[i + 1]]`, and likewise its rows."""

    row_starts: NDArray[np.int32]
    page_starts: NDArray[np.int32]
    pages: NDArray[np.int32]
    lengths: NDArray[np.int32]  # tokens


def token_unit(stride: int, shape: CacheShape) -> int:
    """The most elements that divide every token's offset in a layer."""
    return math.gcd(stride, shape.kv_heads * shape.head_dim)


class Paging:
    """How FlashInfer sees a pool whose blocks are `stride` elements apart.

    A page is a block. But FlashInfer reads a first page from its start, so where slots are hidden
    a page is one token, numbered by its offset in `token_unit`s, and the hidden are not listed.
    """

    def __init__(self, shape: CacheShape, blocks: int, stride: int) -> None:
        self.shape, self._block_stride = shape, stride
        self.size = 1 if shape.first_slot else shape.block_size  # tokens
        self.stride = token_unit(stride, shape) if shape.first_slot else stride  # elements
        self._token = shape.kv_heads * shape.head_dim
        self._within = np.arange(0, shape.block_size, self.size) * self._token // self.stride
        self.count = (blocks - 1) * (stride // self.stride) + int(self._within[-1]) + 1

    def table(self, spans: Sequence[Span]) -> PageTable:
        first, pages = self.shape.first_slot, []
        for span in spans:
            blocks = np.array(span.blocks[: -(-span.end // self.shape.block_size)])
            every = blocks[:, None] * (self._block_stride // self.stride) + self._within
            pages.append(every.ravel()[first : -(-span.end // self.size)])
        return PageTable(
            row_starts=np.cumsum([0, *(span.end - span.start for span in spans)], dtype=np.int32),
            page_starts=np.cumsum([0, *map(len, pages)], dtype=np.int32),
            pages=np.concatenate(pages, dtype=np.int32),
            lengths=np.array([span.end - first for span in spans], np.int32),
        )

    def places(self, spans: Sequence[Span]) -> NDArray[np.int64]:
        """Each row's offset from a layer's first key, in elements."""
        size = self.shape.block_size
        offsets = [
            span.blocks[slot // size] * self._block_stride + slot % size * self._token
            for span in spans
            for slot in range(span.start, span.end)
        ]
        return np.array(offsets, np.int64)


def branches(span: Span) -> bool:
    return any(parent != node - 1 for node, parent in enumerate(span.parents))


def mask(span: Span, window: int | None) -> NDArray[np.bool_]:
    """`[rows, end]`: the slots that each row attends to."""
    seen = np.ones((span.end - span.start, span.end), np.bool_)
    seen[:, span.start :] = np.tri(len(seen), dtype=np.bool_)
    paths = np.eye(len(span.parents), dtype=np.bool_)
    for node, parent in enumerate(span.parents):
        if parent >= 0:
            paths[node] |= paths[parent]
    if nodes := min(len(seen), len(paths)):
        seen[-nodes:, span.trunk :] = paths[-nodes:]
    if window is not None:
        positions = np.concatenate([np.arange(span.trunk), span.trunk - 1 + paths.sum(1)])
        seen &= positions > positions[span.start :, None] - window
    return seen


def mask_bytes(spans: Sequence[Span]) -> int:
    """No less than `packed_mask` returns."""
    return sum((span.end - span.start) * span.end for span in spans)


def packed_mask(spans: Sequence[Span], window: int | None, first_slot: int) -> NDArray[np.uint8]:
    """For `plan(packed_custom_mask=)`; an unpacked mask would make `plan` wait for the device.

    `plan` counts where each request's mask starts in bits, and the kernel takes that count for
    bytes. So each mask is put at that byte, with a gap before the next.
    """
    packed, start, end = np.zeros(mask_bytes(spans), np.uint8), 0, 0
    for span in spans:
        seen = mask(span, window)[:, first_slot:]
        bits = np.packbits(seen, bitorder="little")
        end = start + len(bits)
        packed[start:end] = bits
        start += seen.size
    return packed[:end]
