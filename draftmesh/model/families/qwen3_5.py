"""Qwen3.5 and Qwen3-Next: gated delta nets between layers of gated attention, and an MTP layer."""

from collections.abc import Callable
from dataclasses import replace

from draftmesh.errors import DraftmeshError
from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.rope import read_rope
from draftmesh.model.spec import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    ModelConfig,
    NormSpec,
    StateSpec,
)

_DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MROPE = {"mrope_section": [11, 11, 10], "mrope_interleaved": True}


def dense(fields: Fields) -> ModelConfig:
    return _decoder(fields.with_defaults(**_MROPE), lambda _: common.mlp(fields))


def moe(fields: Fields) -> ModelConfig:
    return _decoder(fields.with_defaults(**_MROPE), lambda _: _experts(fields, normalize=True))


def qwen3_next(fields: Fields) -> ModelConfig:
    step, plain = fields.size("decoder_sparse_step", 1), fields.integers("mlp_only_layers")

    def mlp(number: int) -> MlpSpec | ExpertsSpec:
        if not fields.count("num_experts") or number in plain or (number + 1) % step:
            return common.mlp(fields)
        return _experts(fields, fields.flag("norm_topk_prob", True))

    # `split_qkvz` is ours: llama.cpp's converter takes that tensor apart, but not in_proj_ba.
    return _decoder(fields, mlp, fused_qkvz=not fields.flag("split_qkvz"), fused_ba=True)


def _decoder(
    fields: Fields, mlp: Callable[[int], MlpSpec | ExpertsSpec], **layout: bool
) -> ModelConfig:
    fields = fields.with_defaults(**_DEFAULTS)
    interval, count = fields.size("full_attention_interval", 4), fields.size("num_hidden_layers")
    attention = _attention(fields)
    kinds: dict[str, AttentionSpec | DeltaNetSpec] = {
        "full_attention": attention,
        "linear_attention": _delta_net(fields, **layout),
    }

    def layer(number: int) -> LayerSpec:
        default = "linear_attention" if (number + 1) % interval else "full_attention"
        if (kind := str(fields.of_layer("layer_types", number, default))) not in kinds:
            raise fields.invalid(f"layer_types has {kind}")
        return LayerSpec(
            kinds[kind] if number < count else attention,
            mlp(number),
            before_attention=_norm(fields, "input_layernorm"),
            before_mlp=_norm(fields, "post_attention_layernorm"),
        )

    # Qwen3-Next's config does not mention its MTP layer, so the tensors decide if there is one.
    mtp_layer = None if fields.flag("mtp_use_dedicated_embeddings") else layer(count)
    config = common.decoder(
        fields, layer, last_norm=_norm(fields, "model.norm"), mtp_layer=mtp_layer
    )
    if all(each.attention is not attention for each in config.layers):
        raise fields.invalid("no layer has full attention")
    return config


def _norm(fields: Fields, name: str, size: int | None = None) -> NormSpec:
    return replace(common.norm(fields, name, size), plus_one=True)


def _attention(fields: Fields) -> AttentionSpec:
    size, bias = common.head_dim(fields), fields.flag("attention_bias")
    norms = tuple(_norm(fields, f"self_attn.{name}_norm", size) for name in "qk")
    spec = common.attention(fields, bias, None, read_rope(fields, size, True), qk_norms=norms)
    if not fields.flag("attn_output_gate", True):
        return spec
    outputs = spec.query.outputs
    both = replace(spec.query, outputs=2 * outputs)
    query, gate = both.split(outputs, outputs, groups=spec.cache.heads)
    return replace(spec, query=query, gate=gate)


def _delta_net(fields: Fields, fused_qkvz: bool = False, fused_ba: bool = False) -> DeltaNetSpec:
    """A fused tensor has each key head's rows together."""
    for setting in ("hidden_act", "output_gate_type"):
        if (name := fields.get(setting, str, "silu")) not in ("silu", "swish"):
            raise DraftmeshError(
                f"{fields.model} has the unsupported {setting} {name}; use a model with silu"
            )
    groups, heads = fields.size("linear_num_key_heads"), fields.size("linear_num_value_heads")
    if heads % groups:
        raise fields.invalid(f"{heads} value heads cannot share {groups} key heads")
    key_dim, value_dim = fields.size("linear_key_head_dim"), fields.size("linear_value_head_dim")
    hidden, keys, values = fields.size("hidden_size"), groups * key_dim, heads * value_dim

    def inputs(name: str, *sizes: int, groups: int = 1) -> list[LinearSpec]:
        whole = LinearSpec(f"linear_attn.in_proj_{name}", sum(sizes), hidden)
        return whole.split(*sizes, groups=groups)

    query, key, value, gate = (
        inputs("qkvz", keys, keys, values, values, groups=groups)
        if fused_qkvz
        else inputs("qkv", keys, keys, values) + inputs("z", values)
    )
    beta, step = (
        inputs("ba", heads, heads, groups=groups)
        if fused_ba
        else inputs("b", heads) + inputs("a", heads)
    )
    return DeltaNetSpec(
        StateSpec(groups, heads, key_dim, value_dim, fields.size("linear_conv_kernel_dim")),
        *(query, key, value, gate, step),
        beta=beta,
        output=LinearSpec("linear_attn.out_proj", hidden, values),
        norm=common.norm(fields, "linear_attn.norm", value_dim),
        convolution="linear_attn.conv1d.weight",
        log_rates="linear_attn.A_log",
        step_bias="linear_attn.dt_bias",
    )


def _experts(fields: Fields, normalize: bool) -> ExpertsSpec:
    return common.experts(
        fields,
        "mlp.gate",
        fields.size("num_experts"),
        common.mlp(fields, "mlp.experts.{}", fields.size("moe_intermediate_size")),
        shared=common.mlp(
            fields, "mlp.shared_expert", fields.size("shared_expert_intermediate_size")
        ),
        shared_gate=LinearSpec("mlp.shared_expert_gate", 1, fields.size("hidden_size")),
        normalize=normalize,
    )
