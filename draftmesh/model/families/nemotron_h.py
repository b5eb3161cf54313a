"""Nemotron-H and Nemotron 3. A layer is one block: Mamba-2, attention without rope, or an MLP."""

from dataclasses import replace

from draftmesh.model.families import common, mamba2
from draftmesh.model.families.fields import Fields
from draftmesh.model.spec import (
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    LinearSpec,
    MambaSpec,
    MlpSpec,
    ModelConfig,
    RopeSpec,
    StateSpec,
)

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "num_key_value_heads": 8,
    "n_groups": 8,
    "mamba_num_heads": 128,
    "ssm_state_size": 128,
    "mamba_head_dim": 64,
    "conv_kernel": 4,
    "mtp_hybrid_override_pattern": "*E",
}
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*"}
_LETTERS |= {"mlp": "-", "moe": "E"}
# Published configs have these, and no implementation reads them or they only concern training.
_LEFT_OVER = ("rope_theta", "partial_rotary_factor", "norm_eps", "rescale_prenorm_residual")


def nemotron_h(fields: Fields) -> ModelConfig:
    fields = fields.with_defaults(head_dim=fields.size("attention_head_dim", 128), **_DEFAULTS)
    fields.require(mlp_hidden_act="relu2", mamba_hidden_act="silu")
    fields.read.update((*_LEFT_OVER, "num_logits_to_keep"))
    pattern, eps = _pattern(fields), fields.number("layer_norm_epsilon", 1e-5)
    if "*" not in pattern:
        raise fields.invalid("no layer has attention")
    fields = fields.overriding(num_hidden_layers=len(pattern), rms_norm_eps=eps)

    def layer(number: int) -> LayerSpec:
        norm = common.norm(fields, "norm")
        if number == len(pattern):  # the MTP layer is two blocks, numbered within it
            return LayerSpec(
                _attention(fields, "0.mixer"),
                _experts(fields, "1.mixer"),
                before_attention=replace(norm, name="0.norm"),
                before_mlp=replace(norm, name="1.norm"),
            )
        if pattern[number] in "M*":
            mixer = _mamba(fields, eps) if pattern[number] == "M" else _attention(fields, "mixer")
            return LayerSpec(mixer, None, before_attention=norm)
        if pattern[number] == "E":
            return LayerSpec(None, _experts(fields, "mixer"), before_mlp=norm)
        return LayerSpec(None, _mlp(fields, "mixer", "intermediate_size"), before_mlp=norm)

    if _pattern(fields, "mtp_") != "*E":
        fields = fields.overriding(num_nextn_predict_layers=0)
    return common.decoder(fields, layer)


def _pattern(fields: Fields, prefix: str = "") -> str:
    """A letter for each layer."""
    letters = fields.get(f"{prefix}hybrid_override_pattern", str, "")
    kinds = fields.get(f"{prefix}layers_block_type", list, letters)
    for kind in map(str, kinds):
        if kind not in (*_LETTERS, *_LETTERS.values()):
            raise fields.unsupported(f"{prefix}layers_block_type", kind)
    return "".join(_LETTERS.get(kind, kind) for kind in kinds)


def _attention(fields: Fields, name: str) -> AttentionSpec:
    return common.attention(fields, rope=RopeSpec(common.head_dim(fields), 0), name=name)


def _mamba(fields: Fields, eps: float) -> MambaSpec:
    keys = ("n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim", "conv_kernel")
    groups, heads, state_size, head_dim, width = map(fields.size, keys)
    state = StateSpec(groups, heads, state_size, head_dim, width, delta_rule=False)
    biases = fields.flag("use_bias"), fields.flag("use_conv_bias", True)
    return mamba2.mixer(fields, "mixer", state, eps, *biases)


def _mlp(fields: Fields, name: str, size_key: str) -> MlpSpec:
    hidden, size, bias = fields.size("hidden_size"), fields.size(size_key), fields.flag("mlp_bias")
    up = LinearSpec(f"{name}.up_proj", size, hidden, bias)
    return MlpSpec("relu2", None, up, LinearSpec(f"{name}.down_proj", hidden, size, bias))


def _experts(fields: Fields, name: str) -> ExpertsSpec:
    fields.require(mlp_bias=False)
    hidden, narrow = fields.size("hidden_size"), fields.count("moe_latent_size")
    inner = fields.overriding(hidden_size=narrow or hidden)
    down = LinearSpec(f"{name}.fc1_latent_proj", narrow, hidden)
    up = LinearSpec(f"{name}.fc2_latent_proj", hidden, narrow)
    return common.experts(
        fields,
        f"{name}.gate",
        fields.size("n_routed_experts"),
        _mlp(inner, f"{name}.experts.{{}}", "moe_intermediate_size"),
        shared=_mlp(fields, f"{name}.shared_experts", "moe_shared_expert_intermediate_size"),
        latent=(down, up) if narrow else None,
        router_bias=f"{name}.gate.e_score_correction_bias",
        sigmoid=True,
        normalize=fields.flag("norm_topk_prob", True),
        groups=fields.size("n_group", 1),
        top_groups=fields.size("topk_group", 1),
        scale=fields.number("routed_scaling_factor", 1),
    )
