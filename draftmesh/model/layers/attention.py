"""Grouped-query attention, and the handling of a pass's segments that it shares with MLA."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from draftmesh.model.layers.fp8_scales import ROTATED, scale_for
from draftmesh.model.layers.passes import Segment
from draftmesh.model.layers.rope import head_order
from draftmesh.model.spec import (
    AttentionSpec,
    CachePlace,
    LatentAttentionSpec,
    LinearSpec,
    RecurrentSpec,
)
from draftmesh.model.weights.loader import GatheringLinear, Linear, Loader, Norm, Projection
from draftmesh_kernels.tape import taping_only


class SelfAttention(ABC):
    _output: Linear | GatheringLinear

    def __init__(
        self,
        spec: AttentionSpec | LatentAttentionSpec | RecurrentSpec,
        load: Loader,
        place: CachePlace,
    ) -> None:
        self._cache, self._index, self._width = place.group, place.index, spec.output.outputs
        self._kernels, self._group = load.kernels, load.group
        self._sharing = load.group.for_attention
        self._summing = self._sharing.summing

    def __call__(self, x: Tensor, residual: Tensor | None, segments: list[Segment]) -> Tensor:
        if (dp_ranks := segments[0].dp_ranks) is None:
            return self._summing.sum(self._segments(x, self._summing.once(residual), segments))
        with taping_only(dp_ranks, self._group.rank):
            own = self._segments(x, residual, segments)
        return self._group.merge(own, dp_ranks, self._group.size)

    def _segments(self, x: Tensor, residual: Tensor | None, segments: list[Segment]) -> Tensor:
        if len(segments) == 1:
            return self._segment(x, residual, segments[0])
        sizes = [segment.rows for segment in segments]
        residuals = [None] * len(sizes) if residual is None else torch.split(residual, sizes)
        results = map(self._segment, torch.split(x, sizes), residuals, segments)
        return torch.cat(list(results))

    def _segment(self, x: Tensor, residual: Tensor | None, segment: Segment) -> Tensor:
        if not segment.attentions:
            return x.new_zeros(len(x), self._width)
        return self._output(self._attend(x, segment), residual, segment.adapters)

    @abstractmethod
    def _attend(self, x: Tensor, segment: Segment) -> Tensor:
        """Caches the rows, and returns their heads' results side by side."""


