"""What most families share: Llama's config keys and tensor names, for each part of a layer."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.rope import read_rope
from draftmesh.model.families.storage import read_storage
from draftmesh.model.spec import (
    AttentionSpec,
    CacheSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    LayerSpec,
    LinearSpec,
    MlpSpec,
    ModelConfig,
    NormSpec,
    RecurrentSpec,
    RopeSpec,
)

_MAX_LAYERS = 4096
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}
_LAYER_TYPES = ("full_attention", "sliding_attention")
_ROUTING = ("n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor", "scoring_func")


def norm(fields: Fields, name: str, size: int | None = None) -> NormSpec:
    return NormSpec(name, size or fields.size("hidden_size"), fields.number("rms_norm_eps", 1e-6))


def head_dim(fields: Fields) -> int:
    return fields.size("head_dim", fields.size("hidden_size") // fields.size("num_attention_heads"))


def head_norms(fields: Fields) -> tuple[NormSpec, NormSpec]:
    size = head_dim(fields)
    return norm(fields, "self_attn.q_norm", size), norm(fields, "self_attn.k_norm", size)


def norms_of_all_heads(fields: Fields, attention: AttentionSpec) -> tuple[NormSpec, NormSpec]:
    queries, keys = attention.query.outputs, attention.key.outputs
    return norm(fields, "self_attn.q_norm", queries), norm(fields, "self_attn.k_norm", keys)


def sliding_window(fields: Fields) -> int | None:
    return fields.count("sliding_window") or None


def layer_type(fields: Fields, number: int, sliding: bool) -> str:
    """By `layer_types`. `sliding` is the family's own rule, for a config that has none."""
    default = "sliding_attention" if sliding else "full_attention"
    if (kind := str(fields.of_layer("layer_types", number, default))) not in _LAYER_TYPES:
        raise fields.unsupported("layer_types", kind)
    return kind


def window_of(fields: Fields, layer_type: str) -> int | None:
    window = sliding_window(fields)
    return window if layer_type == "sliding_attention" else None


def attention(
    fields: Fields,
    bias: bool = False,
    window: int | None = None,
    rope: RopeSpec | None = None,
    name: str = "self_attn",
    **changes: Any,
) -> AttentionSpec:
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    kv_heads, size = fields.size("num_key_value_heads", heads), head_dim(fields)
    if heads % kv_heads or size % 2:
        raise fields.invalid(f"{heads} heads of size {size} cannot share {kv_heads} KV heads")
    spec = AttentionSpec(
        CacheSpec(heads, kv_heads, size, window=window),
        rope or read_rope(fields, size),
        scale=1 / math.sqrt(size),
        query=LinearSpec(f"{name}.q_proj", heads * size, hidden, bias),
        key=LinearSpec(f"{name}.k_proj", kv_heads * size, hidden, bias),
        value=LinearSpec(f"{name}.v_proj", kv_heads * size, hidden, bias),
        output=LinearSpec(f"{name}.o_proj", hidden, heads * size, bias),
    )
    return replace(spec, **changes)


def without_output_bias(spec: AttentionSpec) -> AttentionSpec:
    return replace(spec, output=replace(spec.output, bias=False))


def activation(fields: Fields) -> str:
    name = fields.get("hidden_act", str, "silu")
    if name not in _ACTIVATIONS:
        raise DraftmeshError(
            f"{fields.model} has the unsupported activation {name}; "
            f"use a model with one of {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def mlp(
    fields: Fields,
    name: str = "mlp",
    size: int | None = None,
    bias: bool = False,
    parts: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
) -> MlpSpec:
    hidden, size = fields.size("hidden_size"), size or fields.size("intermediate_size")
    gate, up = (LinearSpec(f"{name}.{part}", size, hidden, bias) for part in parts[:2])
    return MlpSpec(
        activation(fields), gate, up, LinearSpec(f"{name}.{parts[2]}", hidden, size, bias)
    )


def experts(fields: Fields, router: str, count: int, expert: MlpSpec, **rest: Any) -> ExpertsSpec:
    matrix = LinearSpec(router, count, fields.size("hidden_size"))
    spec = ExpertsSpec(matrix, expert, fields.size("num_experts_per_tok"), **rest)
    fields.require(
        scoring_func="sigmoid" if spec.sigmoid else "softmax", norm_topk_prob=spec.normalize
    )
    if count % spec.groups or not spec.top_k <= count // spec.groups * spec.top_groups <= count:
        raise fields.invalid(
            f"{spec.top_k} of {count} experts cannot come from "
            f"{spec.top_groups} of {spec.groups} groups"
        )
    return spec


def pre_norm_layer(
    fields: Fields,
    attention: AttentionSpec | LatentAttentionSpec | RecurrentSpec,
    mlp: MlpSpec | ExpertsSpec,
    residual_scale: float = 1.0,
) -> LayerSpec:
    return LayerSpec(
        attention,
        mlp,
        before_attention=norm(fields, "input_layernorm"),
        before_mlp=norm(fields, "post_attention_layernorm"),
        residual_scale=residual_scale,
    )


def decoder(fields: Fields, layer: Callable[[int], LayerSpec], **changes: Any) -> ModelConfig:
    """`layer` describes a layer by its number."""
    if (count := fields.size("num_hidden_layers")) > _MAX_LAYERS:
        raise fields.invalid(f"num_hidden_layers is {count}")
    layers = tuple(map(layer, range(count)))
    # Qwen's instructions for YaRN leave max_position_embeddings as it was.
    ropes = [each.attention.rope for each in layers if each.attention and each.attention.rope]
    stretched = [int(rope.original_length * rope.factor) for rope in ropes if rope.kind == "yarn"]
    has_mtp = fields.count("num_nextn_predict_layers") or fields.count("num_mtp_layers")
    config = ModelConfig(
        vocab_size=fields.size("vocab_size"),
        hidden_size=fields.size("hidden_size"),
        max_length=max([fields.size("max_position_embeddings"), *stretched]),
        layers=layers,
        last_norm=norm(fields, "model.norm"),
        tied_embeddings=fields.flag("tie_word_embeddings"),
        stored_as_float32=fields.get("dtype", str, fields.values.get("torch_dtype")) == "float32",
        mtp_layer=layer(count) if has_mtp else None,
        storage=read_storage(fields, layers),
    )
    if not any(isinstance(each.mlp, ExpertsSpec) for each in layers):
        fields.read.update(_ROUTING)
    window = fields.values.get("sliding_window")
    switched_off = fields.values.get("use_sliding_window") is False
    if switched_off or (isinstance(window, int) and window >= config.max_length):
        fields.read.add("sliding_window")  # it hides nothing
    return replace(config, **changes)
