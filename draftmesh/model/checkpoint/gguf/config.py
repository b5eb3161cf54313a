"""Writes the config.json that a GGUF file's metadata stands for."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.gguf import bert
from draftmesh.model.checkpoint.gguf.header import Header
from draftmesh.model.checkpoint.gguf.pooling import pooling
from draftmesh.model.checkpoint.gguf.unused import require_all_read

Config = dict[str, Any]

# Keys that mean the same in every family that has them.
KEYS = {
    "hidden_size": ".embedding_length",
    "intermediate_size": ".feed_forward_length",
    "max_position_embeddings": ".context_length",
    "num_attention_heads": ".attention.head_count",
    "num_key_value_heads": ".attention.head_count_kv",
    "head_dim": ".attention.key_length",
    "rms_norm_eps": ".attention.layer_norm_rms_epsilon",
    "rope_theta": ".rope.freq_base",
    "sliding_window": ".attention.sliding_window",
    "num_local_experts": ".expert_count",
    "n_routed_experts": ".expert_count",
    "num_experts_per_tok": ".expert_used_count",
    "moe_intermediate_size": ".expert_feed_forward_length",
    "n_shared_experts": ".expert_shared_count",
    "first_k_dense_replace": ".leading_dense_block_count",
    "routed_scaling_factor": ".expert_weights_scale",
    "n_group": ".expert_group_count",
    "topk_group": ".expert_group_used_count",
    "num_nextn_predict_layers": ".nextn_predict_layers",
    "attention_multiplier": ".attention.scale",
    "embedding_multiplier": ".embedding_scale",
    "residual_multiplier": ".residual_scale",
    "logits_scaling": ".logit_scale",
    "final_logit_softcapping": ".final_logit_softcapping",
    "mrope_section": ".rope.dimension_sections",
    "no_rope_layers": ".attention.rope_pattern",
}
_PER_LAYER_KEYS = ("intermediate_size", "num_attention_heads", "num_key_value_heads")
_SCALING_KEYS = {
    "factor": ".rope.scaling.factor",
    "original_max_position_embeddings": ".rope.scaling.original_context_length",
    "attn_factor": ".rope.scaling.yarn_attn_factor",
    "beta_fast": ".rope.scaling.yarn_beta_fast",
    "beta_slow": ".rope.scaling.yarn_beta_slow",
    "truncate": ".rope.scaling.yarn_truncate",
}
_HYBRID_KEYS = {
    "linear_conv_kernel_dim": ".ssm.conv_kernel",
    "linear_key_head_dim": ".ssm.state_size",
    "linear_num_key_heads": ".ssm.group_count",
    "linear_num_value_heads": ".ssm.time_step_rank",
    "num_experts": ".expert_count",
    "shared_expert_intermediate_size": ".expert_shared_feed_forward_length",
}
_INDEXER_KEYS = {
    "index_n_heads": ".attention.indexer.head_count",
    "index_head_dim": ".attention.indexer.key_length",
    "index_topk": ".attention.indexer.top_k",
}
_GRANITE_KEYS = {
    "mamba_d_conv": ".ssm.conv_kernel",
    "mamba_d_state": ".ssm.state_size",
    "mamba_n_groups": ".ssm.group_count",
    "mamba_n_heads": ".ssm.time_step_rank",
    "shared_intermediate_size": ".expert_shared_feed_forward_length",
}
_NEMOTRON_KEYS = {
    "conv_kernel": ".ssm.conv_kernel",
    "ssm_state_size": ".ssm.state_size",
    "n_groups": ".ssm.group_count",
    "mamba_num_heads": ".ssm.time_step_rank",
    "moe_shared_expert_intermediate_size": ".expert_shared_feed_forward_length",
    "moe_latent_size": ".moe_latent_size",
    "layer_norm_epsilon": ".attention.layer_norm_rms_epsilon",
}
_BLOCKS = {"ssm_in": "mamba", "attn_q": "attention", "ffn_gate_inp": "moe", "ffn_up": "mlp"}
_GLM_5_2_CONTEXT = 1 << 20
_SIGMOID = 2  # of expert_gating_func
_SCORING = {0: "softmax", 1: "softmax", _SIGMOID: "sigmoid"}
_GEMMA_27B_LAYERS = 62
_HEADS = {"dflash": "dflash", "eagle3": "eagle3", "gemma4-assistant": "assistant"}  # their methods


def model_config(header: Header, like: str = "", **known: int) -> Config:
    """A head's layers are `like` those of another architecture, and its file lacks the `known`."""
    if not like and header.architecture in _HEADS:
        raise DraftmeshError(
            f"{header.path} is a draft head; serve its model, "
            f"with --drafter {_HEADS[header.architecture]}:{header.path}"
        )
    if not like and header.architecture not in _FAMILIES:
        raise DraftmeshError(
            f"{header.path} has the unsupported architecture {header.architecture}; "
            f"use a GGUF file of one of {', '.join(_FAMILIES)}"
        )
    tensors = header.tensors
    sizes = [(prod(each.shape), each.held_bytes) for each in tensors.values()]
    weights, size = map(sum, zip(*sizes, strict=True))
    in_layers = {name.split(".", 2)[-1] for name in tensors if name.startswith("blk.")}
    config = _given(header, KEYS) | {
        "vocab_size": known.get("vocab_size") or tensors["token_embd.weight"].shape[0],
        "num_hidden_layers": header.get(".block_count") - header.get(".nextn_predict_layers", 0),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": bool(in_layers & {"attn_q.bias", "attn_kv_a_mqa.bias"}),
        "mlp_bias": "ffn_down.bias" in in_layers,
        "use_qk_norm": "attn_q_norm.weight" in in_layers,
        "dtype": "float32" if all(each.type == "F32" for each in tensors.values()) else "bfloat16",
        "quantization_config": {"quant_method": "gguf", "bits": 8 * size / weights},
        "rope_scaling": _rope_scaling(header),
        **known,
    }
    for key in _PER_LAYER_KEYS:  # a list may repeat one size, as Granite 4's does
        if isinstance(per_layer := config.get(key), list) and len(set(per_layer)) == 1:
            config[key] = per_layer[0]
    family = _FAMILIES[like or header.architecture]
    config |= {"model_type": family} if isinstance(family, str) else family(header, config)
    config |= pooling(header)
    require_all_read(header, config)
    return config


