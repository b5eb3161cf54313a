"""Ollama's own files: finds them by name, and gives them the headers that llama.cpp's have."""

# ruff: noqa: PTH111, PTH113 - pathlib raises for an unknown user or a closed folder
import os
import re
from collections.abc import Callable
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import msgspec

from draftmesh.model.checkpoint.files import damaged
from draftmesh.model.checkpoint.gguf.header import Header
from draftmesh.runtime.textfile import read_text

# A user's own, and that of Ollama's service on Linux.
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")
_NAME = re.compile(r"(?:(\w[\w.-]*)/)?(\w[\w.-]*):(\w[\w.-]*)")
_MODEL_LAYER = "application/vnd.ollama.image.model"

_ARCHITECTURES = {"gptoss": "gpt-oss", "olmo3": "olmo2", "qwen25vl": "qwen2vl"}
_ENCODERS = ("v.", "a.", "mm.", "model.vision_tower.")
_ENCODERS_KEYS = (
    *(".mm.tokens_per_image", ".image_token_id", ".vision_start_token_id", ".vision_end_token_id"),
    ".rope.mrope_interleaved",  # which the architecture says
)
# Ollama's, and llama.cpp's.
_KEYS = {
    ".rope.global.freq_base": ".rope.freq_base",
    ".rope.local.freq_base": ".rope.freq_base_swa",
    ".rope.mrope_section": ".rope.dimension_sections",
    ".mrope_sections": ".rope.dimension_sections",
    ".norm_top_k_prob": ".expert_weights_norm",
    ".rope.scaling.beta_fast": ".rope.scaling.yarn_beta_fast",
    ".rope.scaling.beta_slow": ".rope.scaling.yarn_beta_slow",
    ".rope.scaling.extrapolation_factor": ".rope.scaling.yarn_ext_factor",
}
_IN_LAYER = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
    "ssm_dt": "ssm_dt.bias",
}
_QWEN_MTP = {
    "fc.": "nextn.eh_proj.",
    "pre_fc_norm_embedding.": "nextn.enorm.",
    "pre_fc_norm_hidden.": "nextn.hnorm.",
    "norm.": "nextn.shared_head_norm.",
    "layers.0.": "",
}
_PRE, _TOKENS = "tokenizer.ggml.pre", "tokenizer.ggml.tokens"
_GEMMA3_EPS, _GEMMA3_STRETCHED_LENGTH = ".attention.layer_norm_rms_epsilon", 131072
_LLAMA3_END = 128009


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str
    digest: str


class _Manifest(msgspec.Struct):
    layers: list[_Layer]


def find_blob(model: str) -> Path | None:
    """The file of a model that `ollama list` shows as NAME:TAG."""
    if not (name := _NAME.fullmatch(model)):
        return None
    given = os.environ.get("OLLAMA_MODELS")
    for store in (Path(os.path.expanduser(each)) for each in ([given] if given else _STORES)):
        path = store / "manifests/registry.ollama.ai" / (name[1] or "library") / name[2] / name[3]
        if not os.path.isfile(path):
            continue
        try:
            layers = msgspec.json.decode(read_text(path), type=_Manifest).layers
        except msgspec.DecodeError as error:
            raise damaged(path, error) from None
        for layer in layers:
            if layer.media_type == _MODEL_LAYER:
                return store.absolute() / "blobs" / layer.digest.replace(":", "-")
    return None


def translate(header: Header) -> None:
    """Leaves any other file as it is."""
    stored = header.architecture
    header.rename_architecture(_ARCHITECTURES.get(stored, stored))
    if stored in _FAMILIES:
        _FAMILIES[stored](header)
    for key in _ENCODERS_KEYS:
        header.pop(key)
    for theirs, ours in _KEYS.items():
        if header.has(theirs):
            _default(header, ours, header.pop(theirs))
    header.tensors = {
        re.sub(r"(blk\.\d+\.)(.+)", lambda m: m[1] + _IN_LAYER.get(m[2], m[2]), name): tensor
        for name, tensor in header.tensors.items()
        if not name.startswith(_ENCODERS)
    }


def _default(header: Header, key: str, value: object) -> None:
    if not header.has(key):
        header.put(key, value)


def _default_template(header: Header, settings: str = "") -> None:
    """Ollama keeps these models' templates in its own code, or in Go's syntax."""
    path = files(__package__) / "templates" / f"{header.architecture}.jinja"
    _default(header, "tokenizer.chat_template", settings + path.read_text("utf-8"))


def _gemma3(header: Header) -> None:
    marks = (".mm.tokens_per_image", ".rope.local.freq_base", "tokenizer.ggml.add_padding_token")
    if header.has(_GEMMA3_EPS) and not any(map(header.has, marks)):
        return
    _default(header, _GEMMA3_EPS, 1e-6)
    _default(header, "tokenizer.ggml.add_space_prefix", False)
    _default_template(header)
    if header.get(".context_length") >= _GEMMA3_STRETCHED_LENGTH:  # all but the 1B model
        _default(header, ".rope.scaling.type", "linear")
        _default(header, ".rope.scaling.factor", 8.0)
    # The list may go on with an image's token, which has no embedding.
    header.put(_TOKENS, header.get(_TOKENS)[: header.tensors["token_embd.weight"].rows])


def _gemma4(header: Header) -> None:
    if header.get("tokenizer.ggml.model") == "llama":
        header.put("tokenizer.ggml.model", "gemma4")
        small = "per_layer_token_embd.weight" in header.tensors
        _default_template(header, f"{{%- set skips_thought = {not small} -%}}\n")


def _gpt_oss(header: Header) -> None:
    _default(header, ".rope.scaling.type", "yarn")
    header.put(_PRE, "gpt-4o")
    _default_template(header)


def _llama(header: Header) -> None:
    """Llama 3's first files name no pre-tokenizer."""
    unnamed = header.get(_PRE, "default") == "default"
    if unnamed and header.get(_TOKENS, [])[_LLAMA3_END:][:1] == ["<|eot_id|>"]:
        header.put(_PRE, "llama-bpe")


def _qwen_hybrid(header: Header) -> None:
    if isinstance(kv_heads := header.get(".attention.head_count_kv"), list):
        header.put(".attention.head_count_kv", max(kv_heads))  # recurrent layers have 0
    if not header.get(".feed_forward_length", None):
        header.pop(".feed_forward_length")
    mtp = {n[4:]: header.tensors.pop(n) for n in list(header.tensors) if n.startswith("mtp.")}
    if "fc.weight" not in mtp or header.has(".nextn_predict_layers"):
        return
    layers = header.get(".block_count")
    header.put(".block_count", layers + 1)
    header.put(".nextn_predict_layers", 1)
    for name, tensor in mtp.items():
        for theirs, ours in _QWEN_MTP.items():
            if name.startswith(theirs):
                own = f"blk.{layers}.{ours}{name.removeprefix(theirs)}"
                header.tensors[own] = replace(tensor, converted=False)


# By the architecture as the file names it.
_FAMILIES: dict[str, Callable[[Header], None]] = {
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gptoss": _gpt_oss,
    "llama": _llama,
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next"), _qwen_hybrid),
}
