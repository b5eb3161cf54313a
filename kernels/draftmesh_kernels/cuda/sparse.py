"""Sparse MLA in Triton. A row scores its path, chooses the best slots, and reads those as a path.

No launch and no tensor has the size of the context, so a graph can hold them.
"""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from draftmesh_kernels.cuda import paths
from draftmesh_kernels.cuda.attention import PagedAttention
from draftmesh_kernels.cuda.filtering import edge, sort_key
from draftmesh_kernels.cuda.padding import Size
from draftmesh_kernels.cuda.paths import read_cached
from draftmesh_kernels.cuda.pool import Pool, TritonPool, Wrapper
from draftmesh_kernels.cuda.rounding import rounded
from draftmesh_kernels.cuda.store import untyped
from draftmesh_kernels.cuda.tables import Table
from draftmesh_kernels.interface import Span

_KEYS, _SCORES = 32, 1024  # a tile, when they are scored and when they are chosen
_PROGRAMS, _MOST_SPLITS = 1024, 64  # that score: in all, and for one row
_MOST_SCORES = 1 << 25  # at a time
_FLOAT_MAX = tl.constexpr(torch.finfo().max)
# A row's path has its number of keys, its span's trunk, and where its nodes and its pages start.
_COUNT, _TRUNK, _NODES, _PAGES, _FIELDS = map(tl.constexpr, range(5))


@triton.jit
def _slots(plan, path, positions, there):
    trunk = tl.load(path + _TRUNK)
    nodes = plan + tl.load(path + _NODES)
    node = tl.load(nodes + (positions - trunk), there & (positions >= trunk), 0)
    return tl.where(positions >= trunk, node, positions)


@triton.jit(do_not_specialize=["first_row", "room"], do_not_specialize_on_alignment=["plan"])
def score_kernel(
    queries,
    weights,
    cache,
    plan,
    pages,
    scores,
    block_stride,
    first_row,
    room,
    first_slot: tl.constexpr,
    block_size: tl.constexpr,
    head_dim: tl.constexpr,
    heads: tl.constexpr,
    size: tl.constexpr,
    head_tile: tl.constexpr,
    width: tl.constexpr,
    keys: tl.constexpr,
):
    """A row's programs take its tiles in turn. An index key is the end of a cached key."""
    row = first_row + tl.program_id(0).to(tl.int64)
    path = plan + row * _FIELDS
    count, blocks = tl.load(path + _COUNT), pages + tl.load(path + _PAGES)
    own, column = tl.arange(0, head_tile)[:, None], tl.arange(0, width)[None, :]
    head = row * heads + own
    query = tl.load(queries + head * size + column, (own < heads) & (column < size), 0.0)
    weight = tl.load(weights + head, own < heads, 0.0)
    for start in range(tl.program_id(1) * keys, count, tl.num_programs(1) * keys):
        index = start + tl.arange(0, keys)
        there = index < count
        slot = _slots(plan, path, first_slot + index, there)
        block = tl.load(blocks + slot // block_size, there, 0).to(tl.int64)
        entry = block * block_stride + (slot % block_size + 1) * head_dim - size
        key = read_cached(cache + entry[:, None] + column, there[:, None] & (column < size), query)
        dots = tl.maximum(tl.dot(query, tl.trans(key), input_precision="ieee"), 0.0)
        score = tl.sum(dots * weight, 0)
        score = tl.where(score > -_FLOAT_MAX, score, -_FLOAT_MAX)  # NaN too
        tl.store(scores + tl.program_id(0) * room + index, score, there)


@triton.jit(do_not_specialize=["first_row", "room"], do_not_specialize_on_alignment=["plan"])
def choose_kernel(
    scores,
    plan,
    slots,
    first_row,
    room,
    first_slot: tl.constexpr,
    chosen: tl.constexpr,
    tile: tl.constexpr,
):
    """Finds a row's least chosen score, and lists the slots above it and the first that tie."""
    row = first_row + tl.program_id(0).to(tl.int64)
    path, own, out = plan + row * _FIELDS, scores + tl.program_id(0) * room, slots + row * chosen
    count = tl.load(path + _COUNT)
    least = edge(own, tl.full((), -0x80000000, tl.int32), 0.0, 1.0, chosen, False, count, tile)
    ties, taken = tl.full((), chosen, tl.int32), tl.full((), 0, tl.int32)
    for start in range(0, count, tile):
        index = start + tl.arange(0, tile)
        key = sort_key(tl.load(own + index, index < count, 0.0))
        ties -= tl.sum(((index < count) & (key > least)).to(tl.int32), 0)
    for start in range(0, count, tile):
        index = start + tl.arange(0, tile)
        key = sort_key(tl.load(own + index, index < count, 0.0))
        tied = (key == least).to(tl.int32)
        kept = (index < count) & ((key > least) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties)))
        place = taken + tl.cumsum(kept.to(tl.int32), 0) - 1
        tl.store(out + place, _slots(plan, path, first_slot + index, kept), kept)
        ties -= tl.sum(tied, 0)
        taken += tl.sum(kept.to(tl.int32), 0)
    for start in range(count, chosen, tile):
        index = start + tl.arange(0, tile)
        tl.store(out + index, -1, index < chosen)