def _given(header: Header, keys: dict[str, str]) -> Config:
    values = {name: header.get(key, None) for name, key in keys.items()}
    return {name: value for name, value in values.items() if value is not None}


def _rope_scaling(header: Header) -> Config | None:
    if "rope_freqs.weight" in header.tensors:  # Llama 3's, as a divisor for each frequency
        factors = header.floats("rope_freqs.weight")
        both = {"short_factor": factors, "long_factor": factors}
        return {"rope_type": "longrope", "attention_factor": 1.0, **both}
    scaling = _given(header, _SCALING_KEYS)
    if "rope_factors_long.weight" in header.tensors:
        for length in ("short", "long"):
            scaling[f"{length}_factor"] = header.floats(f"rope_factors_{length}.weight")
        magnitude = header.get(".rope.scaling.attn_factor", 1.0)
        return scaling | {"rope_type": "longrope", "attention_factor": magnitude}
    if mscale := 10 * header.get(".rope.scaling.yarn_log_multiplier", 0):
        scaling |= {"mscale": mscale, "mscale_all_dim": mscale}
    # Older files name no type, and have another key for the factor.
    factor = scaling.get("factor") or header.get(".rope.scale_linear", None)
    kind = header.get(".rope.scaling.type", "linear" if factor else "none")
    return None if kind == "none" else scaling | {"rope_type": kind, "factor": factor}


def _llama(header: Header, config: Config) -> Config:
    if config.get("num_local_experts"):
        return {"model_type": "mixtral"}
    return {"model_type": "mistral" if config.get("sliding_window") else "llama"}


def _mistral3(header: Header, config: Config) -> Config:
    """Unlike DeepSeek's, its files hold `mscale_all_dim` itself."""
    scaling = config["rope_scaling"]
    if scaling:
        scaling = scaling | {
            "mscale": 1.0,
            "mscale_all_dim": header.get(".rope.scaling.yarn_log_multiplier", 0),
            "llama_4_scaling_beta": header.get(".attention.temperature_scale", 0),
        }
    return {"model_type": "ministral3", "rope_scaling": scaling}


def _minimax(header: Header, config: Config) -> Config:
    return _partial_rope(header, config) | {"model_type": "minimax_m2"}


def _qwen3_moe(header: Header, config: Config) -> Config:
    layers = range(config["num_hidden_layers"])
    return {
        "model_type": "qwen3_moe",
        "norm_topk_prob": header.get(".expert_weights_norm", True),
        "mlp_only_layers": [n for n in layers if f"blk.{n}.ffn_down.weight" in header.tensors],
    }


def _qwen3_vl_moe(header: Header, config: Config) -> Config:
    return _qwen3_moe(header, config) | {"model_type": "qwen3_vl_moe_text"}


def _partial_rope(header: Header, config: Config) -> Config:
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return {"partial_rotary_factor": header.get(".rope.dimension_count", size) / size}


def _qwen_hybrid(model_type: str, header: Header, config: Config) -> Config:
    tensors, layers = header.tensors, range(config["num_hidden_layers"])
    recurrent = [f"blk.{n}.ssm_conv1d.weight" in tensors for n in layers]
    shared = _qwen3_moe(header, config) | _partial_rope(header, config)
    return (shared | _given(header, _HYBRID_KEYS)) | {
        "model_type": model_type,
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_value_head_dim": header.get(".ssm.inner_size") // header.get(".ssm.time_step_rank"),
        "attention_bias": _has(header, "attn_q.bias"),
        "split_qkvz": not _has(header, "ssm_in.weight"),
    }


