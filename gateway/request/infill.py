"""Fill in the middle: the prompt for an answer that goes between a prompt and its `suffix`."""

from tokenizers import Tokenizer

from draftmesh.v1.gateway_pb2 import GenerateRequest
from gateway.errors import invalid

# The tokens that go before the prefix, before the suffix and before the answer.
_MARKERS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001 - DeepSeek
]


def fill_in_the_middle(request: GenerateRequest, tokenizer: Tokenizer) -> None:
    """Writes the request's suffix into its prompt."""
    if not request.HasField("prompt"):
        raise invalid("suffix", "needs a prompt that is text")
    for markers in _MARKERS:
        if None not in map(tokenizer.token_to_id, markers):
            before, between, after = markers
            request.prompt = before + request.prompt + between + request.suffix + after
            return
    raise invalid("suffix", "this model has no fill-in-the-middle tokens")
