"""Refuses a checkpoint with a tensor that nothing would read, before any weight is loaded."""

import torch

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.dflash import MASK_EMBEDDING
from draftmesh.model.checkpoint.heads import HeadConfig, MtpNames
from draftmesh.model.checkpoint.unused import (
    layer_names,
    model_names,
    unaccounted,
    unused,
)
from draftmesh.model.spec import ModelConfig
from draftmesh.model.spec_parts import EMBEDDINGS, OUTPUT, tensor_names
from draftmesh.model.weights.reader import Weights


def require_model_used(weights: Weights, config: ModelConfig) -> None:
    if config.tied_embeddings and not _is_copy(weights):
        raise DraftmeshError(
            f"{weights.model} has an {OUTPUT}.weight that differs from its embeddings, and would "
            "not be used; set tie_word_embeddings to false with --hf-overrides"
        )
    _require(weights, model_names(config, weights))


def require_head_used(weights: Weights, config: HeadConfig) -> None:
    """For a head in a folder of its own. Any may have copies of its target's tokens' matrices."""
    modules, names = ["embed_tokens", "lm_head", "fc", "norm"], config.names
    used = {"d2t"} | layer_names(config.block, "layers")
    if config.kind == "mtp":
        if names != MtpNames.in_layer(0):  # a GGUF file's, which may have the model around it
            return
        modules = [names.token_norm, names.state_norm, names.join, names.last_norm]
        used = layer_names(config.block, "model.layers")
    elif config.assistant:
        modules = [EMBEDDINGS, OUTPUT, "model.norm"]
        used = {*layer_names(config.block, "model.layers"), *tensor_names(config.assistant)}
    elif config.dflash:
        in_layer = ["input_layernorm.weight", *tensor_names(config.dflash.convolutions)]
        used |= {f"layers.{n}.{name}" for n in range(len(config.block.layers)) for name in in_layer}
        # DFlash 2's codebooks are published without `.weight`.
        correction = [*tensor_names(config.dflash.correction)]
        used |= {*correction, *(name.removesuffix(".weight") for name in correction)}
        # The grower has its own estimate of what DSpark's confidence head predicts.
        used |= {name for name in weights if name.startswith("confidence_head.")}
        used.add(MASK_EMBEDDING)
        modules.append("hidden_norm")
    else:
        modules += ["layers.0.input_layernorm", "layers.0.hidden_norm", *config.tap_norms]
    used |= {f"{module}.weight" for module in modules}
    _require(weights, used | {name.replace("layers.0.", "midlayer.") for name in used})


def _require(weights: Weights, used: set[str]) -> None:
    for name in unused(weights, used, weights.method):
        # AutoGPTQ gives every layer a bias, of zeros if it had none.
        if not name.endswith(".bias") or weights.stored(name).any():
            raise unaccounted(weights.model, name)


def _is_copy(weights: Weights) -> bool:
    """Whether the output layer, if there is one in floats, has the embeddings' values."""
    names = (f"{EMBEDDINGS}.weight", f"{OUTPUT}.weight")
    both = [weights.stored(name) for name in names if name in weights]
    floats = [each.bfloat16() for each in both if each.element_size() > 1]
    return len(floats) < 2 or torch.equal(*floats)
