"""The parts of config.json that decide a model's arithmetic."""

from dataclasses import dataclass
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.fields import Fields

_FAMILIES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "DeepseekV2ForCausalLM": "deepseek_v2",
    "DeepseekV3ForCausalLM": "deepseek_v3",
}
_SUPPORTED = "use a Llama, Mistral, Qwen2, Qwen3, Qwen3-MoE, DeepSeek-V2 or DeepSeek-V3 checkpoint"
_ROPE_NEEDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}
DTYPE_BYTES = {"bfloat16": 2, "float32": 4, "fp8": 1}


@dataclass(frozen=True)
class RopeConfig:
    kind: str
    theta: float
    original_length: int
    factor: float = 1.0
    # Llama 3
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    # YaRN
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None


@dataclass(frozen=True)
class LatentConfig:
    """Multi-head latent attention. A head's key is `plain_dim` from the latent, then `rope_dim`."""

    rank: int
    query_rank: int  # 0: the queries come straight from the hidden state
    plain_dim: int
    rope_dim: int
    value_dim: int
    interleaved: bool  # rope turns neighbouring elements


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    size: int
    shared_size: int
    dense_layers: tuple[int, ...]
    # As in draftmesh_kernels.Routing:
    top_k: int
    normalize: bool
    groups: int = 1
    top_groups: int = 1
    sigmoid: bool = False
    scale: float = 1.0


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    # As cached: with MLA, one head of the latent and its rotary key.
    kv_heads: int
    head_dim: int
    max_length: int
    norm_eps: float
    rope: RopeConfig
    windows: tuple[int | None, ...]  # each layer's sliding window, in tokens
    tied_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    stored_as_float32: bool
    latent: LatentConfig | None = None
    experts: ExpertsConfig | None = None
    mtp_layers: int = 0  # that it claims to have after the last one
    fp8_block: tuple[int, ...] = ()  # the rows and columns of fp8 weights that share a scale

    @property
    def rope_dim(self) -> int:
        return self.latent.rope_dim if self.latent else self.head_dim

    def experts_of(self, layer: int) -> ExpertsConfig | None:
        return self.experts if self.experts and layer not in self.experts.dense_layers else None

    def resolve_dtype(self, dtype: str) -> str:
        if dtype != "auto":
            return dtype
        return "float32" if self.stored_as_float32 else "bfloat16"

    def attention_weights(self) -> int:
        """How many one layer has."""
        if not (mla := self.latent):
            return 2 * (self.heads + self.kv_heads) * self.head_dim * self.hidden_size
        queries = self.heads * (mla.plain_dim + mla.rope_dim) * (mla.query_rank or self.hidden_size)
        up = 2 * self.heads * (mla.plain_dim + mla.value_dim) * mla.rank  # held in both forms
        rows = mla.query_rank + self.head_dim + self.heads * mla.value_dim
        return queries + up + rows * self.hidden_size

    def layer_weights(self, layer: int) -> int:
        experts = self.experts_of(layer)
        inner = (
            experts.count * experts.size + experts.shared_size
            if experts
            else self.intermediate_size
        )
        return self.attention_weights() + 3 * inner * self.hidden_size

    def weight_bytes(self, dtype: str) -> int:
        embeddings = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        count = embeddings + sum(map(self.layer_weights, range(self.layers)))
        return count * DTYPE_BYTES[self.resolve_dtype(dtype)]

    def kv_bytes_per_token(self, dtype: str) -> int:
        values = self.layers * self.kv_heads * self.head_dim * (1 if self.latent else 2)
        return values * DTYPE_BYTES[self.resolve_dtype(dtype)]


