"""Model families. Each reads its config.json into a ModelConfig; see docs/adding-a-model.md."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from draftmesh.errors import DraftmeshError
from draftmesh.model.families import (
    deepseek,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    llama,
    minimax,
    mistral,
    mixtral,
    nemotron_h,
    olmo,
    phi3,
    qwen,
    qwen3_5,
    qwen_vl,
    smollm3,
    sparse_mla,
)
from draftmesh.model.families.fields import Fields
from draftmesh.model.families.unused import require_all_read
from draftmesh.model.spec import ModelConfig

# By `model_type`: the name in `architectures`, and what reads the config.
FAMILIES: dict[str, tuple[str, Callable[[Fields], ModelConfig]]] = {
    "deepseek_v2": ("DeepseekV2ForCausalLM", deepseek.v2),
    "deepseek_v3": ("DeepseekV3ForCausalLM", deepseek.v3),
    "deepseek_v32": ("DeepseekV32ForCausalLM", sparse_mla.deepseek_v32),
    "gemma3_text": ("Gemma3ForCausalLM", gemma3.gemma3),
    "gemma4_text": ("Gemma4ForCausalLM", gemma4.gemma4),
    "gemma4_unified_text": ("Gemma4UnifiedForCausalLM", gemma4.unified),
    "glm4_moe": ("Glm4MoeForCausalLM", glm4_moe.glm4_moe),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", glm4_moe.lite),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", sparse_mla.glm5),
    "gpt_oss": ("GptOssForCausalLM", gpt_oss.gpt_oss),
    "granite": ("GraniteForCausalLM", granite.granite),
    "granitemoe": ("GraniteMoeForCausalLM", granite.granite_moe),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", granite.hybrid),
    "llama": ("LlamaForCausalLM", llama.llama),
    "minimax_m2": ("MiniMaxM2ForCausalLM", minimax.m2),
    "ministral3": ("Ministral3ForCausalLM", mistral.ministral3),
    "mistral": ("MistralForCausalLM", mistral.mistral),
    "mixtral": ("MixtralForCausalLM", mixtral.mixtral),
    "nemotron_h": ("NemotronHForCausalLM", nemotron_h.nemotron_h),
    "olmo2": ("Olmo2ForCausalLM", olmo.olmo2),
    "olmo3": ("Olmo3ForCausalLM", olmo.olmo3),
    "phi3": ("Phi3ForCausalLM", phi3.phi3),
    "qwen2": ("Qwen2ForCausalLM", qwen.qwen2),
    "qwen2_5_vl_text": ("Qwen2_5_VLTextModel", qwen_vl.qwen2_5),
    "qwen3": ("Qwen3ForCausalLM", qwen.qwen3),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", qwen3_5.moe),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", qwen3_5.dense),
    "qwen3_moe": ("Qwen3MoeForCausalLM", qwen.qwen3_moe),
    "qwen3_next": ("Qwen3NextForCausalLM", qwen3_5.qwen3_next),
    "qwen3_vl_moe_text": ("Qwen3VLMoeTextModel", qwen_vl.qwen3_moe),
    "qwen3_vl_text": ("Qwen3VLTextModel", qwen_vl.qwen3),
    "smollm3": ("SmolLM3ForCausalLM", smollm3.smollm3),
}


def parse_config(
    raw: dict[str, Any], model: str, stored_keys: Mapping[str, str] | None = None
) -> ModelConfig:
    fields = Fields(raw, model, stored_keys or {})
    config = read_family(fields)
    fields.require(is_causal=True)
    require_all_read(fields)
    return config


def read_family(fields: Fields) -> ModelConfig:
    if (name := fields.architecture()) is None:
        raise fields.invalid("it names no architecture")
    for model_type, (architecture, read) in FAMILIES.items():
        if name in (model_type, architecture):
            return read(fields)
    if head := re.search("eagle3|dflash|dspark|gemma4.*(assistant)", str(name).lower()):
        raise DraftmeshError(
            f"{fields.model} is a draft head; serve the model that it was made for, "
            f"with --drafter {head[1] or head[0]}:{fields.model}"
        )
    raise DraftmeshError(
        f"{fields.model} has the unsupported architecture {name}; "
        f"use a Llama, or any model_type of {', '.join(FAMILIES)}"
    )
