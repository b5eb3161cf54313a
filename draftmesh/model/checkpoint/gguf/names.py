"""Gives a GGUF file's tensors the names that they had before they were converted."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.gguf.header import Header, Stored

_OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "cls.output": "score",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    **{f"attn_{n}": f"self_attn.{n}_proj" for n in ("q", "k", "v", "qkv", "q_a", "q_b", "kv_b")},
    **{f"attn_{n}_norm": f"self_attn.{n}_norm" for n in ("q", "k")},
    **{f"attn_{n}_norm": f"self_attn.{n}_layernorm" for n in ("q_a", "kv_a")},
    **{f"ffn_{n}": f"mlp.{n}_proj" for n in ("gate", "up", "down")},
    **{f"ffn_{n}_shexp": f"mlp.shared_experts.{n}_proj" for n in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
    **{f"nextn.{n}": n for n in ("eh_proj", "enorm", "hnorm", "embed_tokens")},
    **{f"nextn.shared_head_{n}": f"shared_head.{n}" for n in ("norm", "head")},
}
_HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
_LIKE_MIXTRAL = ("mixtral", "minimax_m2")
_SHARED_EXPERT = {f"ffn_{n}_shexp": f"mlp.shared_expert.{n}_proj" for n in ("gate", "up", "down")}
_DELTA_NET = {
    "attn_qkv.weight": "in_proj_qkv.weight",
    "attn_gate.weight": "in_proj_z.weight",
    "ssm_in.weight": "in_proj_qkvz.weight",
    "ssm_beta.weight": "in_proj_b.weight",
    "ssm_alpha.weight": "in_proj_a.weight",
    "ssm_ba.weight": "in_proj_ba.weight",
    "ssm_conv1d.weight": "conv1d.weight",
    "ssm_a": "A_log",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm.weight": "norm.weight",
    "ssm_out.weight": "out_proj.weight",
}
_MAMBA = {
    **{f"ssm_{n}.{kind}": f"{n}_proj.{kind}" for n in ("in", "out") for kind in ("weight", "bias")},
    **{f"ssm_conv1d.{kind}": f"conv1d.{kind}" for kind in ("weight", "bias")},
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm.weight": "norm.weight",
}
_NEMOTRON = {
    "attn_norm": "norm",
    "attn_output": "mixer.o_proj",
    **{f"attn_{n}": f"mixer.{n}_proj" for n in "qkv"},
    **{f"ffn_{n}": f"mixer.{n}_proj" for n in ("up", "down")},
    **{f"ffn_{n}_shexp": f"mixer.shared_experts.{n}_proj" for n in ("up", "down")},
    "ffn_gate_inp": "mixer.gate",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    "nextn.shared_head_norm": "final_layernorm",
}
_OF_FAMILY = {
    **dict.fromkeys(_HYBRIDS, _SHARED_EXPERT),
    "gemma3_text": {"ffn_norm": "pre_feedforward_layernorm"},
    "gemma4_text": {
        "ffn_norm": "pre_feedforward_layernorm",
        "ffn_gate_inp": "router.proj",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)},
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    },
    "gpt_oss": {"ffn_gate_inp": "mlp.router"},
    "granitemoe": {"ffn_gate_inp": "block_sparse_moe.router.layer"},
    "granitemoehybrid": {
        "ffn_gate_inp": "block_sparse_moe.router.layer",
        **dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
    },
    "nemotron_h": _NEMOTRON,
    **{name: {"ffn_gate_inp": "block_sparse_moe.gate"} for name in _LIKE_MIXTRAL},
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
}
# Tensors that are no module's weight or bias, by the family and their whole names.
_VECTORS = {
    **{
        name: {"exp_probs_b.bias": "mlp.gate.e_score_correction_bias"}
        for name in ("deepseek_v3", "deepseek_v32", "glm4_moe", "glm_moe_dsa")
    },
    "gemma4_text": {
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "layer_output_scale.weight": "layer_scalar",
    },
    "gpt_oss": {"attn_sinks.weight": "self_attn.sinks"},
    "minimax_m2": {"exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias"},
    "nemotron_h": {"exp_probs_b.bias": "mixer.gate.e_score_correction_bias"},
}
# These have gone into the config.
_ROPES = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_EXPERT = re.compile(r"mlp\.experts\.\d+\.\w+_proj")  # in the MTP layer of Ollama's Qwen3.5
_MIXTRAL_EXPERTS = {"gate": "w1", "up": "w3", "down": "w2"}
# The architectures whose queries and keys llama.cpp's converter reorders.
_INTERLEAVED = {"llama", "eagle3", "granite", "granitemoe", "mistral3", "smollm3"}
_INTERLEAVED |= {"granitehybrid", "nemotron_h", "nemotron_h_moe"}
_HEAD_COUNTS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}


@dataclass(frozen=True)
class Source:
    """What one tensor of the original has become. Its rows are those of the pieces, in order."""

    shape: tuple[int, ...]
    pieces: tuple[Stored, ...]
    interleaved_heads: int = 0  # of that many heads, each has its two halves' rows interleaved
    plus_one: bool = False  # 1 has been added to it
    split_by_head: bool = False  # MLA: the pieces are each head's keys, transposed, and its values
    negated_exp: bool = False  # it has become -exp(x)
    # Where each row, or each column, has gone. Empty if all are in place.
    rows: tuple[int, ...] = ()
    columns: tuple[int, ...] = ()


def sources(header: Header, config: dict[str, Any]) -> dict[str, Source]:
    """A tensor that nothing would read is refused: the model would quietly be another."""
    found: dict[str, Source] = {}
    layers: dict[str, dict[str, Stored]] = defaultdict(dict)
    plus_one = config["model_type"] in ("gemma3_text", *_HYBRIDS)
    for name, stored in header.tensors.items():
        if inner := re.fullmatch(r"blk\.(\d+)\.(.+)", name):
            layers[inner[1]][inner[2]] = stored
        elif outer := _OUTER.get(name.removesuffix(".weight")):
            normed = plus_one and "norm" in name
            found[f"{outer}.weight"] = Source(stored.shape, (stored,), plus_one=normed)
        elif name not in _ROPES:
            raise unknown_tensor(header, name)
    names = _IN_LAYER | _OF_FAMILY.get(config["model_type"], {})
    for number, tensors in layers.items():
        layer = _take_experts(tensors, config["model_type"]) | _take_up_projection(tensors)
        if "ssm_conv1d.weight" in tensors and config["model_type"] in _HYBRIDS:
            layer |= _take_delta_net(tensors, config)
        if config["model_type"] == "granitemoehybrid":
            layer |= _take_mamba(tensors, "mamba") | _take_shared_mlp(tensors)
        elif config["model_type"] == "nemotron_h":
            layer |= _take_mamba(tensors, "mixer")
        if gate := tensors.pop("ffn_gate_inp_shexp.weight", None):
            layer["mlp.shared_expert_gate.weight"] = Source((gate.rows, gate.shape[-1]), (gate,))
        for name, original in _VECTORS.get(config["model_type"], {}).items():
            if vector := tensors.pop(name, None):
                layer[original] = Source(vector.shape, (vector,))
        for name, stored in tensors.items():
            stem, _, kind = name.rpartition(".")
            module = stem if _EXPERT.fullmatch(stem) else names.get(stem)
            original = f"{module}.{kind}"
            if not module or kind not in ("weight", "bias") or original in layer:
                raise unknown_tensor(header, f"blk.{number}.{name}")
            count = _HEAD_COUNTS.get(stem) if header.architecture in _INTERLEAVED else None
            heads = config.get(count, config["num_attention_heads"]) if count else 0
            normed = plus_one and "norm" in stem and stored.converted
            layer[original] = Source(stored.shape, (stored,), heads, normed)
        found |= {_whole_name(config, number, name): source for name, source in layer.items()}
    return found


def _whole_name(config: dict[str, Any], number: str, name: str) -> str:
    """Nemotron's MTP layer was two: its attention, and its experts."""
    if config["model_type"] != "nemotron_h" or int(number) < config["num_hidden_layers"]:
        return f"model.layers.{number}.{name}"
    is_first = re.match(r"mixer\.[qkvo]_proj|[eh]?norm|eh_proj", name)
    return f"mtp.layers.{0 if is_first else 1}.{name.replace('post_attention_layernorm', 'norm')}"


