"""What a GGUF file says of its pooling, for the config.json that it stands for."""

from typing import Any

from gguf import PoolingType

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.gguf.header import Header

POOLING_KEY = "gguf_pooling"
_MODES = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "lasttoken"}


def pooling(header: Header) -> dict[str, Any]:
    """Empty for a model that generates."""
    kind = header.get(".pooling_type", PoolingType.NONE)
    labels = header.get(".classifier.output_labels", None)
    if "cls.output.weight" not in header.tensors:
        labels = None
    elif not labels:
        labels = [""] * header.tensors["cls.output.weight"].rows
    if not labels and kind not in (PoolingType.NONE, *_MODES):
        raise DraftmeshError(
            f"{header.path} has the pooling type {kind} and no layer to score with; "
            "convert it again, or use the safetensors checkpoint"
        )
    is_bert = header.architecture == "bert"  # whose tokenizer adds its own tokens
    if not (labels or kind or is_bert):
        return {}
    adds_end = not is_bert and header.get("tokenizer.ggml.add_eos_token", False)
    return {
        POOLING_KEY: {
            "mode": _MODES.get(kind),
            "labels": labels,
            "end_token": header.get("tokenizer.ggml.eos_token_id") if adds_end else None,
            "template": header.get("tokenizer.chat_template.rerank", None),
        }
    }
