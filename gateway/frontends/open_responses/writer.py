"""From native responses to a response object and its events."""

import time
from itertools import accumulate

from pydantic_core import to_json

from draftmesh.v1.common_pb2 import FinishReason, Logprobs, Sampling
from draftmesh.v1.gateway_pb2 import GenerateResponse, ToolCall, Usage
from gateway.errors import ClientGone, RequestError
from gateway.frontends.blocks import BlockWriter, Kind, named_event, with_raw
from gateway.frontends.bodies import Json
from gateway.frontends.open_responses import store
from gateway.frontends.open_responses.requests import Wanted
from gateway.frontends.openai import logprobs, tools
from gateway.frontends.openai.errors import error_body
from gateway.model_table import ServedModel

_PARTS = {"reasoning": "reasoning_text", "text": "output_text"}
# The prefix of an item's id, its type, and its field for the arguments.
_FUNCTION_CALL, _CUSTOM_CALL = (
    ("fc", "function_call", "arguments"),
    ("ctc", "custom_tool_call", "input"),
)


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


def _part(kind: Kind, text: str) -> Json:
    part: Json = {"type": _PARTS[kind], "text": text}
    return part | {"annotations": [], "logprobs": []} if kind == "text" else part


class ResponseWriter(BlockWriter):
    shows_cut_calls = True

    def __init__(self, wanted: Wanted, sampling: Sampling, served: ServedModel, model: str) -> None:
        super().__init__(wanted.stream, wanted.unfailing_tools)
        self.id = store.new_id()
        self._wanted = wanted
        self._spell = served.token_bytes
        self._sequence_number = 0
        self._output: list[Json] = []
        self._unplaced: list[tuple[int, Logprobs]] = []  # tokens whose text has not come yet
        self._scored: dict[int, list[tuple[int, Logprobs]]] = {}  # by item, if unstreamed
        self.head: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "incomplete_details": None,
            "error": None,
            "usage": None,
            "model": model,
            "seed": sampling.seed,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p if sampling.HasField("top_p") else 1,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
        }

    def first_events(self) -> bytes:
        self._emit_response("response.created")
        return self.keep_alive()

    def keep_alive(self) -> bytes:
        """An event, since Codex times the gaps between events, and a comment is none."""
        self._emit_response("response.in_progress")
        return self._take_events()

    def add(self, response: GenerateResponse) -> None:
        if self._wanted.logprobs:
            self._unplaced += zip(response.token_ids, response.logprobs, strict=True)
            if not response.text and (response.reasoning or response.tool_calls):
                self._unplaced.clear()
        super().add(response)

    def fail(self, error: RequestError) -> None:
        """Ends the response, unless it has ended."""
        if self.head["status"] != "in_progress":
            return
        self._abandon()
        if isinstance(error, ClientGone):
            self._conclude("response.incomplete", status="cancelled")
            return
        details = error_body(error)["error"]
        details["code"] = details["code"] or details["type"]
        # OpenAI has the details in the event itself, and the specification in its `error`.
        self._emit("error", **details | {"type": "error", "error": details})
        failure = {"code": details["code"], "message": details["message"]}
        self._conclude("response.failed", status="failed", error=failure)

    def error_events(self, error: RequestError) -> bytes:
        self.fail(error)
        return self._take_events()

    def body(self) -> bytes:
        output = list(self._output)
        for index, scored in self._scored.items():
            [part] = output[index]["content"]
            part = part | {"logprobs": self._logprobs(scored)}
            output[index] = output[index] | {"content": [part]}
        return self._response(output)

    def snapshot(self) -> store.Stored:
        """Without logprobs, which can take a thousand times the room of their text."""
        return store.Stored(
            self._response(self._output), self._wanted.conversation, self._wanted.cache_salt
        )

    def _response(self, output: list[Json]) -> bytes:
        state = to_json(self.head | {"output": output})
        return b"%b,%b" % (state[:-1], self._wanted.settings[1:])

    def _logprobs(self, scored: list[tuple[int, Logprobs]]) -> object:
        spelling = logprobs.Spelling(self._spell)
        return logprobs.for_chat(spelling, (t for t, _ in scored), (e for _, e in scored))

    def _numbered(self, name: str) -> Json:
        self._sequence_number += 1
        return {"type": name, "sequence_number": self._sequence_number - 1}

    def _emit(self, name: str, /, **fields: object) -> None:
        if self.streams:
            self._unsent.append(named_event(name, to_json(self._numbered(name) | fields)))

    def _emit_response(self, name: str) -> None:
        if self.streams:
            event = with_raw(self._numbered(name), "response", self._response(self._output))
            self._unsent.append(named_event(name, event))

    def _emit_in_item(self, name: str, /, **fields: object) -> None:
        place = {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}
        self._emit(f"response.{name}", **place, **fields)

    def _open_item(self, prefix: str, **fields: object) -> None:
        index = len(self._output)
        item = {"id": store.item_id(prefix, self.id, index), "status": "in_progress"} | fields
        self._output.append(item)
        self._emit("response.output_item.added", output_index=index, item=item)

    def _close_item(self, cut: bool, **fields: object) -> None:
        self._output[-1] |= fields | {"status": "incomplete" if cut else "completed"}
        index = len(self._output) - 1
        self._emit("response.output_item.done", output_index=index, item=self._output[index])

    def _begin(self, kind: Kind) -> None:
        if kind == "text":
            self._open_item("msg", type="message", role="assistant", content=[])
        else:
            self._open_item("rs", type="reasoning", summary=[], content=[])
        self._emit_in_item("content_part.added", content_index=0, part=_part(kind, ""))

    def _delta(self, kind: Kind, text: str) -> None:
        fields: Json = {"content_index": 0, "delta": text}
        if kind == "text":
            scored, self._unplaced = self._unplaced, []
            if len(self._pieces) == 1:  # the tokens before those that spell it are markup
                sizes = accumulate(len(self._spell[token]) for token, _ in reversed(scored))
                scored = scored[-1 - sum(size < len(text.encode()) for size in sizes) :]
            fields["logprobs"] = self._logprobs(scored)
            if scored and not (self.streams or self._wanted.background):
                self._scored.setdefault(len(self._output) - 1, []).extend(scored)
        self._emit_in_item(f"{_PARTS[kind]}.delta", **fields)

    def _end(self, kind: Kind, text: str, cut: bool) -> None:
        part, scores = _part(kind, text), Json(logprobs=[]) if kind == "text" else {}
        self._emit_in_item(f"{_PARTS[kind]}.done", content_index=0, text=text, **scores)
        self._emit_in_item("content_part.done", content_index=0, part=part)
        self._close_item(cut, content=[part])

    def _begin_call(self, call: ToolCall) -> None:
        tool = self._wanted.tools[call.name]
        prefix, kind, field = _CUSTOM_CALL if tool.is_custom else _FUNCTION_CALL
        names = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        self._open_item(prefix, type=kind, call_id=call.id, **names, **{field: ""})

    def _call_delta(self, name: str, arguments: str) -> None:
        kind, field, value = self._call_value(name, arguments)
        self._emit_in_item(f"{kind}_{field}.delta", delta=value)

    def _end_call(self, call: ToolCall, cut: bool) -> None:
        kind, field, value = self._call_value(call.name, call.arguments)
        self._emit_in_item(f"{kind}_{field}.done", **{field: value})
        self._close_item(cut, **{field: value})

    def _call_value(self, name: str, arguments: str) -> tuple[str, str, str]:
        """The item's type, its field for the arguments, and that field's value."""
        if self._wanted.tools[name].is_custom:
            return *_CUSTOM_CALL[1:], tools.custom_input(arguments) or ""
        return *_FUNCTION_CALL[1:], arguments

    def _finish(self, last: GenerateResponse) -> None:
        self.head["usage"] = _usage(last.usage)
        if last.finish_reason == FinishReason.FINISH_REASON_LENGTH:
            details = {"reason": "max_output_tokens"}
            self._conclude("response.incomplete", status="incomplete", incomplete_details=details)
            return
        if all(item["type"] == "reasoning" for item in self._output):
            self._begin("text")  # an agent that finds no message and no call asks again
            self._end("text", "", cut=False)
        self._conclude("response.completed", status="completed", completed_at=int(time.time()))

    def _conclude(self, event: str, **state: object) -> None:
        self.head |= state
        self._emit_response(event)
        self._unsent.append(b"data: [DONE]\n\n")
