"""Multi-head latent attention (MLA). The cache has each token's latent and one rotary key.

The absorbed form moves the queries into the latent's space and attends to the cache as it is.
The expanded form, for long chunks, projects the cache up to keys and values a piece at a time.
"""

import torch
from torch import Tensor

from draftmesh.model.checkpoint.config import ModelConfig
from draftmesh.model.layers.attention import SelfAttention
from draftmesh.model.layers.fp8_scales import ROTATED, scale_for
from draftmesh.model.layers.passes import Part
from draftmesh.model.layers.rope import score_gain
from draftmesh.model.weights.loader import Loader, Projection
from draftmesh_kernels import Attention, KVCache, Partial, Span, rotate

PIECE_TOKENS = 1024
_INNER_EPS = 1e-6  # of the two low-rank norms, whatever the config says


class LatentAttention(SelfAttention):
    def __init__(
        self, config: ModelConfig, load: Loader, layer: int, name: str, norm: Tensor
    ) -> None:
        super().__init__(config, load, layer)
        assert config.latent
        mla = self._mla = config.latent
        hidden, heads, share = config.hidden_size, config.heads, self._sharing.share
        key_dim, pair_dim = mla.plain_dim + mla.rope_dim, mla.plain_dim + mla.value_dim
        self._scale = key_dim**-0.5 * score_gain(config.rope)

        key = load.projection(
            f"{name}.kv_a_proj_with_mqa", config.head_dim, hidden, config.qkv_bias
        )
        rope_scale = scale_for(
            load, norm, key.reordered(torch.arange(mla.rank, config.head_dim)), ROTATED
        )
        key = self._for_rope(key, config.head_dim, rope_scale)
        query = load.projection(
            f"{name}.q_b_proj" if mla.query_rank else f"{name}.q_proj",
            heads * key_dim,
            mla.query_rank or hidden,
            rows=share(heads, key_dim),
        )
        query = self._for_rope(query, key_dim, 1 / rope_scale)
        if mla.query_rank:
            self._query_up = load.linear(query)
            self._query_norm = load.vector(f"{name}.q_a_layernorm.weight", mla.query_rank)
            query = load.projection(f"{name}.q_a_proj", mla.query_rank, hidden, config.qkv_bias)
        self._down = load.linear(query, key)

        latent_norm = load.vector(f"{name}.kv_a_layernorm.weight", mla.rank)
        latent_scale = scale_for(load, latent_norm, None)
        self._latent_norm = latent_norm * latent_scale
        up = load.projection(
            f"{name}.kv_b_proj", heads * pair_dim, mla.rank, rows=share(heads, pair_dim)
        ).taking(latent_scale)
        self._up = load.linear(up)
        by_head = up.weight.view(-1, pair_dim, mla.rank)
        self._absorb = load.stack(([w[: mla.plain_dim].T] for w in by_head), len(by_head))
        self._value_up = load.stack(([w[mla.plain_dim :]] for w in by_head), len(by_head))
        shape, own = (hidden, heads * mla.value_dim), share(heads, mla.value_dim)
        self._output = load.linear(
            load.projection(f"{name}.o_proj", *shape, config.output_bias, columns=own)
        )

    def _for_rope(self, projection: Projection, size: int, factor: float) -> Projection:
        """Scales the rotary end of each head of `size`, and orders it as `rotate` takes it."""
        outputs, start = torch.arange(len(projection.weight)), size - self._mla.rope_dim
        order = outputs.view(-1, size)
        if self._mla.interleaved:
            order = torch.cat([order[:, :start], order[:, start::2], order[:, start + 1 :: 2]], 1)
        return projection.reordered(order.flatten()).times(
            torch.where(outputs % size < start, 1.0, factor)
        )

    def _mix(self, x: Tensor, part: Part, attention: Attention) -> Tensor:
        mla, norm = self._mla, self._kernels.rms_norm
        down = self._down(x)
        sizes = [down.shape[1] - mla.rank - mla.rope_dim, mla.rank, mla.rope_dim]
        query, latent, rope_key = torch.split(down, sizes, 1)
        latent = norm(latent.contiguous(), self._latent_norm, _INNER_EPS)
        rope_key = rotate(rope_key[:, None], part.rotations)[:, 0]
        attention.store_latents(self._layer, torch.cat([latent, rope_key], 1))

        if mla.query_rank:
            query = self._query_up(norm(query.contiguous(), self._query_norm, _INNER_EPS))
        query = query.reshape(len(x), -1, mla.plain_dim + mla.rope_dim)
        plain, turned = (
            query[..., : mla.plain_dim],
            rotate(query[..., mla.plain_dim :], part.rotations),
        )
        if part.expanded:
            return self._attend_expanded(torch.cat([plain, turned], 2), *part.expanded).flatten(1)
        absorbed = torch.cat([self._absorb.each(plain), turned], 2).flatten(1)
        mixed = attention.attend(self._layer, absorbed, self._scale, None)
        return self._value_up.each(mixed.view(len(x), -1, mla.rank)).reshape(len(x), -1)

    def _attend_expanded(self, queries: Tensor, cache: KVCache, span: Span) -> Tensor:
        def attend(start: int, end: int) -> Partial:
            # Its own chunk is read back too, so that every key is rounded as the cache rounds it.
            keys, values = self._expand(cache.latents(self._layer, span.blocks, start, end))
            return self._kernels.attend_piece(
                queries, keys, values, self._scale, start == span.start
            )

        result = attend(span.start, span.end)
        for start in range(cache.shape.first_slot, span.start, PIECE_TOKENS):
            result = self._kernels.merge(
                result, attend(start, min(start + PIECE_TOKENS, span.start))
            )
        return result[0]

    def _expand(self, cached: Tensor) -> tuple[Tensor, Tensor]:
        mla = self._mla
        pairs = self._up(cached[:, : mla.rank].contiguous()).view(
            len(cached), -1, mla.plain_dim + mla.value_dim
        )
        rope_keys = cached[:, None, mla.rank :].expand(-1, pairs.shape[1], -1)
        return torch.cat([pairs[..., : mla.plain_dim], rope_keys], 2), pairs[..., mla.plain_dim :]
