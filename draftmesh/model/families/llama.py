"""Llama 2 and 3, and SmolLM2."""

from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import ModelConfig


def llama(fields: Fields) -> ModelConfig:
    attention = common.attention(fields, bias=fields.flag("attention_bias"))
    mlp = common.mlp(fields, bias=fields.flag("mlp_bias"))
    return common.decoder(fields, lambda _: common.pre_norm_layer(fields, attention, mlp))