class ChosenWrapper(paths.PathWrapper):
    """It attends to the slots that `use` has given: for each row, a path with no trunk."""

    def plan(self, table: Table, window: int | None) -> None:
        shape, ends = self._shape, table.row_starts[1:].tolist()
        rows, nodes = np.zeros((ends[-1], _FIELDS.value), np.int32), list[int]()
        for span, end, blocks in zip(table.spans, ends, table.page_starts.tolist(), strict=False):
            row = end - span.end + span.start
            for count, path in () if span.absent else paths.runs(span):
                keys = span.trunk + len(path) - shape.first_slot  # of its last row
                rows[row : row + count] = keys, span.trunk, rows.size + len(nodes), blocks
                rows[row : row + count, _COUNT.value] -= np.arange(count)[::-1]
                nodes += path
                row += count

        counts, numbers = rows[:, _COUNT.value, None], np.arange(len(rows))[:, None]
        pairs = np.arange(0, self._group, self._pairs)
        first_slots = len(rows) * len(pairs) * paths.FIELDS + numbers * shape.chosen
        fields = [counts > 0, numbers, pairs, counts.clip(max=shape.chosen) - 1, 0, 0, 0]
        fields += [paths.NO_WINDOW, first_slots, rows[:, _PAGES.value, None]]
        items = np.stack(np.broadcast_arrays(*fields), 2).astype(np.int32)
        plan = self._send(np.concatenate([items.ravel(), rows.ravel(), np.array(nodes, np.int32)]))
        self._fields, self._paths = plan[: items.size], plan[items.size :]
        self._items, self._pages = len(rows) * len(pairs), table.pages
        # In a graph, `SparsePool.fits` has checked that all rows have room at once.
        longest = max(1, int(counts.max()))
        self._room = longest if self._buffer is None else _MOST_SCORES // len(rows)

    def choose(self, queries: Tensor, weights: Tensor, layer: Tensor) -> Tensor:
        shape, (rows, heads), room = self._shape, weights.shape, self._room
        scores, size = weights.new_empty(max(_MOST_SCORES, room)), queries.shape[1] // heads
        slots = weights.new_empty(rows, shape.chosen, dtype=torch.int32)
        with torch.cuda.device(queries.get_device()):
            for first in range(0, rows, step := len(scores) // room):
                count = min(step, rows - first)
                splits = min(_MOST_SPLITS, triton.cdiv(_PROGRAMS, count), triton.cdiv(room, _KEYS))
                score_kernel[(count, splits)](
                    queries,
                    weights,
                    untyped(layer),
                    self._paths,
                    self._pages,
                    scores,
                    layer.stride(0),
                    first,
                    room,
                    first_slot=shape.first_slot,
                    block_size=shape.block_size,
                    head_dim=shape.head_dim,
                    heads=heads,
                    size=size,
                    head_tile=paths.tile_width(heads),
                    width=paths.tile_width(size),
                    keys=_KEYS,
                    num_stages=2,
                )
                sizes = first, room, shape.first_slot, shape.chosen, _SCORES
                choose_kernel[(count,)](scores, self._paths, slots, *sizes, num_warps=16)
        return slots

    def use(self, slots: Tensor) -> None:
        self._table = torch.cat([self._fields, slots.flatten()])


class SparsePool(TritonPool):
    wrapper_class = ChosenWrapper

    def fits(self, spans: Sequence[Span], size: Size) -> bool:
        scores = size.rows * max(self._ends(spans, size))
        return scores <= _MOST_SCORES and super().fits(spans, size)


class SparseAttention(PagedAttention):
    def __init__(self, pool: Pool, places: Tensor, planned: Callable[[], Wrapper]) -> None:
        def read(
            queries: Tensor, pages: Tensor, scale: float, window: int | None, sinks: Tensor | None
        ) -> Tensor:
            return planned().run(queries, pages, scale, sinks)

        super().__init__(pool, places, read)
        self._planned = cast(Callable[[], ChosenWrapper], planned)

    def choose_keys(self, layer: int, queries: Tensor, weights: Tensor) -> Tensor:
        queries = rounded(queries, self._pool.query_type).contiguous()
        # A copy, since Triton would compile another binary for a view that is not aligned.
        weights = weights.clone(memory_format=torch.contiguous_format)
        return self._planned().choose(queries, weights, self._pool.pages[layer])

    def attend_chosen(self, layer: int, queries: Tensor, slots: Tensor, scale: float) -> Tensor:
        self._planned().use(slots)
        return self.attend(layer, queries, scale, None)
