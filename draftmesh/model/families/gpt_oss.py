"""gpt-oss: attention sinks, a window in every other layer, and biased experts that clamp."""

from dataclasses import replace

from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import Clamped, LayerSpec, ModelConfig

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "attention_bias": True,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(**_DEFAULTS)
    if not fields.get("rope_scaling", dict):
        fields = fields.overriding(rope_parameters=fields.get("rope_parameters", dict, _YARN))
    clamped = Clamped(fields.number("swiglu_alpha", 1.702), fields.number("swiglu_limit", 7))
    expert = replace(common.mlp(fields, "mlp.experts.{}", bias=True), activation=clamped)
    experts = common.experts(fields, "mlp.router", fields.size("num_local_experts"), expert)
    experts = replace(experts, router=replace(experts.router, bias=True))

    def layer(number: int) -> LayerSpec:
        window = common.window_of(fields, common.layer_type(fields, number, number % 2 == 0))
        bias = fields.flag("attention_bias")
        attention = common.attention(fields, bias, window, sinks="self_attn.sinks")
        return common.pre_norm_layer(fields, attention, experts)

    config = common.decoder(fields, layer)
    if not (storage := config.storage) or storage.method != "mxfp4":
        return config
    floats = config.attentions()[0].weights / config.layers[0].weights_read()
    return replace(config, storage=replace(storage, bits=16 * floats + storage.bits * (1 - floats)))
