"""From native responses to response bodies. An unstreamed answer is its stream's pieces, joined."""

import time
from abc import ABC, abstractmethod

from draftmesh.client import join
from draftmesh.v1.common_pb2 import FinishReason, Logprobs
from draftmesh.v1.gateway_pb2 import GenerateResponse, Usage
from gateway.frontends.openai import logprobs, schema
from gateway.frontends.openai.schema import Json
from gateway.request.job import Job
from gateway.text.detokenizer import Detokenizer, TokenBytes

_REASONS = {
    FinishReason.FINISH_REASON_UNSPECIFIED: None,
    FinishReason.FINISH_REASON_STOP: "stop",
    FinishReason.FINISH_REASON_LENGTH: "length",
    FinishReason.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


def _usage(usage: Usage) -> Json:
    speculation = usage.speculation
    predicted = speculation.accepted_by_source.get("prediction", 0)
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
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


class Writer(ABC):
    def __init__(
        self, body: schema.GenerateBody, jobs: list[Job], model: str, spell: TokenBytes, head: Json
    ) -> None:
        self.body = body
        self.jobs = jobs
        self._spell = spell
        self._head = head | {"created": int(time.time()), "model": model}
        if body.stream and body.stream_options.include_usage:
            self._head["usage"] = None

    @abstractmethod
    def _content(self, response: GenerateResponse, first: bool) -> Json: ...

    @abstractmethod
    def _place_prompt_fields(self, fields: Json, envelope: Json, choice: Json) -> None: ...

    def chunks(self, response: GenerateResponse) -> list[Json]:
        chunks = [self._envelope([response])]
        if self.body.stream_options.include_usage and response.HasField("usage"):
            chunks.append(self._head | {"choices": [], "usage": _usage(response.usage)})
        return chunks

    def whole(self, responses: list[GenerateResponse]) -> Json:
        by_index: dict[int, list[GenerateResponse]] = {}
        for response in responses:
            by_index.setdefault(response.index, []).append(response)
        answers = [join(by_index[index]) for index in sorted(by_index)]
        return self._envelope(answers) | {"usage": _usage(responses[-1].usage)}

    def _job(self, index: int) -> Job:
        return self.jobs[index // self.jobs[0].opening.sampling.n]

    def _envelope(self, responses: list[GenerateResponse]) -> Json:
        envelope: Json = self._head | {"choices": []}
        for response in responses:
            first = response.HasField("seed")
            choice = self._content(response, first)
            choice["index"] = response.index
            choice["finish_reason"] = _REASONS[response.finish_reason]
            if self.body.return_token_ids:
                choice["token_ids"] = list(response.token_ids)
            if self.body.return_sources and self.body.stream:
                choice["source"] = response.source
            if first:
                choice["seed"] = response.seed
                self._place_prompt_fields(self._prompt_fields(response), envelope, choice)
            envelope["choices"].append(choice)
        return envelope

    def _prompt_fields(self, response: GenerateResponse) -> Json:
        prompt, fields = self._job(response.index).opening.prompt_token_ids, Json()
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = list(prompt)
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprobs.for_prompt(
                self._spell, prompt, response.prompt_logprobs
            )
        return fields


class ChatWriter(Writer):
    body: schema.ChatBody

    def __init__(
        self, body: schema.ChatBody, jobs: list[Job], request_id: str, model: str, spell: TokenBytes
    ) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, jobs, model, spell, {"id": f"chatcmpl-{request_id}", "object": kind})

    def _content(self, response: GenerateResponse, first: bool) -> Json:
        streamed = self.body.stream
        message: Json = {"role": "assistant", "content": ""} if first else {}
        if response.text:
            message["content"] = response.text
        if response.reasoning:  # clients know it by either name
            message["reasoning"] = message["reasoning_content"] = response.reasoning
        for call in response.tool_calls:
            entry: Json = {"function": {"arguments": call.arguments}}
            if call.id:
                entry |= {"id": call.id, "type": "function"}
                entry["function"]["name"] = call.name
            if streamed:
                entry["index"] = call.index
            elif not response.text:
                message["content"] = None
            message.setdefault("tool_calls", []).append(entry)
        scores = None
        if self.body.logprobs:
            scores = logprobs.for_chat(self._spell, response.token_ids, response.logprobs)
        return {"delta" if streamed else "message": message, "logprobs": scores}

    def _place_prompt_fields(self, fields: Json, envelope: Json, choice: Json) -> None:
        envelope |= fields


class CompletionWriter(Writer):
    body: schema.CompletionBody

    def __init__(
        self,
        body: schema.CompletionBody,
        jobs: list[Job],
        request_id: str,
        model: str,
        spell: TokenBytes,
    ) -> None:
        head = {"id": f"cmpl-{request_id}", "object": "text_completion"}
        super().__init__(body, jobs, model, spell, head)
        self._places: dict[int, tuple[Detokenizer, int]] = {}  # by answer; characters so far

    def _content(self, response: GenerateResponse, first: bool) -> Json:
        if self.body.logprobs is None and not first:
            return {"text": response.text, "logprobs": None}
        text, tokens = response.text, list(response.token_ids)
        entries: list[Logprobs | None] = list(response.logprobs)
        offsets: list[int] = []
        if first and (self.body.echo or self.body.logprobs is not None):
            prompt_text, prompt_offsets = self._prompt_text(self._job(response.index))
            self._places[response.index] = Detokenizer(self._spell), len(prompt_text)
            if self.body.echo:
                text, offsets = prompt_text + text, prompt_offsets
                tokens[:0] = self._job(response.index).opening.prompt_token_ids
                entries[:0] = [None, *response.prompt_logprobs]
        if self.body.logprobs is None:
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

    def _prompt_text(self, job: Job) -> tuple[str, list[int]]:
        """The prompt as the client gave it, and where each of its tokens starts."""
        detokenizer = Detokenizer(self._spell, hide_special=False)
        pieces = [detokenizer.add(token) for token in job.opening.prompt_token_ids]
        text = job.request.prompt if job.request.HasField("prompt") else "".join(pieces)
        offsets, offset = [], 0
        for piece in pieces:
            offsets.append(offset)
            # The tokenizer may have added a start token, or a space, that the text lacks.
            offset += next((len(p) for p in (piece, piece[1:]) if text.startswith(p, offset)), 0)
        return text, offsets

    def _place_prompt_fields(self, fields: Json, envelope: Json, choice: Json) -> None:
        choice |= fields
