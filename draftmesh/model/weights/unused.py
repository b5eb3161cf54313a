"""Refuses a checkpoint with a tensor that nothing would read, before any weight is loaded."""

import re
from collections.abc import Iterator
from dataclasses import is_dataclass

import torch

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.heads import HeadConfig
from draftmesh.model.families.multimodal import is_encoders
from draftmesh.model.spec import ExpertsSpec, LinearSpec, ModelConfig, NormSpec
from draftmesh.model.weights.reader import Weights

# By the reason.
_HARMLESS = {
    "rope's tables follow from the config": r".*rotary_emb.*\.(.*inv_freq|(cos|sin)_cached)",
    "we choose the scales of activations and of an fp8 cache": (
        r".*\.(input|output|activation|q|k|v|kv|prob)_(scale|zero_point)"
    ),
    "it repeats the config": r".*\.weight_shape",
    "only training reads it": r"(v_head|value_head|verifier_\w+)\..*|t2d|.*\._extra_state",
    "an MTP layer cannot change a token": r"(model\.)?mtp[._].*",
}
_IS_HARMLESS = re.compile("|".join(_HARMLESS.values()))
_EMBEDDINGS, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


def require_model_used(weights: Weights, config: ModelConfig) -> None:
    used = {_EMBEDDINGS, _OUTPUT, *_names((config.last_norm, config.per_layer))}
    used |= _layers(config, "model.layers")
    if config.tied_embeddings and not _is_copy(weights):
        raise DraftmeshError(
            f"{weights.model} has an {_OUTPUT} that differs from its embeddings, and would not be "
            "used; set tie_word_embeddings to false in its config.json"
        )
    # DeepSeek's MTP layers are numbered on from the model's own.
    mtp = tuple(n.removesuffix("enorm.weight") for n in weights if n.endswith(".enorm.weight"))
    _require(weights, used | {n for n in weights if n.startswith(mtp) or is_encoders(n)})


def require_head_used(weights: Weights, config: HeadConfig) -> None:
    """For a head in a folder of its own. Any may have copies of its target's tokens' matrices."""
    modules, names = ["embed_tokens", "lm_head", "fc", "norm"], config.names
    used = {"d2t"} | _layers(config.block, "layers")
    if config.kind == "mtp":
        modules = [names.token_norm, names.state_norm, names.join, names.last_norm]
        used = _layers(config.block, "model.layers")
    elif config.dflash:
        modules += [f"layers.{n}.input_layernorm" for n in range(len(config.block.layers))]
        modules.append("hidden_norm")
    else:
        modules += ["layers.0.input_layernorm", "layers.0.hidden_norm", *config.tap_norms]
    used |= {f"{module}.weight" for module in modules}
    _require(weights, used | {name.replace("layers.0.", "midlayer.") for name in used})


def _require(weights: Weights, used: set[str]) -> None:
    for name in weights:
        if weights.read_as(name) in used or name in used or _IS_HARMLESS.fullmatch(name):
            continue
        # AutoGPTQ gives every layer a bias, of zeros if it had none.
        if not name.endswith(".bias") or weights.stored(name).any():
            raise DraftmeshError(
                f"{weights.model} has the tensor {name}, which its config does not account for; "
                "correct the config if it was edited, or use another model"
            )


def _is_copy(weights: Weights) -> bool:
    """Whether the output layer, if there is one in floats, has the embeddings' values."""
    both = [weights.stored(name) for name in (_EMBEDDINGS, _OUTPUT) if name in weights]
    floats = [each.bfloat16() for each in both if each.element_size() > 1]
    return len(floats) < 2 or torch.equal(*floats)


def _layers(config: ModelConfig, prefix: str) -> set[str]:
    layers = enumerate(config.layers)
    return {f"{prefix}.{number}.{name}" for number, layer in layers for name in _names(layer)}


def _names(spec: object) -> Iterator[str]:
    """Of the tensors that a spec and its parts name."""
    match spec:
        case str():
            yield spec
        case LinearSpec(name, bias=True):
            yield from (f"{name}.weight", f"{name}.bias")
        case LinearSpec(name) | NormSpec(name):
            yield f"{name}.weight"
        case ExpertsSpec():
            names = _names(tuple(vars(spec).values()))
            yield from (name.format(number) for name in names for number in range(spec.count))
        case tuple():
            yield from (name for part in spec for name in _names(part))
        case _ if is_dataclass(spec):
            yield from _names(tuple(vars(spec).values()))
