"""The parts of a completion that its request decides. A stream's chunks have the same shape."""

from typing import Annotated, Any

from msgspec import Meta, Struct

Seed = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class Function(Struct):
    name: str | None = None
    arguments: str | None = None


class ToolCall(Struct):
    function: Function
    index: int | None = None  # only in a stream


class Message(Struct):
    role: str | None = None
    content: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Function | None = None


class PromptFields(Struct):
    """A text completion has them in each choice, and a chat completion beside its choices."""

    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[Any] | None = None


class Choice(PromptFields):
    index: int = 0
    seed: Seed | None = None
    text: str | None = None
    message: Message | None = None
    delta: Message | None = None
    token_ids: list[int] | None = None
    logprobs: dict[str, list[Any] | None] | None = None
    finish_reason: str | None = None
    stop_reason: str | int | None = None


class TokenDetails(Struct):
    reasoning_tokens: int | None = None


class Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    completion_tokens_details: TokenDetails | None = None

    def counts(self) -> dict[str, int]:
        details = self.completion_tokens_details or TokenDetails()
        counts = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.total_tokens,
            "reasoning_tokens": details.reasoning_tokens,
        }
        return {name: count for name, count in counts.items() if count is not None}


class Reply(PromptFields):
    choices: list[Choice] | None = None
    system_fingerprint: str | None = None
    usage: Usage | None = None
    error: Any = None
