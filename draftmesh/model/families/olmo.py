"""OLMo 2 and 3: norms after each block, and over all heads' queries and keys."""

from dataclasses import replace

from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.rope import of_layer_type
from draftmesh.model.spec import LayerSpec, ModelConfig


def olmo2(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(rms_norm_eps=1e-5)
    return common.decoder(fields, lambda _: _layer(fields, None))


def olmo3(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(rms_norm_eps=1e-5, rope_theta=5e5, sliding_window=4096)

    def layer(number: int) -> LayerSpec:
        kind = common.layer_type(fields, number, (number + 1) % 4 != 0)
        return _layer(of_layer_type(fields, kind), common.window_of(fields, kind))

    return common.decoder(fields, layer)


def _layer(fields: Fields, window: int | None) -> LayerSpec:
    attention = common.attention(fields, fields.flag("attention_bias"), window)
    return LayerSpec(
        replace(attention, qk_norms=common.norms_of_all_heads(fields, attention)),
        common.mlp(fields),
        after_attention=common.norm(fields, "post_attention_layernorm"),
        after_mlp=common.norm(fields, "post_feedforward_layernorm"),
    )
