"""MiniMax-M2: norms over all heads' queries and keys, partial rope, and sigmoid-routed experts."""

from dataclasses import replace

from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.rope import read_rope
from draftmesh.model.spec import ModelConfig


def m2(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(head_dim=128, rope_theta=5e6)
    fields.require(qk_norm_type="per_layer", use_qk_norm=True, use_routing_bias=True)
    if set(kinds := fields.integers("attn_type_list")) - {1}:  # 0 is lightning attention
        raise fields.unsupported("attn_type_list", kinds)
    size = common.head_dim(fields)
    fields = fields.with_defaults(partial_rotary_factor=fields.size("rotary_dim", size) / size)
    attention = common.attention(fields, rope=read_rope(fields, size, partial=True))
    attention = replace(attention, qk_norms=common.norms_of_all_heads(fields, attention))
    experts = common.experts(
        fields,
        "block_sparse_moe.gate",
        fields.size("num_local_experts"),
        common.mlp(fields, "block_sparse_moe.experts.{}", parts=("w1", "w3", "w2")),
        sigmoid=True,
        router_bias="block_sparse_moe.e_score_correction_bias",
    )
    return common.decoder(fields, lambda _: common.pre_norm_layer(fields, attention, experts))
