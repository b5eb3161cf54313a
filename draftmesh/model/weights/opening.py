"""Chooses the reader for a checkpoint's weights."""

import torch

from draftmesh.errors import DraftmeshError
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
    if not (path := head.pickled()):
        return open_weights(head.files, head.config.block)
    try:  # torch's restricted unpickler builds nothing but tensors and plain data
        loaded = torch.load(path, "cpu", weights_only=True).items()
    except Exception:  # of many kinds, some with advice to lift the restriction
        raise damaged(path, "it is not a file of named tensors alone") from None
    return HeldWeights(head.files.model, {name: t for name, t in loaded if torch.is_tensor(t)})
