"""DeepSeek-V2 and V3: multi-head latent attention, and routed and shared experts."""

import math
from dataclasses import replace

from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.rope import read_rope
from draftmesh.model.logarithm import log
from draftmesh.model.spec import (
    CacheSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    ModelConfig,
    NormSpec,
    RopeSpec,
)

_LOW_RANK_EPS = 1e-6  # of the two norms inside attention, whatever the config says


def v2(fields: Fields) -> ModelConfig:
    latent = attention(fields)
    grouped = fields.get("topk_method", str) == "group_limited_greedy"
    bias, normalize = fields.flag("mlp_bias"), fields.flag("norm_topk_prob")
    fields.read.update(("n_group", "topk_group"))  # the other method has no groups

    def layer(number: int) -> LayerSpec:
        mlp = _mlp(fields, number, grouped, bias, normalize=normalize)
        return common.pre_norm_layer(fields, latent, mlp)

    return common.decoder(fields, layer)


def v3(fields: Fields) -> ModelConfig:
    latent = attention(fields)
    return common.decoder(
        fields, lambda number: common.pre_norm_layer(fields, latent, v3_mlp(fields, number))
    )


def v3_mlp(fields: Fields, number: int) -> MlpSpec | ExpertsSpec:
    return _mlp(
        fields,
        number,
        grouped=True,
        bias=False,
        sigmoid=True,
        normalize=fields.flag("norm_topk_prob", True),
        router_bias="mlp.gate.e_score_correction_bias",
    )


def _mlp(
    fields: Fields, number: int, grouped: bool, bias: bool, **routing: object
) -> MlpSpec | ExpertsSpec:
    count, first = fields.count("n_routed_experts"), fields.count("first_k_dense_replace")
    dense = not count or number < first or number % fields.size("moe_layer_freq", 1)
    kind = fields.of_layer("mlp_layer_types", number, "dense" if dense else "sparse")
    if kind == "dense":
        return common.mlp(fields, bias=bias)
    if kind != "sparse":
        raise fields.unsupported("mlp_layer_types", kind)
    size, shared = fields.size("moe_intermediate_size"), fields.count("n_shared_experts")
    return common.experts(
        fields,
        "mlp.gate",
        count,
        common.mlp(fields, "mlp.experts.{}", size),
        shared=common.mlp(fields, "mlp.shared_experts", shared * size, bias) if shared else None,
        groups=fields.size("n_group") if grouped else 1,
        top_groups=fields.size("topk_group") if grouped else 1,
        scale=fields.number("routed_scaling_factor", 1),
        **routing,
    )


def attention(fields: Fields) -> LatentAttentionSpec:
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    rank, query_rank = fields.size("kv_lora_rank"), fields.count("q_lora_rank", 1536)
    nope_dim, rope_dim = fields.size("qk_nope_head_dim"), fields.size("qk_rope_head_dim")
    value_dim, bias = fields.size("v_head_dim"), fields.flag("attention_bias")
    rope = replace(read_rope(fields, rope_dim), interleaved=fields.flag("rope_interleave", True))
    query_down = (
        LinearSpec("self_attn.q_a_proj", query_rank, hidden, bias),
        NormSpec("self_attn.q_a_layernorm", query_rank, _LOW_RANK_EPS),
    )
    query = "self_attn.q_b_proj" if query_rank else "self_attn.q_proj"
    return LatentAttentionSpec(
        CacheSpec(heads, 1, rank + rope_dim, latent=rank),
        rope,
        _score_gain(rope) / math.sqrt(nope_dim + rope_dim),
        nope_dim,
        value_dim,
        query_down=query_down if query_rank else None,
        query=LinearSpec(query, heads * (nope_dim + rope_dim), query_rank or hidden),
        kv_down=LinearSpec("self_attn.kv_a_proj_with_mqa", rank + rope_dim, hidden, bias),
        kv_norm=NormSpec("self_attn.kv_a_layernorm", rank, _LOW_RANK_EPS),
        kv_up=LinearSpec("self_attn.kv_b_proj", heads * (nope_dim + value_dim), rank),
        output=LinearSpec("self_attn.o_proj", hidden, heads * value_dim, bias),
    )


def _score_gain(rope: RopeSpec) -> float:
    """What DeepSeek's YaRN multiplies all attention scores by."""
    if rope.kind == "default" or not rope.mscale_all_dim:
        return 1.0
    gain = 1 + 0.1 * rope.mscale_all_dim * log(max(rope.factor, 1))
    return gain * gain