def _phi3(header: Header, config: Config) -> Config:
    original = header.get(".rope.scaling.original_context_length", None)
    return _partial_rope(header, config) | {
        "model_type": "phi3",
        "original_max_position_embeddings": original,
    }


def _routing(header: Header, config: Config) -> Config:
    return {
        "norm_topk_prob": header.get(".expert_weights_norm", False),
        "n_group": config.get("n_group") or 1,
        "topk_group": config.get("topk_group") or 1,
    }


def _glm4_moe(header: Header, config: Config) -> Config:
    return _partial_rope(header, config) | _routing(header, config) | {"model_type": "glm4_moe"}


def _deepseek(header: Header, config: Config) -> Config:
    """Older files have a head's sizes under the plain keys, and newer ones the latent's there."""
    key, value = (
        header.get(f".attention.{name}_length_mla", 0) or header.get(f".attention.{name}_length")
        for name in ("key", "value")
    )
    rope = header.get(".rope.dimension_count")
    biased = _has(header, "exp_probs_b.bias")
    gating = header.get(".expert_gating_func", _SIGMOID if biased else 0)
    return _routing(header, config) | {
        "model_type": "deepseek_v3" if gating == _SIGMOID else "deepseek_v2",
        "scoring_func": _SCORING.get(gating, f"expert_gating_func {gating}"),
        "topk_method": "group_limited_greedy",
        "q_lora_rank": header.get(".attention.q_lora_rank", 0),
        "kv_lora_rank": header.get(".attention.kv_lora_rank"),
        "qk_nope_head_dim": key - rope,
        "qk_rope_head_dim": rope,
        "v_head_dim": value,
    }


def _sparse_mla(model_type: str, header: Header, config: Config) -> Config:
    """Older files do not say which layers have an indexer; llama.cpp knows GLM-5.2's context."""
    kinds = ["full" if each else "shared" for each in header.get(".attention.indexer.types", [])]
    shares = {"index_topk_freq": 4, "index_skip_topk_offset": 3}
    if config["max_position_embeddings"] < _GLM_5_2_CONTEXT:
        shares = {}
    sparse = _given(header, _INDEXER_KEYS) | shares | {"indexer_types": kinds}
    return _deepseek(header, config) | sparse | {"model_type": model_type, "mrope_section": None}


def _mamba_hybrid(header: Header, config: Config) -> tuple[list[str], int, Config]:
    """Each layer's first block, the size of Mamba's heads, and what both families' configs have."""
    tensors = header.tensors
    kinds = [
        next((kind for stem, kind in _BLOCKS.items() if f"blk.{n}.{stem}.weight" in tensors), "")
        for n in range(config["num_hidden_layers"])
    ]
    # Lists have 0 for the layers without that block.
    sizes = {key: max(config[key]) for key in _PER_LAYER_KEYS if isinstance(config.get(key), list)}
    head_dim = header.get(".ssm.inner_size") // header.get(".ssm.time_step_rank")
    return kinds, head_dim, sizes | {"attention_bias": _has(header, "attn_q.bias")}


def _has(header: Header, ending: str) -> bool:
    return any(name.endswith(ending) for name in header.tensors)


def _granite_hybrid(header: Header, config: Config) -> Config:
    """llama.cpp takes `rope.scaling.finetuned` for whether there is a rope. Bamba has one."""
    kinds, head_dim, shared = _mamba_hybrid(header, config)
    if not (has_rope := header.get(".rope.scaling.finetuned", True)):
        header.get(".rope.dimension_count", 0)  # left unread, a partial rope is refused
    return (shared | _given(header, _GRANITE_KEYS)) | {
        "model_type": "granitemoehybrid",
        "position_embedding_type": "rope" if has_rope else "nope",
        "layer_types": kinds,
        "mamba_d_head": head_dim,
        "mamba_proj_bias": _has(header, "ssm_in.bias"),
        "mamba_conv_bias": _has(header, "ssm_conv1d.bias"),
    }


def _nemotron_h(header: Header, config: Config) -> Config:
    kinds, head_dim, shared = _mamba_hybrid(header, config)
    header.get(".rope.dimension_count", 0)  # it has no rope
    header.get(".rope.scaling.finetuned", False)
    dense = (header.tensors.get(f"blk.{n}.ffn_up.weight") for n in range(len(kinds)))
    return (shared | _routing(header, config) | _given(header, _NEMOTRON_KEYS)) | {
        "model_type": "nemotron_h",
        "layers_block_type": kinds,
        # The converter writes 0 if it takes a dense model for one with experts.
        "intermediate_size": next((each.rows for each in dense if each), None),
        "mamba_head_dim": head_dim,
        "mlp_bias": _has(header, "ffn_down.bias"),
        "use_bias": _has(header, "ssm_in.bias"),
        "use_conv_bias": _has(header, "ssm_conv1d.bias"),
    }


