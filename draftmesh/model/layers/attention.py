"""Attention with grouped kv heads, and what it shares with MLA."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from draftmesh.model.checkpoint.config import ModelConfig
from draftmesh.model.layers.fp8_scales import ROTATED, scale_for
from draftmesh.model.layers.passes import Part
from draftmesh.model.weights.loader import Linear, Loader, Projection
from draftmesh_kernels import Attention


class SelfAttention(ABC):
    _output: Linear

    def __init__(self, config: ModelConfig, load: Loader, layer: int) -> None:
        """`layer` is its place in the cache."""
        self._config, self._kernels, self._layer = config, load.kernels, layer
        self._group, self._sharing = load.group, load.group.for_attention

    def __call__(self, x: Tensor, parts: list[Part], residual: Tensor) -> Tensor:
        if len(parts) == 1:
            return self._group.sum(self._part(x, parts[0], residual))
        sizes = [len(part.rotations) for part in parts]
        results = map(self._part, torch.split(x, sizes), parts, torch.split(residual, sizes))
        return self._group.sum(torch.cat(list(results)))

    def _part(self, x: Tensor, part: Part, residual: Tensor) -> Tensor:
        if part.attention is None:
            return torch.zeros_like(residual)
        return self._output(self._mix(x, part, part.attention), self._sharing.once(residual))

    @abstractmethod
    def _mix(self, x: Tensor, part: Part, attention: Attention) -> Tensor:
        """Caches the rows, and returns their heads' results side by side."""


class GroupedAttention(SelfAttention):
    def __init__(
        self, config: ModelConfig, load: Loader, layer: int, name: str, norm: Tensor
    ) -> None:
        """`norm` is the weight of the norm that its input comes from."""
        super().__init__(config, load, layer)
        size, share = config.head_dim, self._sharing.share

        def projection(letter: str, heads: int) -> Projection:
            shape = (heads * size, len(norm))
            return load.projection(
                f"{name}.{letter}_proj", *shape, config.qkv_bias, share(heads, size)
            )

        query = projection("q", config.heads)
        key, value = projection("k", config.kv_heads), projection("v", config.kv_heads)
        value_scale = scale_for(load, norm, value)
        self._head_norms = []
        if config.qk_norm:
            of_queries, of_keys = (load.vector(f"{name}.{n}_norm.weight", size) for n in "qk")
            key_scale = scale_for(load, of_keys, None, ROTATED)
            heads, both = len(query.weight) // size, (len(query.weight) + len(key.weight)) // size
            self._head_norms = [
                (slice(heads), of_queries),
                (slice(heads, both), of_keys * key_scale),
            ]
        else:
            key = key.times(key_scale := scale_for(load, norm, key, ROTATED))
        self._scale = size**-0.5 / key_scale
        self._qkv = load.linear(query, key, value.times(value_scale))
        output = load.projection(
            f"{name}.o_proj",
            config.hidden_size,
            config.heads * size,
            config.output_bias,
            columns=share(config.heads, size),
        )
        self._output = load.linear(output.taking(value_scale))

    def _mix(self, x: Tensor, part: Part, attention: Attention) -> Tensor:
        config, qkv = self._config, self._qkv(x)
        for which, weight in self._head_norms:
            heads = qkv.view(len(qkv), -1, config.head_dim)[:, which]
            rows = heads.contiguous().view(-1, config.head_dim)
            heads.copy_(self._kernels.rms_norm(rows, weight, config.norm_eps).view_as(heads))
        queries = attention.rope_and_store(self._layer, qkv, part.rotations)
        return attention.attend(self._layer, queries, self._scale, config.windows[self._layer])
