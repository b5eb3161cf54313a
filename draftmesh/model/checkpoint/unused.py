"""Tells from their names alone which tensors nothing would read."""

import re
from collections.abc import Collection, Iterable, Iterator

from draftmesh.errors import DraftmeshError
from draftmesh.model.families.multimodal import is_encoders
from draftmesh.model.pooling_spec import EncoderConfig
from draftmesh.model.spec import ModelConfig
from draftmesh.model.spec_parts import EMBEDDINGS, OUTPUT, tensor_names

# By the reason.
_HARMLESS = {
    "rope's tables follow from the config": r".*rotary_emb.*\.(.*inv_freq|(cos|sin)_cached)",
    "we choose the scales of activations and of an fp8 cache": (
        r".*(\.(output|q|k|v|kv|prob)|[._](input|input_global|activation))_(scale|zero_point)"
    ),
    "it repeats the config": r".*(\.weight|_proj)_shape",
    "only training reads it": r"(v_head|value_head|verifier_\w+)\..*|t2d|.*\._extra_state",
    "an MTP layer cannot change a token": r"(model\.)?mtp[._].*",
}
_IS_HARMLESS = re.compile("|".join(_HARMLESS.values()))
# The tensors that stand for a layer's weight, by the method of storage.
_PARTS = {
    "awq": "qweight|qzeros|scales",
    "compressed-tensors": "weight_(packed|scale|zero_point|g_idx|global_scale)",
    "fp8": "weight_scale(_inv)?",
    "modelopt": "weight_scale(_2)?",
    **dict.fromkeys(("gptq", "gptq_v2"), "qweight|qzeros|scales|g_idx"),
}
_STACK = re.compile(r"(.*\.experts)\.((?:gate_)?up_proj|down_proj)(?:([._])(\w+))?")
_GPT_OSS_PARTS = re.compile(r"(?<=_proj)_(bias|blocks|scales)$")


def split_stack(name: str) -> tuple[str, str, str] | None:
    """For a tensor that stacks a layer's experts: their module, their matrix, and its part."""
    if not (stack := _STACK.fullmatch(name)):
        return None
    experts, matrix, mark, part = stack.groups()
    return experts, matrix, {None: "weight", ".": part, "_": f"weight_{part}"}[mark]


def _read_as(name: str, method: str) -> str:
    """The weight that a stored tensor is a part of. For a stack, its first expert's."""
    if stack := split_stack(_GPT_OSS_PARTS.sub("", name)):
        name = f"{stack[0]}.0.{stack[1].removeprefix('gate_')}.{stack[2]}"
    layer, _, part = name.rpartition(".")
    return f"{layer}.weight" if re.fullmatch(_PARTS.get(method, "weight"), part) else name


def layer_names(config: ModelConfig | EncoderConfig, prefix: str) -> set[str]:
    layers = enumerate(config.layers)
    return {f"{prefix}.{n}.{name}" for n, layer in layers for name in tensor_names(layer)}


def model_names(config: ModelConfig, stored: Iterable[str]) -> set[str]:
    """Those that the model reads, and those of `stored` that belong to its heads and encoders."""
    used = {f"{EMBEDDINGS}.weight", f"{OUTPUT}.weight"}
    used |= {*tensor_names((config.last_norm, config.per_layer))}
    used |= layer_names(config, "model.layers")
    # DeepSeek's MTP layers are numbered on from the model's own.
    mtp = tuple(n.removesuffix("enorm.weight") for n in stored if n.endswith(".enorm.weight"))
    return used | {name for name in stored if name.startswith(mtp) or is_encoders(name)}


def unused(stored: Iterable[str], used: Collection[str], method: str) -> Iterator[str]:
    for name in stored:
        if not (name in used or _read_as(name, method) in used or _IS_HARMLESS.fullmatch(name)):
            yield name


def unaccounted(model: str, name: str) -> DraftmeshError:
    return DraftmeshError(
        f"{model} has the tensor {name}, which its config does not account for; "
        "correct the config if it was edited, or use another model"
    )