def parse_config(raw: dict[str, Any], model: str) -> ModelConfig:
    fields = Fields(raw, model)
    family = _family(fields)
    _require_silu(fields)
    hidden_size, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    kv_heads = fields.size("num_key_value_heads", heads)
    head_dim = fields.size("head_dim", 128 if family == "qwen3" else hidden_size // heads)
    if latent := _latent(fields, family):
        kv_heads, head_dim = 1, latent.rank + latent.rope_dim
    elif heads % kv_heads or head_dim % 2:
        raise fields.invalid(f"{heads} heads of size {head_dim} cannot share {kv_heads} KV heads")
    layers, max_length = fields.size("num_hidden_layers"), fields.size("max_position_embeddings")
    rope = _rope(fields, max_length)
    if rope.kind == "yarn":  # Qwen's instructions for YaRN leave max_position_embeddings as it was
        max_length = max(max_length, int(rope.original_length * rope.factor))
    attention_bias = family not in ("mistral", "qwen2") and fields.flag("attention_bias")
    return ModelConfig(
        vocab_size=fields.size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=fields.size("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_length=max_length,
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        rope=rope,
        windows=_windows(fields, family, layers),
        tied_embeddings=fields.flag("tie_word_embeddings"),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family in ("llama", "deepseek_v2") and fields.flag("mlp_bias"),
        qk_norm=family.startswith("qwen3"),
        stored_as_float32=fields.get("dtype", str, raw.get("torch_dtype")) == "float32",
        latent=latent,
        experts=_experts(fields, family, layers),
        mtp_layers=fields.count("num_nextn_predict_layers") or fields.count("num_mtp_layers"),
        fp8_block=_fp8_block(fields),
    )


def _family(fields: Fields) -> str:
    names = fields.get("architectures", list) or [fields.get("model_type", str)]
    name = str(names[0])
    if names[0] is None:
        raise fields.invalid("it names no architecture")
    if name not in _FAMILIES and name not in _FAMILIES.values():
        raise DraftmeshError(
            f"{fields.model} has the unsupported architecture {name}; {_SUPPORTED}"
        )
    return _FAMILIES.get(name, name)


def _latent(fields: Fields, family: str) -> LatentConfig | None:
    if not family.startswith("deepseek"):
        return None
    if (rope_dim := fields.size("qk_rope_head_dim")) % 2:
        raise fields.invalid(f"qk_rope_head_dim is {rope_dim}")
    return LatentConfig(
        rank=fields.size("kv_lora_rank"),
        query_rank=fields.count("q_lora_rank", 1536),
        plain_dim=fields.size("qk_nope_head_dim"),
        rope_dim=rope_dim,
        value_dim=fields.size("v_head_dim"),
        interleaved=fields.flag("rope_interleave", True),
    )


def _experts(fields: Fields, family: str, layers: int) -> ExpertsConfig | None:
    v3, shared = family == "deepseek_v3", 0
    if family == "qwen3_moe":
        count = fields.count("num_experts") or fields.count("num_local_experts")
        step, listed = fields.size("decoder_sparse_step", 1), fields.integers("mlp_only_layers")
        dense = [layer for layer in range(layers) if layer in listed or (layer + 1) % step]
    elif v3 or family == "deepseek_v2":
        count, shared = fields.count("n_routed_experts"), fields.count("n_shared_experts")
        first, step = fields.count("first_k_dense_replace"), fields.size("moe_layer_freq", 1)
        dense = [layer for layer in range(layers + 1) if layer < first or layer % step]
    else:
        return None
    if not count or len(dense) > layers or (len(dense) == layers and not v3):
        return None
    grouped = v3 or fields.get("topk_method", str) == "group_limited_greedy"
    experts = ExpertsConfig(
        count=count,
        size=fields.size("moe_intermediate_size"),
        shared_size=shared * fields.size("moe_intermediate_size"),
        dense_layers=tuple(dense),
        top_k=fields.size("num_experts_per_tok"),
        normalize=family != "deepseek_v2" and fields.flag("norm_topk_prob", v3),
        groups=fields.size("n_group") if grouped else 1,
        top_groups=fields.size("topk_group") if grouped else 1,
        sigmoid=v3,
        scale=fields.number("routed_scaling_factor", 1),
    )
    open_experts = count // experts.groups * experts.top_groups
    if count % experts.groups or not experts.top_k <= open_experts <= count:
        raise fields.invalid(
            f"{experts.top_k} of {count} experts cannot come from "
            f"{experts.top_groups} of {experts.groups} groups"
        )
    return experts


def _fp8_block(fields: Fields) -> tuple[int, ...]:
    if not (given := fields.get("quantization_config", dict)):
        return ()
    method = str(given.get("quant_method", "quantized")).upper()
    block = Fields(given, fields.model).integers("weight_block_size")
    if method != "FP8" or len(block) != 2 or min(block) < 1:
        raise DraftmeshError(
            f"{fields.model} holds {method} weights, which are not supported; "
            "use the unquantized checkpoint, or one in block-scaled FP8"
        )
    return block


def _require_silu(fields: Fields) -> None:
    activation = fields.get("hidden_act", str, "silu")
    if activation not in ("silu", "swish"):
        raise DraftmeshError(
            f"{fields.model} has the unsupported activation {activation}; use a model with SiLU"
        )


def _rope(fields: Fields, max_length: int) -> RopeConfig:
    # transformers 5 writes rope_parameters; earlier releases wrote rope_theta and rope_scaling.
    values = {
        key: fields.values.get(key) for key in ("rope_theta", "partial_rotary_factor")
    } | fields.get("rope_parameters", dict, {})
    rope = Fields(values | fields.get("rope_scaling", dict, {}), fields.model)
    scaling = fields.get("rope_scaling", dict) or values
    kind = str(scaling.get("rope_type") or scaling.get("type") or "default")
    if rope.number("partial_rotary_factor", 1) != 1:
        kind = "partial"
    if kind not in _ROPE_NEEDS:
        raise DraftmeshError(
            f"{fields.model} has the unsupported rope type {kind}; "
            f"use a model with one of {', '.join(_ROPE_NEEDS)}"
        )
    optional = ("beta_fast", "beta_slow", "attention_factor", "mscale", "mscale_all_dim")
    given = [*_ROPE_NEEDS[kind], *(key for key in optional if rope.values.get(key))]
    return RopeConfig(
        kind=kind,
        theta=rope.number("rope_theta", 10000),
        original_length=rope.size("original_max_position_embeddings", max_length),
        truncate=rope.flag("truncate", True),
        **{key: rope.number(key) for key in given},
    )


def _windows(fields: Fields, family: str, layers: int) -> tuple[int | None, ...]:
    sliding = family == "mistral" or (
        family.startswith("qwen") and fields.flag("use_sliding_window")
    )
    if not sliding or fields.values.get("sliding_window", 4096) is None:
        return (None,) * layers
    window = fields.size("sliding_window", 4096)
    if family in ("mistral", "qwen3_moe"):
        return (window,) * layers
    if kinds := fields.get("layer_types", list):
        if len(kinds) != layers:
            raise fields.invalid(f"layer_types has {len(kinds)} entries for {layers} layers")
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first = fields.get("max_window_layers", int, 28)
    return tuple(window if layer >= first else None for layer in range(layers))
