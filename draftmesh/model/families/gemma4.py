"""Gemma 4: Gemma 3's layer with plain norms, and larger heads where there is no window.

Its small sizes add per-layer embeddings, and last layers that read earlier ones' caches. Its
large ones take values from the keys' projection, and may have experts beside each MLP.
"""

import math
from dataclasses import replace

from draftmesh.errors import DraftmeshError
from draftmesh.model.families import common
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.rope import of_layer_type
from draftmesh.model.spec import (
    AttentionSpec,
    ExpertNorms,
    ExpertsSpec,
    LayerEmbeddingSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    ModelConfig,
    PerLayerSpec,
)

_FULL, _SLIDING = "full_attention", "sliding_attention"
_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
}
_ROPES = {
    _SLIDING: {"rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def unified(fields: Fields) -> ModelConfig:
    """The 12B size has a `model_type` of its own."""
    fields = fields.with_defaults(sliding_window=1024, max_position_embeddings=262144)
    return gemma4(fields.overriding(hidden_size_per_layer_input=0, enable_moe_block=False))


def gemma4(fields: Fields) -> ModelConfig:
    if fields.get("use_bidirectional_attention", str) == "all":
        raise DraftmeshError(f"{fields.model} is an encoder; use a model that generates text")
    fields = fields.with_defaults(**_DEFAULTS).overriding(
        hidden_act=fields.get("hidden_activation", str, "gelu_pytorch_tanh"),
        rope_parameters=fields.get("rope_parameters", dict, _ROPES),
    )
    first_sharing = fields.size("num_hidden_layers") - fields.count("num_kv_shared_layers")

    def layer(number: int) -> LayerSpec:
        attention, size = _attention(fields, number), fields.size("intermediate_size")
        if number >= first_sharing:
            attention = replace(attention, shares=_source(fields, number, first_sharing))
            size *= 2 if fields.flag("use_double_wide_mlp") else 1
        mlp, routed = common.mlp(fields, size=size), fields.flag("enable_moe_block")
        return LayerSpec(
            attention,
            _experts(fields, mlp) if routed else mlp,
            before_attention=common.norm(fields, "input_layernorm"),
            after_attention=common.norm(fields, "post_attention_layernorm"),
            before_mlp=None if routed else common.norm(fields, "pre_feedforward_layernorm"),
            after_mlp=common.norm(fields, "post_feedforward_layernorm"),
            embedding=_layer_embedding(fields),
            output_scale="layer_scalar",
        )

    capped = fields.values.get("final_logit_softcapping")
    return common.decoder(
        fields,
        layer,
        embedding_scale=math.sqrt(fields.size("hidden_size")),
        logit_cap=fields.number("final_logit_softcapping") if capped else None,
        per_layer=_per_layer(fields),
    )


def _layer_type(fields: Fields, number: int) -> str:
    last = number == fields.size("num_hidden_layers") - 1
    return _FULL if last else common.layer_type(fields, number, (number + 1) % 6 != 0)


def _attention(fields: Fields, number: int) -> AttentionSpec:
    kind = _layer_type(fields, number)
    keys_as_values = kind == _FULL and fields.flag("attention_k_eq_v")
    if "per_layer_config" in fields.values:  # as transformers saves it; published files differ
        layers = fields.within("per_layer_config")
        for key in (key for key in layers.values if key.zfill(4) == f"{number:04}"):
            fields = fields.overriding(**layers.get(key, dict, {}))
    elif kind == _FULL:
        fields = fields.overriding(head_dim=fields.size("global_head_dim", 512))
        if keys_as_values and (kv_heads := fields.count("num_global_key_value_heads")):
            fields = fields.overriding(num_key_value_heads=kv_heads)
    spec = common.attention(
        of_layer_type(fields, kind),
        fields.flag("attention_bias"),
        common.window_of(fields, kind),
        scale=1.0,
        qk_norms=common.head_norms(fields),
        value_norm_eps=fields.number("rms_norm_eps", 1e-6),
    )
    return replace(spec, value=spec.key) if keys_as_values else spec


def _source(fields: Fields, number: int, first_sharing: int) -> int:
    """The last layer of this one's type that has a cache."""
    kind = _layer_type(fields, number)
    source = max((n for n in range(first_sharing) if _layer_type(fields, n) == kind), default=None)
    if source is None or _attention(fields, source).cache != _attention(fields, number).cache:
        raise fields.invalid(f"layer {number} has no earlier layer like it to share a cache with")
    return source


def _experts(fields: Fields, dense: MlpSpec) -> ExpertsSpec:
    norms = ExpertNorms(
        before_shared=common.norm(fields, "pre_feedforward_layernorm"),
        after_shared=common.norm(fields, "post_feedforward_layernorm_1"),
        before_routed=common.norm(fields, "pre_feedforward_layernorm_2"),
        after_routed=common.norm(fields, "post_feedforward_layernorm_2"),
        router_scale="router.scale",
    )
    return common.experts(
        fields.overriding(num_experts_per_tok=fields.size("top_k_experts")),
        "router.proj",
        fields.size("num_experts"),
        common.mlp(fields, "experts.{}", fields.size("moe_intermediate_size")),
        shared=dense,
        norms=norms,
        expert_scales="router.per_expert_scale",
    )


def _per_layer(fields: Fields) -> PerLayerSpec | None:
    if not (size := fields.count("hidden_size_per_layer_input")):
        return None
    tokens = fields.size("vocab_size_per_layer_input", 262144)
    if tokens < fields.size("vocab_size"):
        raise fields.invalid(f"only {tokens} tokens have per-layer embeddings")
    width = size * fields.size("num_hidden_layers")
    return PerLayerSpec(
        LinearSpec("model.embed_tokens_per_layer", tokens, width),
        LinearSpec("model.per_layer_model_projection", width, fields.size("hidden_size")),
        common.norm(fields, "model.per_layer_projection_norm", size),
    )


def _layer_embedding(fields: Fields) -> LayerEmbeddingSpec | None:
    if not (size := fields.count("hidden_size_per_layer_input")):
        return None
    return LayerEmbeddingSpec(
        common.activation(fields),
        LinearSpec("per_layer_input_gate", size, fields.size("hidden_size")),
        LinearSpec("per_layer_projection", fields.size("hidden_size"), size),
        common.norm(fields, "post_per_layer_input_norm"),
    )