def _layer_types(header: Header) -> Config:
    pattern = header.get(".attention.sliding_window_pattern", None)
    if not isinstance(pattern, list):
        return {"sliding_window_pattern": pattern}
    return {"layer_types": ["sliding_attention" if each else "full_attention" for each in pattern]}


def _olmo(header: Header, config: Config) -> Config:
    if not config.get("sliding_window"):
        return {"model_type": "olmo2"}
    local = _given(header, {"rope_theta": ".rope.freq_base_swa"})
    ropes = {"sliding_attention": local}
    return _layer_types(header) | {"model_type": "olmo3", "rope_parameters": ropes}


def _gemma3(header: Header, config: Config) -> Config:
    """No key has the attention's scale: llama.cpp knows the one exception by its depth."""
    largest = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    scalar = (
        config["hidden_size"] / config["num_attention_heads"] if largest else config["head_dim"]
    )
    windows = (
        _layer_types(header) if config.get("sliding_window") else {"sliding_window_pattern": 1}
    )
    local = _given(header, {"rope_local_base_freq": ".rope.freq_base_swa"})
    return windows | local | {"model_type": "gemma3_text", "query_pre_attn_scalar": scalar}


def _gemma4(header: Header, config: Config) -> Config:
    """Where layers differ in a size, the file has a list, or a second key for windowed ones."""
    layers = range(config["num_hidden_layers"])
    sliding = header.get(".attention.sliding_window_pattern")
    kv_heads, sizes = (
        each if isinstance(each, list) else [each] * len(layers)
        for each in (config["num_key_value_heads"], config["intermediate_size"])
    )
    head_dims = config["head_dim"], header.get(".attention.key_length_swa")
    divisors = header.floats("rope_freqs.weight")  # vast for the pairs that do not turn
    full = {"rope_type": "proportional", "partial_rotary_factor": divisors.count(1) / len(divisors)}
    local = {"rope_theta": header.get(".rope.freq_base_swa", 1e4)}
    return _layer_types(header) | {
        "model_type": "gemma4_text",
        "per_layer_config": {
            str(n): {"head_dim": head_dims[sliding[n]], "num_key_value_heads": kv_heads[n]}
            for n in layers
        },
        "rope_scaling": None,
        "rope_parameters": {"full_attention": full, "sliding_attention": local},
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "num_kv_shared_layers": header.get(".attention.shared_kv_layers", 0),
        "attention_k_eq_v": f"blk.{sliding.index(False)}.attn_v.weight" not in header.tensors,
        "hidden_size_per_layer_input": header.get(".embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in header.tensors,
        "num_experts": config.get("num_local_experts"),
        "top_k_experts": config.get("num_experts_per_tok"),
    }


def _gpt_oss(header: Header, config: Config) -> Config:
    """The published files are older than the key that says that its YaRN does not truncate."""
    scaling = config["rope_scaling"] and {"truncate": False} | config["rope_scaling"]
    return _layer_types(header) | {
        "model_type": "gpt_oss",
        "rope_parameters": scaling or {},
        "rope_scaling": None,
    }


# By `general.architecture`: the `model_type`, or what gives it and the family's own keys.
_FAMILIES: dict[str, str | Callable[[Header, Config], Config]] = {
    "bert": lambda header, _: bert.config(header),
    "deepseek2": _deepseek,
    "deepseek32": partial(_sparse_mla, "deepseek_v32"),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm-dsa": partial(_sparse_mla, "glm_moe_dsa"),
    "glm4moe": _glm4_moe,
    "gpt-oss": _gpt_oss,
    "granite": "granite",
    "granitehybrid": _granite_hybrid,
    "granitemoe": "granitemoe",
    "llama": _llama,
    "minimax-m2": _minimax,
    "mistral3": _mistral3,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
    "olmo2": _olmo,
    "phi3": _phi3,
    "qwen2": "qwen2",
    "qwen2vl": "qwen2_5_vl_text",
    "qwen3": "qwen3",
    "qwen35": partial(_qwen_hybrid, "qwen3_5_text"),
    "qwen35moe": partial(_qwen_hybrid, "qwen3_5_moe_text"),
    "qwen3moe": _qwen3_moe,
    "qwen3next": partial(_qwen_hybrid, "qwen3_next"),
    "qwen3vl": "qwen3_vl_text",
    "qwen3vlmoe": _qwen3_vl_moe,
    "smollm3": "smollm3",
}
