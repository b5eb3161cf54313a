"""From native responses to response bodies. An unstreamed answer is its stream's pieces, joined."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field

from pydantic_core import to_json

from draftmesh.v1.common_pb2 import FinishReason, Logprobs
from draftmesh.v1.gateway_pb2 import GenerateResponse, ToolCall, Usage
from gateway.answer import whole_answers
from gateway.errors import RequestError
from gateway.frontends.bodies import Json
from gateway.frontends.exchange import Writer
from gateway.frontends.openai import logprobs, tools
from gateway.frontends.openai.echo import prompt_text
from gateway.frontends.openai.errors import error_body
from gateway.model_table import ServedModel
from gateway.request.job import Job
from gateway.text.detokenizer import Detokenizer

_DONE = b"data: [DONE]\n\n"
_REASONS = {
    FinishReason.FINISH_REASON_UNSPECIFIED: None,
    FinishReason.FINISH_REASON_STOP: "stop",
    FinishReason.FINISH_REASON_LENGTH: "length",
    FinishReason.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


@dataclass
class Wanted:
    """What a request asks its reply to have."""

    stream: bool
    usage: bool  # in a stream
    token_ids: bool
    sources: bool
    prompt_logprobs: bool
    logprobs: bool
    tokens_as_ids: bool = False  # in logprobs
    custom_tools: set[str] = field(default_factory=set)
    function_call: bool = False  # the deprecated form of tool_calls
    echo: bool = False
    prompts: list[str | None] = field(default_factory=list)  # those that were given as text


def _event(content: object) -> bytes:
    return b"data: " + to_json(content) + b"\n\n"


def _token_counts(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _usage(usage: Usage) -> Json:
    speculation = usage.speculation
    predicted = speculation.accepted_by_source.get("prediction", 0)
    return _token_counts(usage) | {
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": predicted,
            "rejected_prediction_tokens": speculation.drafted_by_source.get("prediction", 0)
            - predicted,
        },
        "speculation": {
            "steps": speculation.steps,
            "drafted": speculation.drafted,
            "accepted": speculation.accepted,
        },
        "handoffs": {
            "outcomes": dict(usage.handoffs.outcomes),
            "moved_blocks": dict(usage.handoffs.moved_blocks),
            "recomputed_tokens": usage.handoffs.recomputed_tokens,
        },
        "failovers": usage.failovers,
    }


def _function_call(piece: ToolCall) -> Json:
    entry: Json = {"function": {"arguments": piece.arguments}}
    if piece.id:
        entry |= {"id": piece.id, "type": "function"}
        entry["function"]["name"] = piece.name
    return entry


class ChoicesWriter(Writer):
    _prompt_in_choice = False  # where the fields about the prompt go; otherwise beside the choices

    def __init__(self, wanted: Wanted, jobs: list[Job], model: ServedModel, head: Json) -> None:
        self.streams = wanted.stream
        self.has_long_start = wanted.prompt_logprobs or wanted.token_ids or bool(wanted.prompts)
        self._wanted = wanted
        self._jobs = jobs
        self._n = jobs[0].opening.sampling.n
        self._spell = logprobs.Spelling(model.token_bytes, wanted.tokens_as_ids)
        self.head = head | {"created": int(time.time()), "model": model.name_for(jobs)}
        if wanted.usage:
            self.head["usage"] = None

    @abstractmethod
    def _content(self, response: GenerateResponse, first: bool) -> Json: ...

    def keep_alive(self) -> bytes:
        return b":\n\n"  # a comment

    def events(self, response: GenerateResponse) -> bytes:
        envelope = dict(self.head)
        envelope["choices"] = [self._choice(response, envelope)]
        if response.HasField("running_usage"):
            envelope["usage"] = _token_counts(response.running_usage)
        if not response.HasField("usage"):
            return _event(envelope)
        last = self.head | {"choices": [], "usage": _usage(response.usage)}
        return _event(envelope) + (_event(last) if self._wanted.usage else b"") + _DONE

    def error_events(self, error: RequestError) -> bytes:
        return _event(error_body(error)) + _DONE

    def whole(self, responses: list[GenerateResponse]) -> Iterator[bytes]:
        """A choice at a time, since with logprobs each can take megabytes."""
        rest = {"usage": _usage(responses[-1].usage)}
        yield to_json(self.head).removesuffix(b"}") + b',"choices":['
        for answer in whole_answers(responses):
            yield b"," * bool(answer.index) + to_json(self._choice(answer, rest))
        yield b"]," + to_json(rest).removeprefix(b"{")

    def _choice(self, response: GenerateResponse, envelope: Json) -> Json:
        first = response.HasField("seed")
        choice: Json = {"index": response.index, "finish_reason": _REASONS[response.finish_reason]}
        choice |= self._content(response, first)
        if response.finish_reason:
            kind = response.WhichOneof("stop_reason")
            choice["stop_reason"] = kind and getattr(response, kind)
        if self._wanted.token_ids:
            choice["token_ids"] = response.token_ids[:]
        if self._wanted.sources:
            choice["source"] = response.source
        if first:
            choice["seed"] = response.seed
            place = choice if self._prompt_in_choice else envelope
            place |= self._prompt_fields(response)
        return choice

    def _prompt_fields(self, response: GenerateResponse) -> Json:
        prompt, fields = self._jobs[response.index // self._n].opening.prompt_token_ids, Json()
        if self._wanted.token_ids:
            fields["prompt_token_ids"] = prompt[:]
        if self._wanted.prompt_logprobs:
            fields["prompt_logprobs"] = logprobs.for_prompt(
                self._spell, prompt, response.prompt_logprobs
            )
        return fields


class ChatWriter(ChoicesWriter):
    def __init__(self, wanted: Wanted, jobs: list[Job], model: ServedModel, id_: str) -> None:
        kind = "chat.completion.chunk" if wanted.stream else "chat.completion"
        super().__init__(wanted, jobs, model, {"id": f"chatcmpl-{id_}", "object": kind})
        self._custom_calls: dict[tuple[int, int], ToolCall] = {}  # so far, by answer and call

    def _content(self, response: GenerateResponse, first: bool) -> Json:
        message: Json = {"role": "assistant", "content": ""} if first else {}
        content: Json = {"delta" if self.streams else "message": message, "logprobs": None}
        if response.text:
            message["content"] = response.text
        if response.reasoning:  # clients know it by either name
            message["reasoning"] = message["reasoning_content"] = response.reasoning
        if calls := [*self._calls(response)]:
            if self._wanted.function_call:
                message["function_call"] = calls[0]["function"]
            else:
                message["tool_calls"] = calls
            if not self.streams and not response.text:
                message["content"] = None
        if self._wanted.function_call and _REASONS[response.finish_reason] == "tool_calls":
            content["finish_reason"] = "function_call"
        if self._wanted.logprobs:
            scores = logprobs.for_chat(self._spell, response.token_ids, response.logprobs)
            content["logprobs"] = {"content": scores}
        return content

    def _calls(self, response: GenerateResponse) -> Iterator[Json]:
        for piece in response.tool_calls:
            key = response.index, piece.index
            is_custom = piece.name in self._wanted.custom_tools or key in self._custom_calls
            if entry := self._custom_call(key, piece) if is_custom else _function_call(piece):
                yield entry | {"index": piece.index} if self.streams else entry

    def _custom_call(self, key: tuple[int, int], piece: ToolCall) -> Json | None:
        """It comes whole, since the model writes its input as a JSON string."""
        call = self._custom_calls.setdefault(key, ToolCall(id=piece.id, name=piece.name))
        call.arguments += piece.arguments
        if (
            not piece.arguments.endswith("}")
            or (text := tools.custom_input(call.arguments)) is None
        ):
            return None
        del self._custom_calls[key]
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": text}}


class CompletionWriter(ChoicesWriter):
    _prompt_in_choice = True

    def __init__(self, wanted: Wanted, jobs: list[Job], model: ServedModel, id_: str) -> None:
        super().__init__(wanted, jobs, model, {"id": f"cmpl-{id_}", "object": "text_completion"})
        self._tokenizer = model.vocabulary.tokenizer
        self._prompt_texts: dict[int, tuple[str, list[int]]] = {}  # by prompt
        self._places: dict[int, tuple[Detokenizer, int]] = {}  # by answer; characters so far

    def _content(self, response: GenerateResponse, first: bool) -> Json:
        wanted = self._wanted
        if not wanted.logprobs and not (first and wanted.echo):
            return {"text": response.text, "logprobs": None}
        text, tokens = response.text, response.token_ids[:]
        entries: list[Logprobs | None] = list(response.logprobs)
        offsets: list[int] = []
        if first:
            job = self._jobs[response.index // self._n]
            prompt, prompt_offsets = self._prompt_text(response.index // self._n)
            detokenizer = Detokenizer(self._spell.bytes, job.request.skip_special_tokens)
            self._places[response.index] = detokenizer, len(prompt)
            if wanted.echo:
                text, offsets = prompt + text, list(prompt_offsets)
                tokens[:0] = job.opening.prompt_token_ids
                entries[:0] = [None, *response.prompt_logprobs]
        if not wanted.logprobs:
            return {"text": text, "logprobs": None}
        detokenizer, offset = self._places[response.index]
        for token in response.token_ids:
            offsets.append(offset)
            offset += len(detokenizer.add(token))
        self._places[response.index] = detokenizer, offset
        return {
            "text": text,
            "logprobs": logprobs.for_completion(self._spell, tokens, entries, offsets),
        }

    def _prompt_text(self, number: int) -> tuple[str, list[int]]:
        if number not in self._prompt_texts:
            given, ids = self._wanted.prompts[number], self._jobs[number].opening.prompt_token_ids
            text = prompt_text(self._tokenizer, self._spell.bytes, given, ids[:])
            self._prompt_texts[number] = text
        return self._prompt_texts[number]
