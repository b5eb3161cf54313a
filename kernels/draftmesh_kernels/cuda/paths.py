"""Paged attention in Triton, for any shape, with the same bits for a row in any pass.

A row reads its path in the order of its positions, so a tree's node sees what the end of a plain
sequence would. Positions are cut into tiles of a fixed size, which are dealt in turn to a fixed
number of partial sums, and those are merged in order. A masked key adds an exact zero.
"""

from collections.abc import Iterator

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from draftmesh_kernels.cuda.spans import AsLastRow
from draftmesh_kernels.cuda.store import e4m3, untyped
from draftmesh_kernels.cuda.tables import Table
from draftmesh_kernels.indexing import upload
from draftmesh_kernels.interface import CacheShape, Span

SPLITS = 8
MOST_KEYS = 64  # a tile
_MERGED_HEADS = 8  # a program
FIELDS = 10  # of a work item; `PathWrapper.plan` lists them
NO_WINDOW = 1 << 30


@triton.jit
def read_cached(pointers, mask, like):
    values = tl.load(pointers, mask, 0)
    if pointers.dtype.element_ty == tl.uint8:
        values = e4m3(values.to(tl.int32)).to(like.dtype)
    return values


@triton.jit
def attend_kernel(
    queries,
    cache,
    table,
    pages,
    sums,
    statistics,
    block_stride,
    scale,
    block_size: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    query_dim: tl.constexpr,
    value_dim: tl.constexpr,
    latent: tl.constexpr,
    width: tl.constexpr,
    rotary_width: tl.constexpr,
    pairs: tl.constexpr,
    keys: tl.constexpr,
    splits: tl.constexpr,
    fields: tl.constexpr,
):
    """A program has `pairs` (row, head) pairs of rows on one path, one kv head and one split."""
    item = table + tl.program_id(0) * fields
    rows = tl.load(item)
    if rows > 0:
        kv_head, split = tl.program_id(1), tl.program_id(2)
        first_pair, first_position = tl.load(item + 2), tl.load(item + 3)
        trunk, dropped = tl.load(item + 4), tl.load(item + 5)
        window, path = tl.load(item + 7), table + tl.load(item + 8)
        blocks = pages + tl.load(item + 9)
        pair = first_pair + tl.arange(0, pairs)[:, None]
        real, position = pair // group < rows, first_position + pair // group
        row = (tl.load(item + 1) + pair // group).to(tl.int64)
        head = (row * kv_heads + kv_head) * group + pair % group
        column = tl.arange(0, width)[None, :]
        query = tl.load(queries + head * query_dim + column, real & (column < value_dim), 0.0)
        if latent:
            rest = value_dim + tl.arange(0, rotary_width)[None, :]
            rotary = tl.load(queries + head * query_dim + rest, real & (rest < query_dim), 0.0)

        # Only slots that some row sees are read, as any other may hold NaN.
        lowest = tl.maximum(tl.load(item + 6), first_position + first_pair // group - window + 1)
        last = first_position + tl.minimum((first_pair + pairs - 1) // group, rows - 1)
        first_tile = lowest // keys + (split + splits - lowest // keys % splits) % splits
        peak = tl.full((pairs, 1), -1e30, tl.float32)
        mass = tl.zeros((pairs, 1), tl.float32)
        total = tl.zeros((pairs, width), tl.float32)
        for tile in range(first_tile, last // keys + 1, splits):
            at = tile * keys + tl.arange(0, keys)
            there = (at >= lowest) & (at <= last)
            node = tl.load(path + (at - trunk), there & (at >= trunk), 0)
            slot = tl.where(at >= trunk, node, at - dropped)
            block = tl.load(blocks + slot // block_size, there, 0).to(tl.int64)
            entry = block * block_stride + (slot % block_size * kv_heads + kv_head) * head_dim
            start, kept = cache + entry[:, None], there[:, None] & (column < value_dim)
            key = read_cached(start + column, kept, query)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if latent:
                turned = read_cached(start + rest, there[:, None] & (rest < query_dim), query)
                scores = tl.dot(rotary, tl.trans(turned), scores, input_precision="ieee")
                value = key
            else:
                value = read_cached(start + block_size * kv_heads * head_dim + column, kept, query)
            seen = there[None, :] & (at[None, :] <= position) & (at[None, :] > position - window)
            scores = tl.where(seen, scores * scale, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
            shares, fading = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
            mass = mass * fading + tl.sum(shares, 1, keep_dims=True)
            total = tl.dot(shares.to(query.dtype), value, total * fading, input_precision="ieee")
            peak = new_peak

        part = head * splits + split
        tl.store(sums + part * value_dim + column, total, real & (column < value_dim))
        tl.store(statistics + 2 * part, peak, real)
        tl.store(statistics + 2 * part + 1, mass, real)


@triton.jit
def merge_kernel(
    sums,
    statistics,
    sinks,
    out,
    heads: tl.constexpr,
    value_dim: tl.constexpr,
    width: tl.constexpr,
    splits: tl.constexpr,
    tile: tl.constexpr,
):
    own = tl.minimum(tl.program_id(1) * tile + tl.arange(0, tile)[:, None], heads - 1)
    head, column = tl.program_id(0).to(tl.int64) * heads + own, tl.arange(0, width)[None, :]
    if sinks is None:
        peak, mass = tl.full((tile, 1), -1e30, tl.float32), tl.zeros((tile, 1), tl.float32)
    else:
        peak, mass = tl.load(sinks + own), tl.full((tile, 1), 1, tl.float32)
    total = tl.zeros((tile, width), tl.float32)
    for split in tl.static_range(splits):
        part = head * splits + split
        its_peak = tl.load(statistics + 2 * part)
        new_peak = tl.maximum(peak, its_peak)
        fading, share = tl.exp(peak - new_peak), tl.exp(its_peak - new_peak)
        its_sum = tl.load(sums + part * value_dim + column, column < value_dim, 0.0)
        mass = mass * fading + tl.load(statistics + 2 * part + 1) * share
        total, peak = total * fading + its_sum * share, new_peak
    tl.store(out + head * value_dim + column, total / mass, column < value_dim)


def runs(span: Span) -> Iterator[tuple[int, list[int]]]:
    """Cuts a span where a row does not follow the one before.

    Gives each run's number of rows, and the slots of the nodes up to its last row.
    """
    trunk, first = span.trunk, span.start
    if span.bidirectional or isinstance(span, AsLastRow):
        yield from [(1, [])] * (span.end - first)
        return
    paths: list[list[int]] = [[]]  # by node, after the trunk's
    for node, parent in enumerate(span.parents):
        paths.append([*paths[parent + 1], trunk + node])
    for slot in range(max(first + 1, trunk), span.end + 1):
        if slot == span.end or trunk + span.parents[slot - trunk] != slot - 1:
            yield slot - first, paths[slot - trunk]
            first = slot


def tile_width(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


class PathWrapper:
    """As FlashInfer's wrappers. For a graph, it plans into a `buffer` that the recording reads."""

    def __init__(self, shape: CacheShape, device: torch.device, buffer: Tensor | None) -> None:
        self._shape, self._device, self._buffer = shape, device, buffer
        self._group = shape.heads // shape.kv_heads
        # As many as fit in registers and shared memory.
        row_bytes = tile_width(shape.value_dim) * max(2, shape.dtype.itemsize)
        self._pairs = min(64, max(16, (16 << 10) // row_bytes))

    def plan(self, table: Table, window: int | None) -> None:
        """Padding gets no item, so its results are whatever the memory held."""
        items: list[tuple[int, ...]] = []
        nodes: list[int] = []  # each run's path
        ends, pages = table.row_starts[1:].tolist(), table.page_starts.tolist()
        for span, end, blocks in zip(table.spans, ends, pages, strict=False):
            row, shift = end - span.end + span.start, span.dropped
            common = (span.trunk + shift, shift, self._shape.first_slot + shift)
            for rows, path in () if span.absent else runs(span):
                position = span.trunk + len(path) - rows + shift
                # A bidirectional row attends as the last one, with a window that is so much longer.
                reach = (window or NO_WINDOW) + (end - 1 - row) * span.bidirectional
                items += [
                    (rows, row, pair, position, *common, reach, len(nodes), blocks)
                    for pair in range(0, rows * self._group, self._pairs)
                ]
                nodes += path
                row += rows
        # A graph launches as many as any pass of its rows can have.
        most = ends[-1] * -(-self._group // self._pairs)
        self._items = len(items) if self._buffer is None else most
        fields = np.zeros((self._items, FIELDS), np.int32)
        fields[: len(items)] = np.reshape(items, (-1, FIELDS))
        fields[:, -2] += fields.size
        self._table = self._send(np.append(fields, np.array(nodes, np.int32)))
        self._pages = table.pages

    def _send(self, plan: NDArray[np.int32]) -> Tensor:
        sent = upload(plan, self._device)
        return sent if self._buffer is None else self._buffer[: len(sent)].copy_(sent)

    def run(self, queries: Tensor, layer: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        """`layer` is `[block, keys or values, slot, kv head, head_dim]`."""
        shape, rows = self._shape, len(queries)
        out = queries.new_empty(rows, shape.heads, shape.value_dim, dtype=torch.float32)
        sums = out.new_empty(rows, shape.heads, SPLITS, shape.value_dim)
        statistics = out.new_empty(rows, shape.heads, SPLITS, 2)
        sizes = {
            "value_dim": shape.value_dim,
            "width": tile_width(shape.value_dim),
            "splits": SPLITS,
        }
        with torch.cuda.device(queries.get_device()):
            attend_kernel[(self._items, shape.kv_heads, SPLITS)](
                queries,
                untyped(layer),
                self._table,
                self._pages,
                sums,
                statistics,
                layer.stride(0),
                float(scale),
                block_size=shape.block_size,
                kv_heads=shape.kv_heads,
                group=self._group,
                head_dim=shape.head_dim,
                query_dim=queries.shape[2],
                latent=bool(shape.latent),
                rotary_width=tile_width(queries.shape[2] - shape.value_dim),
                pairs=self._pairs,
                keys=min(MOST_KEYS, self._pairs),
                fields=FIELDS,
                num_stages=2,
                **sizes,
            )
            merge_kernel[(rows, triton.cdiv(shape.heads, _MERGED_HEADS))](
                sums, statistics, sinks, out, heads=shape.heads, tile=_MERGED_HEADS, **sizes
            )
        return out
