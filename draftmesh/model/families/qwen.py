"""Qwen2, with biased queries, keys and values; Qwen3, which normalises each head instead."""

from dataclasses import replace

from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import AttentionSpec, LayerSpec, ModelConfig


def qwen2(fields: Fields) -> ModelConfig:
    def layer(number: int) -> LayerSpec:
        attention = common.attention(fields, bias=True, window=_window_of(fields, number))
        return common.pre_norm_layer(
            fields, common.without_output_bias(attention), common.mlp(fields)
        )

    config = common.decoder(fields, layer)
    # Qwen2.5-1M's dual chunk attention is plain attention up to the size of a chunk.
    chunk = fields.within("dual_chunk_attention_config").size("chunk_size", config.max_length)
    return replace(config, max_length=min(config.max_length, chunk))


def qwen3(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(head_dim=128)

    def layer(number: int) -> LayerSpec:
        attention = _normed_attention(fields, _window_of(fields, number))
        return common.pre_norm_layer(fields, attention, common.mlp(fields))

    return common.decoder(fields, layer)


def qwen3_moe(fields: Fields) -> ModelConfig:
    attention = _normed_attention(fields, _window(fields))
    count = fields.count("num_experts") or fields.count("num_local_experts")
    step, dense = fields.size("decoder_sparse_step", 1), fields.integers("mlp_only_layers")

    def layer(number: int) -> LayerSpec:
        if not count or number in dense or (number + 1) % step:
            return common.pre_norm_layer(fields, attention, common.mlp(fields))
        expert = common.mlp(fields, "mlp.experts.{}", fields.size("moe_intermediate_size"))
        experts = common.experts(
            fields, "mlp.gate", count, expert, normalize=fields.flag("norm_topk_prob")
        )
        return common.pre_norm_layer(fields, attention, experts)

    return common.decoder(fields, layer)


def _normed_attention(fields: Fields, window: int | None) -> AttentionSpec:
    bias = fields.flag("attention_bias")
    return common.attention(fields, bias, window, qk_norms=common.head_norms(fields))


def _window(fields: Fields) -> int | None:
    window = common.sliding_window(fields.with_defaults(sliding_window=4096))
    return window if fields.flag("use_sliding_window") else None


def _window_of(fields: Fields, number: int) -> int | None:
    if not (window := _window(fields)):
        return None
    kind = common.layer_type(fields, number, number >= fields.get("max_window_layers", int, 28))
    return window if kind == "sliding_attention" else None
