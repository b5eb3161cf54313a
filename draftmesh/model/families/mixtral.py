"""Mixtral: Mistral with experts in every layer."""

from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import ModelConfig


def mixtral(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(rms_norm_eps=1e-5, rope_theta=1e6)
    attention = common.attention(fields, window=common.sliding_window(fields))
    expert = common.mlp(fields, "block_sparse_moe.experts.{}", parts=("w1", "w3", "w2"))
    count = fields.size("num_local_experts")
    experts = common.experts(fields, "block_sparse_moe.gate", count, expert)
    return common.decoder(fields, lambda _: common.pre_norm_layer(fields, attention, experts))
