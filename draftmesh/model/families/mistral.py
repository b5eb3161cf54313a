"""Mistral: Llama with one sliding window for all layers."""

from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import ModelConfig


def mistral(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(sliding_window=4096)
    attention = common.attention(fields, window=common.sliding_window(fields))
    layer = common.pre_norm_layer(fields, attention, common.mlp(fields))
    return common.decoder(fields, lambda _: layer)
