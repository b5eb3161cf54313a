"""Multi-head latent attention (MLA). The cache has each token's latent and one rotary key.

The absorbed form moves the queries into the latent's space and attends to the cache as it is.
The expanded form, for long chunks, projects the cache up to keys and values a piece at a time.
Sparse MLA is always absorbed, and attends to the keys that an indexer has chosen.
"""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from draftmesh.model.layers.attention import SelfAttention
from draftmesh.model.layers.fp8_scales import ROTATED, scale_for
from draftmesh.model.layers.indexer import Indexer
from draftmesh.model.layers.passes import Segment
from draftmesh.model.layers.rope import head_order
from draftmesh.model.spec import CachePlace, LatentAttentionSpec
from draftmesh.model.weights.adapters import Deltas
from draftmesh.model.weights.loader import Loader, Projection
from draftmesh_kernels import NO_ADAPTER, KVCache, Partial, Span, SparseAttention, Stack
from draftmesh_kernels.formats import as_floats

PIECE_TOKENS = 1024


class _ByHead:
    """A matrix for each head. The deltas are each adapter's for each head."""

    def __init__(self, load: Loader, matrices: Stack, deltas: Deltas) -> None:
        self._kernels, self._matrices, self._slot = load.kernels, matrices, load.slot(deltas)

    def __call__(self, x: Tensor, segment: Segment) -> Tensor:
        y = self._matrices.each(x)
        if self._slot.packed is None or segment.head_adapters is None:
            return y
        return self._kernels.scale_add(self._slot.packed(x, segment.head_adapters), 1, y)


class LatentAttention(SelfAttention):
    def __init__(
        self, spec: LatentAttentionSpec, load: Loader, place: CachePlace, norm: Tensor | None
    ) -> None:
        super().__init__(spec, load, place)
        self._spec, heads, rank = spec, spec.cache.heads, spec.cache.latent
        share = self._sharing.share
        key_dim, pair_dim = spec.nope_dim + spec.rope.size, spec.nope_dim + spec.value_dim

        key = load.projection(spec.kv_down)
        rope_scale = scale_for(load, norm, spec.kv_down, ROTATED, outputs=slice(rank, None))
        key = self._for_rope(key, len(key.weight), rope_scale)
        query = load.projection(spec.query, share(heads, key_dim))
        query = self._for_rope(query, key_dim, 1 / rope_scale)
        if spec.query_down:
            self._query_up, self._query_norm = load.linear(query), load.norm(spec.query_down[1])
            query = load.projection(spec.query_down[0])
        self._down = load.linear(query, key)
        self._down_sizes = [len(query.weight), rank, spec.rope.size]

        kv_norm = load.norm(spec.kv_norm)
        latent_scale = scale_for(load, kv_norm.weight, None)
        self._kv_norm = replace(kv_norm, weight=kv_norm.weight * latent_scale)
        up = load.projection(spec.kv_up, share(heads, pair_dim)).taking(latent_scale)
        self._up = load.linear(up)
        starts, nope_dim = range(0, len(up.weight), pair_dim), spec.nope_dim
        by_head = [up.weight[n : n + pair_dim] for n in starts]
        deltas = up.deltas.split([slice(n, n + pair_dim) for n in starts])
        # Groups of quantised weights do not survive transposing, so these are held as floats.
        transposed = ([load.unrounded(as_floats(w[:nope_dim]).T)] for w in by_head)
        keys = load.stack(transposed, len(by_head))
        of_keys = deltas.each(lambda delta: delta.rows(slice(nope_dim)).transposed())
        self._absorb = _ByHead(load, keys, of_keys)
        values = load.stack(([w[nope_dim:]] for w in by_head), len(by_head))
        self._value_up = _ByHead(load, values, deltas.each(lambda d: d.rows(slice(nope_dim, None))))
        self._output = load.last_linear(spec.output, self._sharing)
        self._indexer = Indexer(spec.indexer, load) if spec.indexer else None

    def _for_rope(self, projection: Projection, size: int, factor: float) -> Projection:
        """Scales the rotary end of each head of `size`, and orders it as the kernels take it."""
        start = size - self._spec.rope.size
        order = torch.cat([torch.arange(start), start + head_order(self._spec.rope)])
        rotary = torch.arange(len(projection.weight)) % size >= start
        return projection.with_heads_in(order).times(torch.where(rotary, factor, 1.0))

    def _attend(self, x: Tensor, segment: Segment) -> Tensor:
        attention = segment.attentions[self._cache]
        spec, kernels, rows = self._spec, self._kernels, len(x)
        rotations, adapters = segment.rotations[spec.rope], segment.adapters
        query, latent, rope_key = kernels.split(self._down(x, adapters=adapters), self._down_sizes)
        rope_key = kernels.rotate(rope_key.view(rows, 1, -1), rotations).view(rows, -1)
        key = [self._kv_norm(latent), rope_key]
        low_rank = self._query_norm(query) if spec.query_down else None
        sparse = cast(SparseAttention, attention)
        if self._indexer and low_rank is not None:
            index_key, queries, weights = self._indexer(x, low_rank, rotations, segment)
            attention.store_latents(self._index, kernels.concat([*key, index_key]))
            segment.chosen[:] = [sparse.choose_keys(self._index, queries, weights)]
        else:
            attention.store_latents(self._index, kernels.concat(key))

        if low_rank is not None:
            query = self._query_up(low_rank, adapters=adapters)
        sizes = [spec.nope_dim, spec.rope.size]
        nope, rotary = kernels.split(query.view(rows, -1, sum(sizes)), sizes)
        rotary = kernels.rotate(rotary, rotations)
        if segment.expanded:
            caches, span = segment.expanded
            queries = kernels.concat([nope, rotary])
            return self._attend_expanded(queries, caches[self._cache], span).flatten(1)
        absorbed = kernels.concat([self._absorb(nope, segment), rotary]).view(rows, -1)
        if spec.cache.chosen:
            mixed = sparse.attend_chosen(self._index, absorbed, segment.chosen[0], spec.scale)
        else:
            mixed = attention.attend(self._index, absorbed, spec.scale, None)
        return self._value_up(mixed.view(rows, -1, spec.cache.latent), segment).view(rows, -1)

    def _attend_expanded(self, queries: Tensor, cache: KVCache, span: Span) -> Tensor:
        def attend(start: int, end: int) -> Partial:
            # Its own chunk is read back too, so that every key is rounded as the cache rounds it.
            cached = cache.latents(self._index, span.blocks, start, end)
            keys, values = self._expand(cached, span.adapter)
            causal = start == span.start
            return self._kernels.attend_piece(queries, keys, values, self._spec.scale, causal)

        result = attend(span.start, span.end)
        for start in range(cache.shape.first_slot, span.start, PIECE_TOKENS):
            piece = attend(start, min(start + PIECE_TOKENS, span.start))
            result = self._kernels.merge(result, piece)
        return result[0]

    def _expand(self, cached: Tensor, adapter: int) -> tuple[Tensor, Tensor]:
        rank, nope_dim = self._spec.cache.latent, self._spec.nope_dim
        adapters = None
        if adapter != NO_ADAPTER:
            adapters = cached.new_full((len(cached), 1), adapter, dtype=torch.int32)
        pairs = self._up(cached[:, :rank].contiguous(), adapters=adapters)
        pairs = pairs.view(len(cached), -1, nope_dim + self._spec.value_dim)
        rope_keys = cached[:, None, rank:].expand(-1, pairs.shape[1], -1)
        return torch.cat([pairs[..., :nope_dim], rope_keys], 2), pairs[..., nope_dim:]