def _take_experts(tensors: dict[str, Stored], family: str) -> dict[str, Source]:
    stacks = {
        part: stored.split(stored.shape[0])
        for part in ("gate", "up", "down")
        if (stored := tensors.pop(f"ffn_{part}_exps.weight", None))
    }
    if fused := tensors.pop("ffn_gate_up_exps.weight", None):
        halves = fused.split(2 * fused.shape[0])
        stacks |= {"gate": halves[::2], "up": halves[1::2]}
    if family in ("granitemoe", "granitemoehybrid") and len(stacks) == 3:
        pairs = [each for pair in zip(stacks["gate"], stacks["up"], strict=False) for each in pair]
        count, (rows, inputs), down = len(stacks["up"]), pairs[0].shape, stacks["down"]
        return {
            "block_sparse_moe.input_linear.weight": Source((count, 2 * rows, inputs), (*pairs,)),
            "block_sparse_moe.output_linear.weight": Source((len(down), *down[0].shape), (*down,)),
        }
    found = {}
    for part, experts in stacks.items():
        block = {"gemma4_text": "", "nemotron_h": "mixer."}.get(family, "mlp.")
        name = f"{block}experts.{{}}.{part}_proj"
        if family in _LIKE_MIXTRAL:
            name = f"block_sparse_moe.experts.{{}}.{_MIXTRAL_EXPERTS[part]}"
        for number, expert in enumerate(experts):
            found[f"{name.format(number)}.weight"] = Source(expert.shape, (expert,))
        if family == "gpt_oss" and (biases := tensors.pop(f"ffn_{part}_exps.bias", None)):
            for number, bias in enumerate(biases.split(biases.shape[0])):
                found[f"{name.format(number)}.bias"] = Source(bias.shape[1:], (bias,))
    return found


