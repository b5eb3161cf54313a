"""Writes a checkpoint as the GGUF files that llama.cpp reads."""

import ctypes
from pathlib import Path

import gguf
import llama_cpp
from safetensors import safe_open
from turns import say

from draftmesh.model.checkpoint import Checkpoint


def gguf_file(checkpoint: Checkpoint, kind: str, folder: Path) -> Path:
    """`kind` is BF16, Q8_0 or Q4_K_M. A file is made once, and appears only when it is whole."""
    path = folder / f"{checkpoint.name.strip('./').replace('/', '--')}-{kind}.gguf"
    if not path.exists():
        say(f"writing {path}")
        partial = path.with_suffix(".partial")
        if kind == "BF16":
            _write(checkpoint, partial)
        else:
            _quantize(gguf_file(checkpoint, "BF16", folder), partial, kind)
        partial.rename(path)
    return path


def _quantize(source: Path, path: Path, kind: str) -> None:
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(path), ctypes.byref(settings)):
        raise SystemExit(f"llama.cpp could not quantize {source}")


def _write(checkpoint: Checkpoint, path: Path) -> None:
    import torch

    config = checkpoint.config
    attention, mlp = config.layers[0].attention, config.layers[0].mlp
    is_llama = checkpoint.files.json("config.json").get("model_type") == "llama"
    if not is_llama or attention.rope.kind != "default" or attention.query.bias or mlp.up.bias:
        raise SystemExit(f"{checkpoint.name} is not a plain Llama, which is all that is converted")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_tokenizer_model("none")  # every engine is given the same token ids
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_length)
    writer.add_block_count(len(config.layers))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(mlp.up.outputs)
    writer.add_head_count(attention.cache.heads)
    writer.add_head_count_kv(attention.cache.kv_heads)
    writer.add_key_length(attention.cache.head_dim)
    writer.add_value_length(attention.cache.head_dim)
    writer.add_rope_dimension_count(attention.cache.head_dim)
    writer.add_rope_freq_base(attention.rope.theta)
    writer.add_layer_norm_rms_eps(config.last_norm.eps)

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, len(config.layers))
    # llama.cpp's rope turns neighbouring rows together; the checkpoint's, rows half a head apart.
    paired = torch.arange(attention.cache.head_dim).view(2, -1).T.flatten()
    for name, stored in checkpoint.tensors().items():
        renamed = names.get_name(name, try_suffixes=[".weight"])
        if renamed is None or (config.tied_embeddings and renamed == "output.weight"):
            continue
        with safe_open(stored.path, "pt") as file:
            tensor = file.get_tensor(name).bfloat16()
        if renamed.endswith(("attn_q.weight", "attn_k.weight")):
            tensor = tensor.view(-1, attention.cache.head_dim, config.hidden_size)[
                :, paired
            ].flatten(0, 1)
        if tensor.ndim == 1:
            writer.add_tensor(renamed, tensor.float().numpy())
        else:
            bits = tensor.view(torch.int16).numpy()
            writer.add_tensor(renamed, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
