"""The reference's paged attention."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from draftmesh_kernels.interface import FP8_MAX, Attention, CacheShape, Layers, Move, Others, Span


def rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    """`[rows, heads, size]`. Element i of a head turns with element i + size / 2."""
    cos, sin = rotations[:, None].chunk(2, -1)
    first, second = heads.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def narrow(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.clamp(-FP8_MAX, FP8_MAX) if dtype.itemsize == 1 else x).to(dtype)


def visible(span: Span, window: int | None) -> Tensor:
    """`[rows, end]`: the slots that each row attends to."""
    seen = torch.zeros(span.end - span.start, span.end, dtype=torch.bool)
    for row, slot in enumerate(range(span.start, span.end)):
        while slot >= span.trunk:
            seen[row, slot] = True
            slot = span.trunk + span.parents[slot - span.trunk]
        seen[row, : slot + 1] = True
    if window is not None:
        seen &= seen.flip(1).cumsum(1).flip(1) <= window
    if span.bidirectional:
        seen |= torch.ones_like(seen).triu(span.start)
    return seen


def best_slots(scores: Tensor, seen: Tensor, count: int) -> Tensor:
    """What `choose_keys` returns, from `[rows, slots]`."""
    lowest, end = torch.finfo().min, scores.shape[1]
    merits = scores.nan_to_num(lowest).masked_fill(~seen, -torch.inf)
    ranked = merits.argsort(dim=1, descending=True, stable=True)[:, :count]
    slots = ranked.masked_fill(~seen.gather(1, ranked), end).sort().values
    padded = functional.pad(slots, (0, count - slots.shape[1]), value=end)
    return padded.masked_fill(padded == end, -1).int()


def _with_sinks(cached: Tensor, seen: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Adds a key and a value of zeros, to whose score each head's mask adds its sink."""
    hidden = torch.where(seen, 0, -torch.inf).expand(len(sinks), -1, -1)
    mask = torch.cat([hidden, sinks[:, None, None].expand(-1, len(seen), 1)], 2)
    return functional.pad(cached, (0, 0, 0, 1)), mask


class ReferenceCache:
    trees = True

    def __init__(self, memory: Tensor, shape: CacheShape) -> None:
        self.shape = shape
        # [block, layer, keys or values, slot, kv head, head_dim]; MLA has keys alone.
        self.data = torch.unflatten(
            memory.view(shape.dtype),
            1,
            (shape.layers, -1, shape.block_size, shape.kv_heads, shape.head_dim),
        )

    def locate(self, blocks: Sequence[int], slots: Sequence[int]) -> tuple[list[int], list[int]]:
        size = self.shape.block_size
        return [blocks[slot // size] for slot in slots], [slot % size for slot in slots]

    def read(self, layer: int, blocks: Sequence[int], start: int, end: int) -> Tensor:
        found, offsets = self.locate(blocks, range(start, end))
        return self.data[found, layer, :, offsets].float()

    def attention(self, spans: Sequence[Span]) -> Attention:
        return ReferenceAttention(self, spans)

    def run(
        self, spans: Sequence[Span], layers: Layers, *inputs: Tensor, others: Others = ()
    ) -> Tensor:
        parts = (cache.attention(its) for cache, its in others)
        return layers(self.attention(spans), *parts, *inputs)

    def record(
        self, sequences: int, layers: Layers, *inputs: Tensor, others: Sequence[object] = ()
    ) -> None:
        """It replays nothing."""

    def move(self, moves: Sequence[Move]) -> None:
        for blocks, source, target in moves:
            block, offset = self.locate(blocks, [source, target])
            self.data[block[1], :, :, offset[1]] = self.data[block[0], :, :, offset[0]]

    def latents(self, layer: int, blocks: Sequence[int], start: int, end: int) -> Tensor:
        return self.read(layer, blocks, start, end)[:, 0, 0]


class ReferenceAttention:
    def __init__(self, cache: ReferenceCache, spans: Sequence[Span]) -> None:
        self._cache = cache
        self._spans = spans
        self._rows = [span.end - span.start for span in spans]

    def rope_and_store(self, layer: int, qkv: Tensor, rotations: Tensor) -> Tensor:
        shape = self._cache.shape
        heads = qkv.view(len(qkv), -1, shape.head_dim)
        queries, keys, values = torch.split(heads, [shape.heads, shape.kv_heads, shape.kv_heads], 1)
        self._store(layer, torch.stack([rotate(keys, rotations), values], 1))
        return rotate(queries, rotations).flatten(1)

    def store_latents(self, layer: int, keys: Tensor) -> None:
        self._store(layer, keys[:, None, None])

    def attend(
        self,
        layer: int,
        queries: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        shape, outputs = self._cache.shape, []
        heads = queries.view(len(queries), shape.heads, -1)
        for span, rows in zip(self._spans, torch.split(heads, self._rows), strict=True):
            cached = self._cache.read(layer, span.blocks, shape.first_slot, span.end)
            cached = cached.permute(1, 2, 0, 3)
            seen = visible(span, window)[:, shape.first_slot :].to(queries.device)
            if sinks is not None:
                cached, seen = _with_sinks(cached, seen, sinks)
            mixed = functional.scaled_dot_product_attention(
                rows.transpose(0, 1),
                cached[0],
                cached[-1, ..., : shape.value_dim],
                seen,
                scale=scale,
                enable_gqa=True,
            )
            outputs.append(mixed.transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def choose_keys(self, layer: int, queries: Tensor, weights: Tensor) -> Tensor:
        shape, results = self._cache.shape, []
        heads = torch.split(queries.view(*weights.shape, -1), self._rows)
        by_span = torch.split(weights, self._rows)
        for span, its, weight in zip(self._spans, heads, by_span, strict=True):
            keys = self._cache.latents(layer, span.blocks, 0, span.end)[:, -its.shape[2] :]
            scores = ((its @ keys.T).relu() * weight[..., None]).sum(1)
            seen = visible(span, None).to(queries.device)
            seen[:, : shape.first_slot] = False
            results.append(best_slots(scores, seen, shape.chosen))
        return torch.cat(results)

    def attend_chosen(self, layer: int, queries: Tensor, slots: Tensor, scale: float) -> Tensor:
        shape, results = self._cache.shape, []
        heads = torch.split(queries.view(len(queries), shape.heads, -1), self._rows)
        by_span = torch.split(slots, self._rows)
        for span, its, chosen in zip(self._spans, heads, by_span, strict=True):
            keys = self._cache.latents(layer, span.blocks, 0, span.end)[chosen]
            keys, seen = keys.masked_fill(chosen[..., None] < 0, 0), chosen[:, None] >= 0
            mixed = functional.scaled_dot_product_attention(
                its, keys[..., : its.shape[2]], keys[..., : shape.latent], seen, scale=scale
            )
            results.append(mixed.flatten(1))
        return torch.cat(results)

    def _store(self, layer: int, entries: Tensor) -> None:
        entries = narrow(entries, self._cache.shape.dtype)
        for span, rows in zip(self._spans, torch.split(entries, self._rows), strict=True):
            blocks, offsets = self._cache.locate(span.blocks, range(span.start, span.end))
            self._cache.data[blocks, layer, :, offsets] = rows