def _take_up_projection(tensors: dict[str, Stored]) -> dict[str, Source]:
    keys, values = tensors.pop("attn_k_b.weight", None), tensors.pop("attn_v_b.weight", None)
    if not (keys and values):
        return {}
    shape = (keys.shape[0] * keys.shape[-1] + values.rows, values.shape[-1])
    return {"self_attn.kv_b_proj.weight": Source(shape, (keys, values), split_by_head=True)}


def _take_shared_mlp(tensors: dict[str, Stored]) -> dict[str, Source]:
    """Granite 4's, whose gate and up matrices were one."""
    kind = "_shexp" if "ffn_gate_shexp.weight" in tensors else ""
    gate, up = (tensors.pop(f"ffn_{part}{kind}.weight", None) for part in ("gate", "up"))
    if not (gate and up):
        return {}
    shape = (gate.rows + up.rows, gate.shape[-1])
    return {"shared_mlp.input_linear.weight": Source(shape, (gate, up))}


def _take_mamba(tensors: dict[str, Stored], module: str) -> dict[str, Source]:
    """The converter has reshaped its vectors and its convolution."""
    found = {}
    for name, ours in _MAMBA.items():
        if stored := tensors.pop(name, None):
            shape = stored.shape if "_proj" in ours else (prod(stored.shape),)
            if ours == "conv1d.weight":
                shape = (stored.rows, 1, stored.shape[-1])
            found[f"{module}.{ours}"] = Source(shape, (stored,), negated_exp=ours == "A_log")
    return found


def _take_delta_net(tensors: dict[str, Stored], config: dict[str, Any]) -> dict[str, Source]:
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    keys, size = 2 * key_heads * config["linear_key_head_dim"], config["linear_value_head_dim"]
    if fused := tensors.pop("attn_qkv_gate.weight", None):
        tensors["attn_qkv.weight"], tensors["attn_gate.weight"] = fused.cut(keys + heads * size)
    if fused := tensors.pop("ssm_beta_alpha.weight", None):
        tensors["ssm_beta.weight"], tensors["ssm_alpha.weight"] = fused.cut(heads)

    def places(first: int, size: int) -> tuple[int, ...]:
        """Qwen3.5's files have every key head's first value head, then their second, and so on."""
        if config["model_type"] == "qwen3_next" or heads == key_heads:
            return ()
        starts = (h * size for k in range(key_heads) for h in range(k, heads, key_heads))
        return (*range(first), *(first + start + n for start in starts for n in range(size)))

    channels, by_head = places(keys, size), places(0, 1)
    changes: dict[str, dict[str, Any]] = {
        "attn_qkv.weight": {"rows": channels},
        "attn_gate.weight": {"rows": places(0, size)},
        **{n: {"rows": by_head} for n in ("ssm_beta.weight", "ssm_alpha.weight", "ssm_dt.bias")},
        "ssm_a": {"rows": by_head, "negated_exp": True},
        "ssm_out.weight": {"columns": places(0, size)},
    }
    taps = tensors["ssm_conv1d.weight"]
    changes["ssm_conv1d.weight"] = {"rows": channels, "shape": (taps.rows, 1, taps.shape[-1])}
    return {
        f"linear_attn.{ours}": replace(Source(stored.shape, (stored,)), **changes.get(name, {}))
        for name, ours in _DELTA_NET.items()
        if (stored := tensors.pop(name, None))
    }


def unknown_tensor(header: Header, name: str) -> DraftmeshError:
    return DraftmeshError(
        f"{header.path} has the tensor {name}, which no {header.architecture} model that is "
        "supported has; use another model"
    )
