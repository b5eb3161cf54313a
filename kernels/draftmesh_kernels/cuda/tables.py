"""A pass's page table, masks and places. The device writes them, from a few numbers a span."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from draftmesh_kernels.cuda.block_lists import BlockLists
from draftmesh_kernels.cuda.spans import AsLastRow, Extents
from draftmesh_kernels.indexing import upload
from draftmesh_kernels.interface import CacheShape, Span

_NOTHING = Span((), 0, 0)
_PAGES, _MASK_BYTES = 1024, 256  # a program
# The header has these fields of each entry, a field at a time, and then the trees' parents.
_LIST, _FIRST, _START, _END, _NODES, _KIND, _ROW, _PAGE, _MASK, _PARENTS, _FIELDS = map(
    tl.constexpr, range(11)
)
_CAUSAL, _AS_LAST, _BIDIRECTIONAL = map(tl.constexpr, range(3))  # kinds


def token_unit(stride: int, shape: CacheShape) -> int:
    """The most elements that divide every token's offset in a layer."""
    return math.gcd(stride, shape.kv_heads * shape.head_dim)


class Paging:
    """How attention sees a pool whose blocks are `stride` elements apart.

    A page is a block. But FlashInfer reads a first page from its start, so where slots are `hidden`
    a page is one token, numbered by its offset in `token_unit`s, and the hidden are not listed.
    """

    def __init__(self, shape: CacheShape, blocks: int, stride: int, hidden: int) -> None:
        self.shape, self.block_stride, self.hidden = shape, stride, hidden
        self.size = 1 if hidden else shape.block_size  # tokens
        self.stride = token_unit(stride, shape) if hidden else stride  # elements
        self.token = shape.kv_heads * shape.head_dim
        last = (shape.block_size - self.size) * self.token // self.stride
        self.count = (blocks - 1) * (stride // self.stride) + last + 1


@triton.jit(do_not_specialize=["entries"])
def table_kernel(
    header,
    lists,
    pages,
    places,
    entries,
    block_stride,
    pages_a_block,
    pages_a_token: tl.constexpr,
    token: tl.constexpr,
    block_size: tl.constexpr,
    page_size: tl.constexpr,
    hidden: tl.constexpr,
    tile: tl.constexpr,
):
    """A program writes some of one entry's pages, and the places of as many of its rows."""
    own, index = header + tl.program_id(0), tl.program_id(1) * tile + tl.arange(0, tile)
    blocks = lists + tl.load(own + _LIST * entries)
    start, end = tl.load(own + _START * entries), tl.load(own + _END * entries)

    slot = hidden + index * page_size
    block = tl.load(blocks + slot // block_size, (slot < end) & (start < end), 0)
    page = block * pages_a_block + slot % block_size * pages_a_token
    tl.store(pages + tl.load(own + _PAGE * entries) + index, page, slot < end)

    row = tl.load(own + _FIRST * entries) + index
    real = (row >= start) & (row < end)
    slot = tl.where(tl.load(own + _KIND * entries) == _AS_LAST, end - 1, row)
    place = tl.load(blocks + slot // block_size, real, 0).to(tl.int64) * block_stride
    place = tl.where(real, place + slot % block_size * token, -1)
    tl.store(places + tl.load(own + _ROW * entries) + index, place, row < end)


@triton.jit(do_not_specialize=["entries", "window"])
def mask_kernel(header, mask, entries, window, hidden: tl.constexpr, tile: tl.constexpr):
    """A program writes some bytes of one entry's `[rows, slots]` bits. A window of 0 is none."""
    own, byte = header + tl.program_id(0), tl.program_id(1) * tile + tl.arange(0, tile)
    first, end = tl.load(own + _FIRST * entries), tl.load(own + _END * entries)
    trunk, length = end - tl.load(own + _NODES * entries), end - hidden
    parents = header + _FIELDS * entries + tl.load(own + _PARENTS * entries)
    bit = byte[:, None] * 8 + tl.arange(0, 8)[None, :]
    slot, there = hidden + bit % length, bit < (end - first) * length

    # Each row goes up its path, as far as the slot or the trunk.
    kind, row = tl.load(own + _KIND * entries), first + bit // length
    at = tl.where(kind == _CAUSAL, row, end - 1)
    steps, goal = tl.zeros((tile, 8), tl.int32), tl.maximum(slot, trunk - 1)
    walks = there & (at > goal) & ((slot >= trunk) | (window > 0))
    while tl.max(walks.to(tl.int32)) > 0:
        at = tl.where(walks, trunk + tl.load(parents + (at - trunk), walks, 0), at)
        steps += walks.to(tl.int32)
        walks = walks & (at > goal)
    seen = there & ((slot == at) | ((slot < trunk) & (slot < at)))
    distance = tl.where(kind == _BIDIRECTIONAL, row, steps + at) - slot
    seen = seen & ((window == 0) | (distance < window))
    packed = tl.sum(seen.to(tl.int32) << tl.arange(0, 8)[None, :], 1).to(tl.uint8)
    tl.store(
        mask + tl.load(own + _MASK * entries) + byte, packed, byte * 8 < (end - first) * length
    )


class Table:
    """Entry i has `pages[page_starts[i] : page_starts[i + 1]]`, and likewise its rows.

    `places` has each row's offset from a layer's first key, in elements, or -1 for padding.
    """

    def __init__(
        self,
        paging: Paging,
        lists: BlockLists,
        spans: Sequence[Span],
        extents: Extents,
        buffers: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """A graph gives the `buffers` for the pages and the places that its recording reads."""
        self.spans, self.extents, self._paging = spans, extents, paging
        header = np.zeros((_FIELDS.value, entries := len(extents.ends)), np.int32)
        header[_FIRST.value : _END.value + 1] = extents
        own = [_NOTHING if span.absent else span for span in spans]
        parents: list[int] = []
        for span in own:
            parents += span.parents
        header[_LIST.value, : len(own)] = lists.locate([span.blocks for span in own])
        if parents:
            header[_NODES.value, : len(own)] = [len(span.parents) for span in own]
        for entry, span in enumerate(own):
            if span.bidirectional or type(span) is AsLastRow:
                kind = _BIDIRECTIONAL if span.bidirectional else _AS_LAST
                header[_KIND.value, entry] = kind.value
        self.lengths = extents.ends - paging.hidden  # tokens
        rows, pages = extents.ends - extents.firsts, -(-self.lengths // paging.size)
        sizes = np.array([rows, pages, rows * self.lengths, header[_NODES.value]])
        starts = np.zeros((len(sizes), entries + 1), np.int32)
        np.cumsum(sizes, 1, out=starts[:, 1:])
        header[_ROW.value :] = starts[:, :-1]
        self.row_starts, self.page_starts = starts[:2]
        total_rows, total_pages, self._mask_bytes, _ = starts[:, -1].tolist()
        most_rows, most_pages, self._most_bits, _ = sizes.max(1).tolist()

        device = lists.data.device
        self._header = upload(np.concatenate([header.ravel(), np.array(parents, np.int32)]), device)
        if buffers:
            self.pages, self.places = buffers[0][:total_pages], buffers[1]
        else:
            self.pages = torch.empty(total_pages, dtype=torch.int32, device=device)
            self.places = torch.empty(total_rows, dtype=torch.int64, device=device)
        with torch.cuda.device(self.pages.get_device()):
            table_kernel[(entries, -(-max(most_rows, most_pages) // _PAGES))](
                self._header,
                lists.data,
                self.pages,
                self.places,
                entries,
                paging.block_stride,
                paging.block_stride // paging.stride,
                pages_a_token=paging.token // paging.stride,
                token=paging.token,
                block_size=paging.shape.block_size,
                page_size=paging.size,
                hidden=paging.hidden,
                tile=_PAGES,
            )

    def packed_mask(self, window: int | None, buffer: Tensor | None) -> Tensor:
        """For `plan(packed_custom_mask=)`; an unpacked mask would make `plan` wait for the device.

        `plan` counts where each request's mask starts in bits, and the kernel takes that count for
        bytes. So each mask is put at that byte, with a gap before the next.
        """
        if buffer is None:
            buffer = self.pages.new_empty(self._mask_bytes, dtype=torch.uint8)
        entries = len(self.lengths)
        with torch.cuda.device(buffer.get_device()):
            mask_kernel[(entries, -(-self._most_bits // (8 * _MASK_BYTES)))](
                self._header, buffer, entries, window or 0, self._paging.hidden, _MASK_BYTES
            )
        return buffer[: self._mask_bytes]
