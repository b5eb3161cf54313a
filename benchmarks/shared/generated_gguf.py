"""GGUF files with the sizes of published models and random weights, for timing alone."""

from dataclasses import dataclass
from math import prod
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

# For each type, where a block's float16 scales lie, and values that centre its weights on 0.
_SCALES = {
    Type.Q4_K: {0: 1e-4, 2: 7.5e-4},
    Type.Q5_0: {0: 3e-3},
    Type.Q6_K: {208: 6.2e-5},
    Type.Q8_0: {0: 3e-4},
}


@dataclass(frozen=True)
class Model:
    architecture: str
    settings: dict[str, object]  # by the name of the writer's method, less its `add_`
    tensors: dict[str, tuple[int, ...]]


def qwen3_5(hidden=2048, layers=24, vocabulary=248320):
    """By default Qwen3.5-2B, without its MTP layer."""
    inner, head_dim, state_dim = 3 * hidden, 256, 128
    heads, kv_heads, state_heads = (
        hidden // head_dim,
        min(2, hidden // head_dim),
        hidden // state_dim,
    )
    values = state_heads * state_dim
    attention = {
        "attn_q.weight": (2 * heads * head_dim, hidden),
        **{f"attn_{n}.weight": (kv_heads * head_dim, hidden) for n in "kv"},
        **{f"attn_{n}_norm.weight": (head_dim,) for n in "qk"},
        "attn_output.weight": (hidden, heads * head_dim),
    }
    delta_net = {
        "attn_qkv.weight": (3 * values, hidden),
        "attn_gate.weight": (values, hidden),
        **{f"ssm_{n}.weight": (state_heads, hidden) for n in ("beta", "alpha")},
        "ssm_conv1d.weight": (3 * values, 4),
        "ssm_a": (state_heads,),
        "ssm_dt.bias": (state_heads,),
        "ssm_norm.weight": (state_dim,),
        "ssm_out.weight": (hidden, values),
    }
    rest = {
        **{f"{n}_norm.weight": (hidden,) for n in ("attn", "post_attention")},
        **{f"ffn_{n}.weight": (inner, hidden) for n in ("gate", "up")},
        "ffn_down.weight": (hidden, inner),
    }
    tensors = {"token_embd.weight": (vocabulary, hidden), "output_norm.weight": (hidden,)}
    for n in range(layers):
        own = (delta_net if (n + 1) % 4 else attention) | rest
        tensors |= {f"blk.{n}.{name}": shape for name, shape in own.items()}
    settings = {
        "block_count": layers,
        "context_length": 262144,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "head_count": heads,
        "head_count_kv": kv_heads,
        "key_length": head_dim,
        "value_length": head_dim,
        "layer_norm_rms_eps": 1e-6,
        "rope_freq_base": 1e7,
        "rope_dimension_count": head_dim // 4,
        "rope_dimension_sections": [11, 11, 10, 0],
        "ssm_conv_kernel": 4,
        "ssm_state_size": state_dim,
        "ssm_group_count": state_heads,
        "ssm_time_step_rank": state_heads,
        "ssm_inner_size": values,
    }
    return Model("qwen35", settings, tensors)


def gemma3(hidden=1152, layers=26, vocabulary=262144):
    """By default Gemma 3 1B."""
    inner, heads, head_dim = 6 * hidden, 4, 256
    layer = {
        "attn_q.weight": (heads * head_dim, hidden),
        **{f"attn_{n}.weight": (head_dim, hidden) for n in "kv"},
        **{f"attn_{n}_norm.weight": (head_dim,) for n in "qk"},
        "attn_output.weight": (hidden, heads * head_dim),
        **{f"{n}_norm.weight": (hidden,) for n in ("attn", "post_attention", "ffn", "post_ffw")},
        **{f"ffn_{n}.weight": (inner, hidden) for n in ("gate", "up")},
        "ffn_down.weight": (hidden, inner),
    }
    tensors = {"token_embd.weight": (vocabulary, hidden), "output_norm.weight": (hidden,)}
    tensors |= {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    settings = {
        "block_count": layers,
        "context_length": 32768,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "head_count": heads,
        "head_count_kv": 1,
        "key_length": head_dim,
        "value_length": head_dim,
        "layer_norm_rms_eps": 1e-6,
        "rope_freq_base": 1e6,
        "sliding_window": 512,
    }
    return Model("gemma3", settings, tensors)


def qwen3_moe(hidden=2048, layers=12, vocabulary=151936):
    """By default a quarter of Qwen3-30B-A3B's layers, which have 128 small experts each."""
    inner, experts, head_dim = 3 * hidden // 8, 128, 128
    heads, kv_heads = hidden // 64, max(1, hidden // 512)
    layer = {
        "attn_q.weight": (heads * head_dim, hidden),
        **{f"attn_{n}.weight": (kv_heads * head_dim, hidden) for n in "kv"},
        **{f"attn_{n}_norm.weight": (head_dim,) for n in "qk"},
        "attn_output.weight": (hidden, heads * head_dim),
        **{f"{n}_norm.weight": (hidden,) for n in ("attn", "ffn")},
        "ffn_gate_inp.weight": (experts, hidden),
        **{f"ffn_{n}_exps.weight": (experts, inner, hidden) for n in ("gate", "up")},
        "ffn_down_exps.weight": (experts, hidden, inner),
    }
    tensors = {f"{name}.weight": (vocabulary, hidden) for name in ("token_embd", "output")}
    tensors["output_norm.weight"] = (hidden,)
    tensors |= {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    settings = {
        "block_count": layers,
        "context_length": 32768,
        "embedding_length": hidden,
        "feed_forward_length": 3 * hidden,
        "expert_feed_forward_length": inner,
        "expert_count": experts,
        "expert_used_count": 8,
        "head_count": heads,
        "head_count_kv": kv_heads,
        "key_length": head_dim,
        "value_length": head_dim,
        "layer_norm_rms_eps": 1e-6,
        "rope_freq_base": 1e6,
    }
    return Model("qwen3moe", settings, tensors)


def write(model: Model, kind: str, path: Path) -> Path:
    """`kind` is Q8_0 or Q4_K_M. Matrices repeat a few random blocks, so nothing is rounded."""
    writer, rng = gguf.GGUFWriter(path, model.architecture), np.random.default_rng(0)
    for method, value in model.settings.items():
        getattr(writer, f"add_{method}")(value)
    _add_tokenizer(writer, model.tensors["token_embd.weight"][0])
    types = {name: _type(model, name, kind) for name in model.tensors}
    for name, shape in model.tensors.items():
        block, size = gguf.GGML_QUANT_SIZES[types[name]]
        writer.add_tensor_info(name, shape, np.float32, prod(shape) // block * size, types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in model.tensors.items():
        writer.write_tensor_data(_values(rng, name, shape, types[name]))
    writer.close()
    return path


def _type(model: Model, name: str, kind: str) -> Type:
    """Q4_K_M has 6 bits for the output layer, and for half of the layers' values and down."""
    shape = model.tensors[name]
    if len(shape) == 1 or "conv1d" in name or "gate_inp" in name:
        return Type.F32
    if kind == "Q8_0":
        return Type.Q8_0
    *layer, part, _ = name.split(".")
    widened = ("attn_v", "attn_qkv", "ffn_down", "ffn_down_exps")
    wide = not layer or (part in widened and int(layer[1]) % 2 == 0)
    if shape[-1] % 256:  # too short for whole K blocks
        return Type.Q8_0 if wide else Type.Q5_0
    return Type.Q6_K if wide else Type.Q4_K


def _values(rng: np.random.Generator, name: str, shape: tuple[int, ...], kind: Type) -> np.ndarray:
    if "gate_inp" in name:  # a router, which should not prefer any expert
        return rng.normal(0, 0.02, shape).astype(np.float32)
    if kind == Type.F32:
        factor = -0.1 if name.endswith("ssm_a") else 1
        return factor * rng.uniform(0.5, 1, shape).astype(np.float32)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (4096, size), np.uint8)
    for at, scale in _SCALES[kind].items():
        blocks[:, at : at + 2] = np.float16([scale]).view(np.uint8)
    return blocks.take(rng.integers(0, len(blocks), prod(shape) // block), 0)


def _add_tokenizer(writer: gguf.GGUFWriter, size: int) -> None:
    """Prompts are sent as ids, so the tokens only have to differ."""
    tokens = ["<s>", "</s>", *gguf.vocab.bytes_to_unicode().values(), "ab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, *(f"t{n}" for n in range(len(tokens), size))])
    writer.add_token_types([3, 3, *[1] * (size - 2)])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
