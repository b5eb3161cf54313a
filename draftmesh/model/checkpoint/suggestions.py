"""Draft models for the families that have a small member."""

from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary

# Each with its bytes in bfloat16, and tokens by which its vocabulary is known.
_SMALL_MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": (0.27e9, {1: "<|im_start|>", 3: "<repo_name>"}),
    "meta-llama/Llama-3.2-1B-Instruct": (2.5e9, {128004: "<|finetune_right_pad_id|>"}),
    "Qwen/Qwen3-0.6B": (1.2e9, {151644: "<|im_start|>", 151667: "<think>"}),
    "Qwen/Qwen2.5-0.5B-Instruct": (1.0e9, {151644: "<|im_start|>", 151657: "<tool_call>"}),
}
_LEAST_RATIO = 5  # of the target's size to the draft model's


def suggest_draft_model(target: Checkpoint, vocabulary: Vocabulary) -> str | None:
    for name, (size, tokens) in _SMALL_MODELS.items():
        if all(
            vocabulary.tokenizer.id_to_token(number) == token for number, token in tokens.items()
        ):
            return name if target.config.weight_bytes("bfloat16") >= _LEAST_RATIO * size else None
    return None
