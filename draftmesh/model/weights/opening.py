"""Chooses the reader for a checkpoint's weights."""

from pathlib import Path

import torch
from torch import Tensor

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.dflash import MASK_EMBEDDING
from draftmesh.model.checkpoint.files import Files, damaged
from draftmesh.model.checkpoint.gguf import GgufFiles
from draftmesh.model.checkpoint.heads import HeadCheckpoint
from draftmesh.model.spec import NumberFormats
from draftmesh.model.weights.gguf import GgufWeights
from draftmesh.model.weights.interleaved import InterleavedWeights, interleaves_experts
from draftmesh.model.weights.quantized import QuantizedWeights
from draftmesh.model.weights.reader import HeldWeights, Weights


def open_weights(files: Files, config: NumberFormats) -> Weights:
    if isinstance(files, GgufFiles):
        return GgufWeights(files)
    if interleaves_experts(files):
        return InterleavedWeights(files)
    if config.storage:
        return QuantizedWeights(files, config.storage)
    weights = Weights(files)
    if any(name.endswith((".qweight", ".weight_packed")) for name in weights):
        raise DraftmeshError(
            f"{files.model} holds packed weights but its config.json has no quantization_config; "
            "add one, with the quant_method (awq, gptq or compressed-tensors) and its settings"
        )
    return weights


def head_weights(head: HeadCheckpoint) -> Weights:
    if path := head.pickled():
        weights: Weights = HeldWeights(head.files.model, _unpickled(path))
    else:
        weights = open_weights(head.files, head.config.block)
    if path := head.mask_file():
        if (mask := _unpickled(path).get("embedding")) is None:
            raise damaged(path, "it has no embedding")
        weights.include(MASK_EMBEDDING, mask.flatten())
    return weights


def _unpickled(path: Path) -> dict[str, Tensor]:
    try:  # torch's restricted unpickler builds nothing but tensors and plain data
        loaded = torch.load(path, "cpu", weights_only=True).items()
    except Exception:  # of many kinds, some with advice to lift the restriction
        raise damaged(path, "it is not a file of named tensors alone") from None
    return {name: each for name, each in loaded if torch.is_tensor(each)}
