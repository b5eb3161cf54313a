"""From native responses to a message and its events."""

import secrets

from pydantic_core import to_json

from draftmesh.v1.common_pb2 import FinishReason
from draftmesh.v1.gateway_pb2 import GenerateResponse, ToolCall, Usage
from gateway.errors import RequestError
from gateway.frontends.anthropic import signatures
from gateway.frontends.anthropic.errors import error_body
from gateway.frontends.anthropic.requests import Wanted
from gateway.frontends.blocks import BlockWriter, Kind, named_event, with_raw
from gateway.frontends.bodies import Json


def _usage(usage: Usage) -> Json:
    """In this API the three input counts add up to the prompt."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def _block(kind: Kind, text: str, signature: str = "") -> Json:
    if kind == "text":
        return {"type": "text", "text": text}
    return {"type": "thinking", "thinking": text, "signature": signature}


def _tool_use(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name}


def _without_answer(only: GenerateResponse) -> GenerateResponse:
    """For an answer of one token that nobody asked for."""
    usage = Usage(prompt_tokens=only.usage.prompt_tokens, cached_tokens=only.usage.cached_tokens)
    reason = FinishReason.FINISH_REASON_LENGTH
    return GenerateResponse(seed=only.seed, finish_reason=reason, usage=usage, running_usage=usage)


class MessageWriter(BlockWriter):
    shows_cut_calls = False  # a block's input must be an object, and nothing marks it as unfinished

    def __init__(self, wanted: Wanted, model: str) -> None:
        super().__init__(wanted.stream, wanted.unfailing_tools)
        self._wanted = wanted
        self._content: list[bytes] = []  # the finished blocks, as JSON
        self._called = False
        self.head: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def keep_alive(self) -> bytes:
        return named_event("ping", b'{"type":"ping"}')

    def add(self, response: GenerateResponse) -> None:
        if self._wanted.max_tokens == 0:
            response = _without_answer(response)
        if response.HasField("seed"):  # the cached tokens are known only with the first token
            self.head |= {"seed": response.seed, "usage": _usage(response.running_usage)}
            self._emit("message_start", message=self.head | {"content": []})
        super().add(response)

    def error_events(self, error: RequestError) -> bytes:
        return named_event("error", to_json(error_body(error)))

    def body(self) -> bytes:
        return with_raw(self.head, "content", b"[%b]" % b",".join(self._content))

    def _emit(self, name: str, **fields: object) -> None:
        if self.streams:
            self._unsent.append(named_event(name, to_json({"type": name} | fields)))

    def _emit_delta(self, kind: str, **fields: str) -> None:
        self._emit("content_block_delta", index=len(self._content), delta={"type": kind} | fields)

    def _start_block(self, empty: Json) -> None:
        self._emit("content_block_start", index=len(self._content), content_block=empty)

    def _stop_block(self, block: bytes) -> None:
        self._emit("content_block_stop", index=len(self._content))
        self._content.append(block)

    def _begin(self, kind: Kind) -> None:
        self._start_block(_block(kind, ""))

    def _delta(self, kind: Kind, text: str) -> None:
        if kind == "text":
            self._emit_delta("text_delta", text=text)
        elif self._wanted.shows_thinking:
            self._emit_delta("thinking_delta", thinking=text)

    def _end(self, kind: Kind, text: str, cut: bool) -> None:
        signature = ""
        if kind == "reasoning":
            text, hidden = (text, "") if self._wanted.shows_thinking else ("", text)
            signature = signatures.sign(hidden)
            self._emit_delta("signature_delta", signature=signature)
        self._stop_block(to_json(_block(kind, text, signature)))

    def _begin_call(self, call: ToolCall) -> None:
        self._start_block(_tool_use(call) | {"input": {}})

    def _call_delta(self, name: str, arguments: str) -> None:
        self._emit_delta("input_json_delta", partial_json=arguments)

    def _end_call(self, call: ToolCall, cut: bool) -> None:
        self._called = not cut
        self._stop_block(
            with_raw(_tool_use(call), "input", b"{}" if cut else call.arguments.encode())
        )

    def _finish(self, last: GenerateResponse) -> None:
        reason = self._stop_reason(last)
        sequence = last.stop_string if reason == "stop_sequence" else None
        ending, usage = {"stop_reason": reason, "stop_sequence": sequence}, _usage(last.usage)
        self.head |= ending | {"usage": usage}
        self._emit("message_delta", delta=ending, usage=usage)
        self._emit("message_stop")

    def _stop_reason(self, last: GenerateResponse) -> str:
        if last.finish_reason == FinishReason.FINISH_REASON_LENGTH:
            lowered = last.usage.completion_tokens < (self._wanted.max_tokens or 0)
            return "model_context_window_exceeded" if lowered else "max_tokens"
        if self._called:
            return "tool_use"
        return "stop_sequence" if last.stop_string else "end_turn"
