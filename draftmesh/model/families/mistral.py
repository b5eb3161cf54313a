"""Mistral: Llama with one window for all layers. Ministral 3's queries grow with the position."""

from dataclasses import replace

from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import AttentionSpec, ModelConfig, RopeSpec


def mistral(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(sliding_window=4096)
    return _decoder(fields, common.attention(fields, window=common.sliding_window(fields)))


def ministral3(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(head_dim=128, rms_norm_eps=1e-5)
    attention = common.attention(fields, window=common.sliding_window(fields))
    given = fields.within("rope_scaling" if fields.get("rope_scaling", dict) else "rope_parameters")
    if growth := given.get("llama_4_scaling_beta", int | float):
        length = attention.rope.original_length
        rope = RopeSpec(attention.cache.head_dim, 0, original_length=length, growth=growth)
        attention = replace(attention, query_rope=rope)
    return _decoder(fields, attention)


def _decoder(fields: Fields, attention: AttentionSpec) -> ModelConfig:
    layer = common.pre_norm_layer(fields, attention, common.mlp(fields))
    return common.decoder(fields, lambda _: layer)
