"""Finds the text model in a checkpoint that also has image or audio encoders."""

import re
from typing import Any

from draftmesh.model.families.fields import Fields

# By the wrapper's `model_type`: its name in `architectures`, and its text model's `model_type`,
# or None where the text model names its own.
WRAPPERS = {
    "gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text"),
    "gemma4": ("Gemma4ForConditionalGeneration", "gemma4_text"),
    "gemma4_unified": ("Gemma4UnifiedForConditionalGeneration", "gemma4_unified_text"),
    "idefics3": ("Idefics3ForConditionalGeneration", "llama"),
    "kimi_k25": ("KimiK25ForConditionalGeneration", "deepseek_v3"),
    "mistral3": ("Mistral3ForConditionalGeneration", None),
    "qwen2_5_vl": ("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl_text"),
    "qwen2_vl": ("Qwen2VLForConditionalGeneration", "qwen2_5_vl_text"),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe_text"),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", "qwen3_vl_text"),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe_text"),
    "smolvlm": ("SmolVLMForConditionalGeneration", "llama"),
}
# Where the wrapper gives one of these, it holds for the text model too.
_INHERITED = ("dtype", "torch_dtype", "eos_token_id", "quantization_config", "tie_word_embeddings")
# From a tensor's stored name to the one that a Llama has for it, in this order.
_RENAMED = [
    (re.compile(pattern), name)
    for pattern, name in (
        (r"^language_model\.|(?<=^model\.)language_model\.", ""),
        (r"^model\.text_model\.", "model."),
        (r"^model\.blocks\.", "model.layers."),  # Kimi K2.5, as transformers saves it
        (r"^backbone\.", "model."),  # Nemotron-H, as are the next two
        (r"^model\.embeddings\.weight", "model.embed_tokens.weight"),
        (r"^model\.norm_f\.", "model.norm."),
    )
]
_ENCODER = re.compile(
    r"(model\.)?((vision|audio)_\w+|embed_(vision|audio)|(multi_modal|mm)_projector|visual|connector)\."
)


def wrapper_type(fields: Fields) -> str | None:
    # Kimi's own code and transformers spell its class differently.
    name = str(fields.architecture()).replace("Kimi_", "Kimi")
    return next((kind for kind, (full, _) in WRAPPERS.items() if name in (kind, full)), None)


def text_config(raw: dict[str, Any], model: str) -> dict[str, Any]:
    """The config.json that the text model would have alone. Any other config stays as it is."""
    fields = Fields(raw, model)
    if (wrapper := wrapper_type(fields)) is None:
        return raw
    inherited = {key: raw[key] for key in _INHERITED if raw.get(key) is not None}
    text: dict[str, Any] = fields.get("text_config", dict, raw)  # Qwen2-VL's is flat
    own = WRAPPERS[wrapper][1] or text.get("model_type")
    return text | inherited | {"model_type": own, "architectures": []}


def text_name(tensor: str) -> str:
    """The name that a tensor would have in the text model alone."""
    for pattern, name in _RENAMED:
        tensor = pattern.sub(name, tensor)
    return tensor


def is_encoders(name: str) -> bool:
    """Whether a tensor or a module takes no part in a pass over text."""
    return bool(_ENCODER.match(name))
