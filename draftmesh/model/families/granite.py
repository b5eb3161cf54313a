"""Granite 3: Llama with four multipliers. Granite 4 adds Mamba-2 layers and a shared expert."""

from collections.abc import Callable
from dataclasses import replace

from draftmesh.model.families import common, mamba2
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.rope import read_rope
from draftmesh.model.spec import (
    AttentionSpec,
    ExpertsSpec,
    LinearSpec,
    MambaSpec,
    MlpSpec,
    ModelConfig,
    RopeSpec,
    StateSpec,
)

_MAMBA = {"mamba_n_groups": 1, "mamba_n_heads": 128, "mamba_d_state": 256, "mamba_d_conv": 4}
_ATTENDS = {"attention": True, "full_attention": True, "mamba": False, "linear_attention": False}


def granite(fields: Fields) -> ModelConfig:
    mlp = common.mlp(fields, bias=fields.flag("mlp_bias"))
    return _decoder(fields, lambda _: _attention(fields), mlp)


def granite_moe(fields: Fields) -> ModelConfig:
    return _decoder(fields, lambda _: _attention(fields), _experts(fields))


def hybrid(fields: Fields) -> ModelConfig:
    rope = read_rope(fields, common.head_dim(fields))
    if (positions := fields.get("position_embedding_type", str, "nope")) not in ("rope", "nope"):
        raise fields.unsupported("position_embedding_type", positions)
    attention = _attention(fields, rope if positions == "rope" else RopeSpec(rope.head_dim, 0))

    def mixer(number: int) -> AttentionSpec | MambaSpec:
        if (kind := str(fields.of_layer("layer_types", number, "mamba"))) not in _ATTENDS:
            raise fields.unsupported("layer_types", kind)
        return attention if _ATTENDS[kind] else _mamba(fields.with_defaults(**_MAMBA))

    shared = _fused_mlp(fields, "shared_mlp", fields.size("shared_intermediate_size", 1024))
    routed = fields.count("num_local_experts")
    config = _decoder(fields, mixer, replace(_experts(fields), shared=shared) if routed else shared)
    if not config.cache_groups():
        raise fields.invalid("no layer has attention")
    return config


def _attention(fields: Fields, rope: RopeSpec | None = None) -> AttentionSpec:
    scale = fields.number("attention_multiplier", 1)
    return common.attention(fields, fields.flag("attention_bias"), rope=rope, scale=scale)


def _mamba(fields: Fields) -> MambaSpec:
    groups, heads, state_size, width = map(fields.size, _MAMBA)
    head_dim = fields.size("mamba_expand", 2) * fields.size("hidden_size") // heads
    if fields.values.get("mamba_d_head") != "auto":
        head_dim = fields.size("mamba_d_head", head_dim)
    state = StateSpec(groups, heads, state_size, head_dim, width, delta_rule=False)
    fields.require(hidden_act="silu")
    biases = fields.flag("mamba_proj_bias"), fields.flag("mamba_conv_bias", True)
    return mamba2.mixer(fields, "mamba", state, fields.number("rms_norm_eps", 1e-6), *biases)


def _fused_mlp(fields: Fields, name: str, size: int, stacked: int = 0) -> MlpSpec:
    hidden = fields.size("hidden_size")
    both = LinearSpec(f"{name}.input_linear", 2 * size, hidden, stacked=stacked)
    gate, up = both.split(size, size)
    down = LinearSpec(f"{name}.output_linear", hidden, size, stacked=stacked)
    return MlpSpec(common.activation(fields), gate, up, down)


def _experts(fields: Fields) -> ExpertsSpec:
    count, name = fields.size("num_local_experts"), "block_sparse_moe"
    expert = _fused_mlp(fields, name, fields.size("intermediate_size"), count)
    return common.experts(fields, f"{name}.router.layer", count, expert)


def _decoder(
    fields: Fields, mixer: Callable[[int], AttentionSpec | MambaSpec], mlp: MlpSpec | ExpertsSpec
) -> ModelConfig:
    scale = fields.number("residual_multiplier", 1)
    return common.decoder(
        fields,
        lambda number: common.pre_norm_layer(fields, mixer(number), mlp, scale),
        embedding_scale=fields.number("embedding_multiplier", 1),
        logit_scale=1 / fields.number("logits_scaling", 1),
    )