class HeadNorm:
    """The norm of a layer's queries, keys or values: of each head, or of all heads together."""

    def __init__(self, norm: Norm, load: Loader, heads: int, order: Tensor) -> None:
        self._kernels, self._eps, self._size = load.kernels, norm.eps, len(order)
        by_head = norm.weight.view(-1, len(order))[:, order]
        self._cache_scale = scale_for(load, by_head.flatten(), None, ROTATED)
        self._ranks = load.group.for_attention if len(by_head) > 1 else None
        self._heads, self.weight = heads, by_head.flatten()

    def scale_for_cache(self) -> float:
        """Has its results fit an fp8 cache. Returns the factor."""
        self.weight = self.weight * self._cache_scale
        return self._cache_scale

    def __call__(self, x: Tensor) -> Tensor:
        if not (ranks := self._ranks):
            heads = x.view(len(x), -1, self._size)
            return self._kernels.rms_norm(heads, self.weight, self._eps).view(len(x), -1)
        whole, width = ranks.gather(x, self._heads, self._size), x.shape[1]
        normed = self._kernels.rms_norm(whole, self.weight, self._eps)
        shares = self._kernels.split(normed, [width] * (len(self.weight) // width))
        first: int = ranks.share(self._heads, self._size).start
        return shares[first // width]


class _HeadsAttention(SelfAttention):
    """From rotated queries on. The cache holds keys and values times `scales`."""

    def __init__(self, spec: AttentionSpec, load: Loader, place: CachePlace) -> None:
        super().__init__(spec, load, place)
        self._spec, self._order = spec, head_order(spec.rope)

    def _own(self, load: Loader, matrix: LinearSpec, heads: int) -> Projection:
        return load.projection(matrix, self._sharing.share(heads, self._spec.cache.head_dim))

    def _load_output(self, load: Loader, key_scale: float, value_scale: float) -> None:
        spec, cache = self._spec, self._spec.cache
        self.scales, self._scale = (key_scale, value_scale), spec.scale / key_scale
        self._gate = spec.gate and load.linear(self._own(load, spec.gate, cache.heads))
        self._sinks = None
        if spec.sinks:
            self._sinks = load.vector(spec.sinks, cache.heads)[self._sharing.share(cache.heads)]
        self._output = load.last_linear(spec.output, self._sharing, value_scale)

    def _attend(self, x: Tensor, segment: Segment) -> Tensor:
        attention, queries = segment.attentions[self._cache], self.store(x, segment)
        if rope := self._spec.query_rope:
            queries = self._rotated(queries, segment.rotations[rope])
        mixed = attention.attend(
            self._index, queries, self._scale, self._spec.cache.window, self._sinks
        )
        if self._gate:
            return self._kernels.sigmoid_gate(mixed, self._gate(x, adapters=segment.adapters))
        return mixed

    def _rotated(self, queries: Tensor, rotations: Tensor) -> Tensor:
        heads = queries.view(len(queries), -1, len(self._order))
        return self._kernels.rotate(heads, rotations).view(len(queries), -1)

    @abstractmethod
    def store(self, x: Tensor, segment: Segment) -> Tensor:
        """Caches the rows' keys and values, if it has its own, and returns their queries."""


class GroupedAttention(_HeadsAttention):
    def __init__(
        self, spec: AttentionSpec, load: Loader, place: CachePlace, norm: Tensor | None
    ) -> None:
        """`norm` is the weight of the norm that its input comes from, if there is one."""
        super().__init__(spec, load, place)
        cache, order = spec.cache, self._order
        query = self._own(load, spec.query, cache.heads).with_heads_in(order)
        key = self._own(load, spec.key, cache.kv_heads).with_heads_in(order)
        value = self._own(load, spec.value, cache.kv_heads)
        self._sizes = [len(each.weight) for each in (query, key, value)]
        self._norms: list[HeadNorm] = []  # of the first of those three
        if spec.qk_norms:
            for each, heads in zip(spec.qk_norms, (cache.heads, cache.kv_heads), strict=True):
                self._norms.append(HeadNorm(load.norm(each), load, heads, order))
            key_scale = self._norms[1].scale_for_cache()
        else:
            key = key.times(key_scale := scale_for(load, norm, spec.key, ROTATED))
        if eps := spec.value_norm_eps:
            plain = Norm(load.kernels, torch.ones(cache.head_dim, device=load.kernels.device), eps)
            self._norms.append(HeadNorm(plain, load, cache.kv_heads, order))
            value_scale = self._norms[2].scale_for_cache()
        else:
            value = value.times(value_scale := scale_for(load, norm, spec.value))
        self._qkv = load.linear(query, key, value)
        self._load_output(load, key_scale, value_scale)

    def store(self, x: Tensor, segment: Segment) -> Tensor:
        qkv = self._qkv(x, adapters=segment.adapters)
        if self._norms:
            parts = self._kernels.split(qkv, self._sizes)
            normed = [norm(part) for norm, part in zip(self._norms, parts, strict=False)]
            qkv = self._kernels.concat([*normed, *parts[len(normed) :]])
        attention = segment.attentions[self._cache]
        return attention.rope_and_store(self._index, qkv, segment.rotations[self._spec.rope])


class SharingAttention(_HeadsAttention):
    """Has only queries, and attends to what `source` has cached."""

    def __init__(
        self, spec: AttentionSpec, load: Loader, place: CachePlace, source: GroupedAttention
    ) -> None:
        super().__init__(spec, load, place)
        heads, order = spec.cache.heads, self._order
        self._query = load.linear(self._own(load, spec.query, heads).with_heads_in(order))
        self._norm = spec.qk_norms and HeadNorm(load.norm(spec.qk_norms[0]), load, heads, order)
        self._load_output(load, *source.scales)

    def store(self, x: Tensor, segment: Segment) -> Tensor:
        queries = self._query(x, adapters=segment.adapters)
        normed = self._norm(queries) if self._norm else queries
        return self._rotated(normed, segment.rotations[self._spec.rope])
