"""Sparse MLA in Triton. A row reads its chosen slots as it would read its path."""

from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from draftmesh_kernels.cuda import paths, spans
from draftmesh_kernels.cuda.attention import PagedAttention, Reader
from draftmesh_kernels.cuda.paths import read_cached
from draftmesh_kernels.cuda.pool import Pool
from draftmesh_kernels.cuda.store import untyped
from draftmesh_kernels.cuda.tables import Table
from draftmesh_kernels.indexing import upload
from draftmesh_kernels.interface import Span
from draftmesh_kernels.reference_cache import best_slots

_KEYS = 32  # a program
_MOST_SCORES = 1 << 23  # at a time; sorting takes some 40 bytes for each


@triton.jit(do_not_specialize=["first", "end"], do_not_specialize_on_alignment=["blocks"])
def score_kernel(
    queries,
    weights,
    cache,
    blocks,
    scores,
    block_stride,
    first,
    end,
    block_size: tl.constexpr,
    head_dim: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,
    head_tile: tl.constexpr,
    width: tl.constexpr,
    keys: tl.constexpr,
):
    """A program has one row, and some slots. An index key is the end of a cached key."""
    slot, row = tl.program_id(0) * keys + tl.arange(0, keys), tl.program_id(1).to(tl.int64)
    own, column = tl.arange(0, head_tile)[:, None], tl.arange(0, width)[None, :]
    head, there = row * heads + own, (slot >= first) & (slot < end)
    query = tl.load(queries + head * size + column, (own < heads) & (column < size), 0.0)
    block = tl.load(blocks + slot // block_size, there, 0).to(tl.int64)
    entry = block * block_stride + (slot % block_size + 1) * head_dim - size
    key = read_cached(cache + entry[:, None] + column, there[:, None] & (column < size), query)
    dots = tl.maximum(tl.dot(query, tl.trans(key), input_precision="ieee"), 0.0)
    weight = tl.load(weights + head, own < heads, 0.0)
    tl.store(scores + row * end + slot, tl.sum(dots * weight, 0), slot < end)


class SparseAttention(PagedAttention):
    def __init__(self, pool: Pool, table: Table, read: Reader) -> None:
        super().__init__(pool, table.places, read)
        self._table, self._shape = table, pool.shape

    def choose_keys(self, layer: int, queries: Tensor, weights: Tensor) -> Tensor:
        queries, weights = queries.to(self._pool.query_type).contiguous(), weights.contiguous()
        results, row = [], 0
        for span, (blocks, ancestors) in zip(self._table.spans, self._on_device, strict=True):
            step = max(1, _MOST_SCORES // span.end)
            for start in range(span.start, span.end, step):
                count = min(step, span.end - start)
                rows = slice(row, row := row + count)
                scores = self._scores(layer, queries[rows], weights[rows], blocks, span.end)
                seen = self._seen(span, range(start, start + count), ancestors)
                results.append(best_slots(scores, seen, self._shape.chosen))
        return torch.cat(results)

    def attend_chosen(self, layer: int, queries: Tensor, slots: Tensor, scale: float) -> Tensor:
        heads = (
            (queries * scale).to(self._pool.query_type).view(len(queries), self._shape.heads, -1)
        )
        padded = functional.pad(heads, (0, self._shape.head_dim - heads.shape[2]))
        self._wrapper.use(slots)
        return self._wrapper.run(padded, self._pool.pages[layer], 1, None).flatten(1)

    @cached_property
    def _wrapper(self) -> paths.ChosenWrapper:
        return paths.ChosenWrapper(self._shape, self._pool.device, self._table)

    @cached_property
    def _on_device(self) -> list[tuple[Tensor, Tensor]]:
        """Each span's blocks, and `[nodes, nodes]`: those on the path of each."""
        table = self._table
        return [
            (table.pages[start:], upload(spans.ancestors(span.parents), self._pool.device))
            for span, start in zip(table.spans, table.page_starts.tolist(), strict=False)
        ]

    def _seen(self, span: Span, rows: range, ancestors: Tensor) -> Tensor:
        """`[rows, span.end]`, for the rows of those slots."""
        slots = torch.arange(span.end, device=ancestors.device)
        seen = (slots <= slots[rows.start : rows.stop, None]) & (slots >= self._shape.first_slot)
        if nodes := range(max(0, rows.start - span.trunk), rows.stop - span.trunk):
            seen[-len(nodes) :, span.trunk :] = ancestors[nodes.start : nodes.stop]
        return seen

    def _scores(
        self, layer: int, queries: Tensor, weights: Tensor, blocks: Tensor, end: int
    ) -> Tensor:
        shape, pages, (rows, heads) = self._shape, self._pool.pages[layer], weights.shape
        scores, size = weights.new_empty(rows, end), queries.shape[1] // heads
        with torch.cuda.device(queries.get_device()):
            # Copies, since Triton would compile another binary for rows that are not aligned.
            score_kernel[(triton.cdiv(end, _KEYS), rows)](
                queries.clone(),
                weights.clone(),
                untyped(pages),
                blocks,
                scores,
                pages.stride(0),
                shape.first_slot,
                end,
                block_size=shape.block_size,
                head_dim=shape.head_dim,
                heads=heads,
                size=size,
                head_tile=paths.tile_width(heads),
                width=paths.tile_width(size),
                keys=_KEYS,
            )
        return scores
