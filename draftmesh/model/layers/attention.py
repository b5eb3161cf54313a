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
    NormSpec,
)
from draftmesh.model.weights.loader import Linear, Loader, Projection


class SelfAttention(ABC):
    _output: Linear

    def __init__(
        self, spec: AttentionSpec | LatentAttentionSpec, load: Loader, place: CachePlace
    ) -> None:
        self._cache, self._index, self._width = place.group, place.index, spec.output.outputs
        self._kernels, self._group = load.kernels, load.group
        self._sharing = load.group.for_attention

    def __call__(self, x: Tensor, residual: Tensor | None, segments: list[Segment]) -> Tensor:
        if len(segments) == 1:
            return self._group.sum(self._segment(x, residual, segments[0]))
        sizes = [segment.rows for segment in segments]
        residuals = [None] * len(sizes) if residual is None else torch.split(residual, sizes)
        results = map(self._segment, torch.split(x, sizes), residuals, segments)
        return self._group.sum(torch.cat(list(results)))

    def _segment(self, x: Tensor, residual: Tensor | None, segment: Segment) -> Tensor:
        if not segment.attentions:
            return x.new_zeros(len(x), self._width)
        mixed = self._attend(x, segment)
        return self._output(mixed, self._sharing.once(residual), segment.adapters)

    @abstractmethod
    def _attend(self, x: Tensor, segment: Segment) -> Tensor:
        """Caches the rows, and returns their heads' results side by side."""


class QkNorm:
    """The norm of a layer's queries or of its keys: of each head, or of all heads together."""

    def __init__(self, spec: NormSpec, load: Loader, heads: int, order: Tensor) -> None:
        self._kernels, self._eps, self._size = load.kernels, spec.eps, len(order)
        by_head = load.norm(spec).weight.view(-1, len(order))[:, order]
        self.scale = scale_for(load, by_head.flatten(), None, ROTATED)  # that keys would need
        self._ranks = load.group.for_attention if len(by_head) > 1 else None
        own = by_head[self._ranks.share(heads)] if self._ranks else by_head
        # Among the gathered shares, only this rank's own is kept, so it repeats its own weights.
        self.weight = own.flatten().repeat(self._ranks.size) if self._ranks else own[0]

    def __call__(self, x: Tensor) -> Tensor:
        if not (ranks := self._ranks):
            heads = x.view(len(x), -1, self._size)
            return self._kernels.rms_norm(heads, self.weight, self._eps).view(len(x), -1)
        normed = self._kernels.rms_norm(ranks.gather(x, len(self.weight)), self.weight, self._eps)
        return self._kernels.split(normed, [x.shape[1]] * ranks.size)[ranks.rank]


class GroupedAttention(SelfAttention):
    def __init__(
        self, spec: AttentionSpec, load: Loader, place: CachePlace, norm: Tensor | None
    ) -> None:
        """`norm` is the weight of the norm that its input comes from, if there is one."""
        super().__init__(spec, load, place)
        self._rope, self._window = spec.rope, spec.cache.window
        cache, order = spec.cache, head_order(spec.rope)

        def own(matrix: LinearSpec, heads: int) -> Projection:
            return load.projection(matrix, self._sharing.share(heads, cache.head_dim))

        query = own(spec.query, cache.heads).with_heads_in(order)
        key = own(spec.key, cache.kv_heads).with_heads_in(order)
        value = own(spec.value, cache.kv_heads)
        self._sizes = [len(each.weight) for each in (query, key, value)]
        self._norms = None
        if spec.qk_norms:
            key_norm = QkNorm(spec.qk_norms[1], load, cache.kv_heads, order)
            key_norm.weight = key_norm.weight * (key_scale := key_norm.scale)
            self._norms = QkNorm(spec.qk_norms[0], load, cache.heads, order), key_norm
        else:
            key = key.times(key_scale := scale_for(load, norm, key, ROTATED))
        self._scale, value_scale = spec.scale / key_scale, scale_for(load, norm, value)
        self._qkv = load.linear(query, key, value.times(value_scale))
        columns = self._sharing.share(cache.heads, cache.head_dim)
        self._output = load.linear(
            load.projection(spec.output, columns=columns).taking(value_scale)
        )

    def _attend(self, x: Tensor, segment: Segment) -> Tensor:
        attention, queries = segment.attentions[self._cache], self.store(x, segment)
        return attention.attend(self._index, queries, self._scale, self._window)

    def store(self, x: Tensor, segment: Segment) -> Tensor:
        """Caches the rows' keys and values, and returns their queries."""
        attention = segment.attentions[self._cache]
        qkv = self._qkv(x, adapters=segment.adapters)
        if norms := self._norms:
            query, key, value = self._kernels.split(qkv, self._sizes)
            qkv = self._kernels.concat([norms[0](query), norms[1](key), value])
        return attention.rope_and_store(self._index, qkv, segment.rotations[self._rope])
