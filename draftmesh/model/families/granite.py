"""Granite 3, dense and with experts: Llama with four multipliers."""

from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import ExpertsSpec, LinearSpec, MlpSpec, ModelConfig


def granite(fields: Fields) -> ModelConfig:
    return _decoder(fields, common.mlp(fields, bias=fields.flag("mlp_bias")))


def granite_moe(fields: Fields) -> ModelConfig:
    hidden, size = fields.size("hidden_size"), fields.size("intermediate_size")
    count, name = fields.size("num_local_experts"), "block_sparse_moe"
    gate, up = LinearSpec(f"{name}.input_linear", 2 * size, hidden, stacked=count).split(size, size)
    down = LinearSpec(f"{name}.output_linear", hidden, size, stacked=count)
    expert = MlpSpec(common.activation(fields), gate, up, down)
    return _decoder(fields, common.experts(fields, f"{name}.router.layer", count, expert))


def _decoder(fields: Fields, mlp: MlpSpec | ExpertsSpec) -> ModelConfig:
    scale = fields.number("attention_multiplier", 1)
    attention = common.attention(fields, fields.flag("attention_bias"), scale=scale)
    layer = common.pre_norm_layer(fields, attention, mlp, fields.number("residual_multiplier", 1))
    return common.decoder(
        fields,
        lambda _: layer,
        embedding_scale=fields.number("embedding_multiplier", 1),
        logit_scale=1 / fields.number("logits_scaling", 1),
    )
