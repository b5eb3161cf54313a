"""Refuses the settings of a config.json that would change the computation, and were not read."""

import re
from collections.abc import Iterator
from typing import Any

from draftmesh.model.families.fields import Fields

# Fine-tunes add keys of their tools freely, so only a name with one of these words counts.
_COMPUTATION = re.compile(
    r"attn|attention|rope|rotary|alibi|position_embedding_type|window|layer_types|causal|sink"
    r"|softcap|clip|clamp|scal(e|ar|ing)|multiplier|_temperature|logit|norm|residual"
    r"|activation|_act$|swiglu|rout|topk|scoring|^n_group|hadamard|rotat"
)
# Those that change nothing all the same, by the reason.
_HARMLESS = {
    "only training reads it": r".*(dropout|pdrop|loss|jitter|grad|checkpoint).*",
    "it chooses what transformers returns, or its kernels": (
        r"_.*|output_(attentions|router_logits)|.*(implementation|flash|fp32|fused).*"
    ),
    "the tensors say the same": (
        r".*bias|.*_heads|use_qk_norm|(num|n)_routed_experts|topk_method|mtp_.*"
    ),
    "it is for images or audio": r"(mm|image|video|vision|audio)_.*|.*mrope.*",
    "it is for a LayerNorm, and all norms are RMS norms": r"layer_norm_eps(ilon)?",
    "it only qualifies sliding_window": r"use_sliding_window|max_window_layers",
    "it says how a rope was trained": r"rope_.*\.finetuned",
    "transformers reads it for Gemma 3 alone": r"rope_local_base_freq",
}
_IS_HARMLESS = re.compile("|".join(_HARMLESS.values()))
_ROPES = ("rope_parameters", "rope_scaling")
_NESTED = (*_ROPES, "dflash_config", "eagle_config", "transformer_layer_config")
# What every family does where its config says nothing.
_PLAIN = ("full_attention", "rope", "rmsnorm", "silu", "swiglu")


def require_all_read(fields: Fields) -> None:
    for key, value in _unread(fields.values, fields.read):
        if changes_computation(key, value):
            raise fields.unsupported(key, value)


def changes_computation(key: str, value: object) -> bool:
    return bool(_COMPUTATION.search(key)) and not (_IS_HARMLESS.fullmatch(key) or _is_off(value))


def _unread(values: dict[str, Any], read: set[str], path: str = "") -> Iterator[tuple[str, Any]]:
    """A rope's keys have its path, so that all of them count as part of the computation."""
    for key, value in values.items():
        if isinstance(value, dict) and (path or (key in _NESTED and key in read)):
            yield from _unread(value, read, f"{path}{key}." if path or key in _ROPES else "")
        elif key not in read:
            yield path + key, value


def _is_off(value: object) -> bool:
    """Also a factor of 1, and a list that has every layer be plain."""
    if isinstance(value, list):
        return all(each in _PLAIN for each in value)
    return not value or value in _PLAIN or (value == 1 and value is not True)
