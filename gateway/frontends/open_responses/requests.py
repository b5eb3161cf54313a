"""From a request's body, and the stored responses that it names, to the native request."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from pydantic import TypeAdapter
from pydantic_core import to_json

from draftmesh.v1 import gateway_pb2 as pb
from gateway.errors import NotFound, RequestError, UnknownResponse, invalid, too_long
from gateway.frontends.bodies import Json
from gateway.frontends.open_responses import schema
from gateway.frontends.open_responses.store import Stored, response_of
from gateway.frontends.openai import tools
from gateway.frontends.turns import Turns
from gateway.request.grammar import unfailing_tools

_MAX_KEPT_BYTES = 8 << 20  # of a request, in the gateway's own process while it runs
_MAX_STORED_IMAGE_BYTES = 20 << 20  # beside those, so that a later request can name all of it
_ITEMS = TypeAdapter(list[schema.Item])


@dataclass(frozen=True)
class Wanted:
    """What the reply and the store need of a request."""

    stream: bool
    store: bool
    background: bool
    logprobs: bool
    tools: dict[str, tools.Offered]  # by the name that the model knows
    unfailing_tools: frozenset[str]  # those that are not custom
    settings: bytes  # the fields that every response repeats, as a JSON object
    conversation: bytes
    cache_salt: str


class NeedsStored(RequestError):
    """A preparer cannot see the store, so it asks to be run again with these responses."""

    ids: list[str]  # in the order in which they are read
    previous: str | None  # one of them


def _require_stored(
    stored: Mapping[str, Stored] | None, body: schema.ResponsesBody
) -> Mapping[str, Stored]:
    """`stored` is None until the store has been asked."""
    if stored is not None:
        return stored
    needs = NeedsStored("the request names stored responses")
    needs.previous = body.previous_response_id
    named = (response_of(item.id) for item in body.input if isinstance(item, schema.Reference))
    needs.ids = list(dict.fromkeys([needs.previous, *named] if needs.previous else named))
    if needs.ids:
        raise needs
    return {}


def _require_small(size: int) -> None:
    if size > _MAX_KEPT_BYTES:
        raise too_long(f"with its settings it takes over {_MAX_KEPT_BYTES >> 20} MiB")


def _items(body: schema.ResponsesBody, outputs: Mapping[str, list[Json]]) -> Iterator[schema.Item]:
    """The previous response's output and then the input, with its references looked up."""
    if body.previous_response_id:
        yield from _ITEMS.validate_python(outputs[body.previous_response_id])
    by_id = {item["id"]: item for output in outputs.values() for item in output}
    for item in body.input:
        if not isinstance(item, schema.Reference):
            yield item
        elif item.id in by_id:  # only once, or a small request could make a huge conversation
            yield from _ITEMS.validate_python([by_id.pop(item.id)])
        else:
            raise NotFound(f"input: the item {item.id!r} is not stored, or is named twice", "input")


def _conversation(body: schema.ResponsesBody, stored: Mapping[str, Stored]) -> list[pb.ChatMessage]:
    # pydantic's parser would refuse a body that repeats settings of the greatest depth it allows.
    responses = {id_: json.loads(each.body) for id_, each in stored.items()}
    earlier = pb.GenerateRequest()
    if previous := body.previous_response_id:
        if previous not in stored:
            raise UnknownResponse(
                f"previous_response_id: {previous!r} is not stored, or no longer; "
                "send the whole conversation",
                "previous_response_id",
            )
        if responses[previous]["status"] == "in_progress":
            raise invalid("previous_response_id", "that response is still in progress")
        earlier.ParseFromString(stored[previous].conversation)
    turns = Turns(earlier.messages)
    outputs = {id_: each["output"] for id_, each in responses.items()}
    for index, item in enumerate(_items(body, outputs)):
        if isinstance(item, schema.Message):
            turns.content(item.role, item.content, f"input.{index}.message.content")
        elif isinstance(item, schema.Reasoning):
            turns.reasoning(item.content or item.summary)
        elif isinstance(item, schema.Call):
            call = item.native(item.call_id)
            turns.call(call.id, call.name, call.arguments)
        elif isinstance(item, schema.CallOutput) and item.call_id:
            turns.result(item.call_id, item.output)
        elif isinstance(item, schema.CallOutput):  # templates have no place for it as a result
            name = tools.full_name(item.namespace, item.name) or "a tool"
            turns.content("user", [f"[output of {name}]", *item.output])
        elif isinstance(item, schema.Report) and item.content:
            turns.content("user", [f"[{item.heading}]", *item.content])
    return turns.messages()


def _functions(body: schema.ResponsesBody) -> list[tuple[pb.Tool, tools.Offered]]:
    """The request's own tools, and then those that its items add under other names."""
    functions, size = [], 0
    for function, offered in tools.functions(body.tools):
        _require_small(size := size + len(function.parameters))  # before they are all written
        functions.append((function, offered))
    items = (item for item in body.input if isinstance(item, schema.MoreTools))
    added = {each[0].name: each for item in items for each in tools.functions(item.tools)}
    for function, _ in functions:
        added.pop(function.name, None)
    return [*functions, *added.values()]


def _to_store(conversation: list[pb.ChatMessage]) -> tuple[bytes, int]:
    """Also gives the bytes of its images. If they are too many, notes replace the oldest."""
    kept, image_bytes = pb.GenerateRequest(messages=conversation), 0
    for message in reversed(kept.messages):
        size = sum(image.ByteSize() for image in message.images)
        if image_bytes + size <= _MAX_STORED_IMAGE_BYTES:
            image_bytes += size
        else:
            message.content += "\n[image left out: it was not stored]" * len(message.images)
            message.ClearField("images")
    return kept.SerializeToString(), image_bytes


def _cache_salt(body: schema.ResponsesBody, stored: Mapping[str, Stored]) -> str:
    """A request without a salt takes that of the responses whose text it repeats."""
    ids = sorted(stored, key=lambda id_: (id_ != body.previous_response_id, id_))
    return next(filter(None, [body.cache_salt, *(stored[id_].cache_salt for id_ in ids)]), "")


def _echoed_tool(tool: tools.Tool | tools.Namespace) -> Json:
    if isinstance(tool, tools.Namespace):
        return tool.model_dump(exclude={"tools"}) | {"tools": [*map(_echoed_tool, tool.tools)]}
    if tool.type == "custom":
        return tool.model_dump(exclude={"parameters", "strict"}, exclude_defaults=True)
    return tool.model_dump(exclude={"format"})


def _settings(body: schema.ResponsesBody) -> bytes:
    choice, wanted_format = body.tool_choice, body.text.format
    repeated = {
        *("instructions", "previous_response_id", "top_logprobs", "truncation"),
        *("store", "background", "metadata", "safety_identifier", "prompt_cache_key"),
    }
    format_fields = None if wanted_format.type == "json_schema" else {"type"}
    settings = body.model_dump(include=repeated) | {
        "tools": [*map(_echoed_tool, body.tools)],
        "tool_choice": choice.type
        if isinstance(choice, tools.Mode)
        else choice.model_dump(exclude_none=True),
        "reasoning": {"effort": body.effort or None, "summary": body.reasoning.summary},
        "parallel_tool_calls": body.parallel_tool_calls is not False,
        "text": {"format": wanted_format.model_dump(include=format_fields, by_alias=True)},
        "max_output_tokens": body.max_tokens,
        "max_tool_calls": None,
        "service_tier": "default",
    }
    return to_json(settings)


def _chat(
    body: schema.ResponsesBody,
    conversation: list[pb.ChatMessage],
    functions: list[tuple[pb.Tool, tools.Offered]],
) -> Json:
    """The native fields that make the prompt."""
    system = [pb.ChatMessage(role="system", content=body.instructions)] if body.instructions else []
    if not (system or conversation):
        raise invalid("input", "is empty")
    return {
        "messages": system + conversation,
        "tools": [function for function, _ in functions],
        "reasoning_effort": body.effort,
        "chat_template_kwargs": body.template_variables(),
    }


def tokenize_request(
    stored: Mapping[str, Stored] | None, body: schema.ResponsesBody
) -> pb.TokenizeRequest:
    conversation = _conversation(body, _require_stored(stored, body))
    return pb.TokenizeRequest(**_chat(body, conversation, _functions(body)))


def generate_request(
    stored: Mapping[str, Stored] | None, body: schema.ResponsesBody
) -> tuple[list[pb.GenerateRequest], Wanted]:
    stored = _require_stored(stored, body)
    if body.background and not body.store:
        raise invalid("background", "needs store to be true")
    conversation = _conversation(body, stored)
    functions = _functions(body)
    logprobs = "message.output_text.logprobs" in body.include or bool(body.top_logprobs)
    request = body.native(
        body.text.format.native("text.format.schema"),
        {"logprobs": body.top_logprobs if logprobs else None},
        parallel_tool_calls=body.parallel_tool_calls,
        cache_salt=_cache_salt(body, stored),
        omit_reasoning=body.omits_reasoning,
        drop_oldest_messages=body.truncation == "auto",
        return_sources=logprobs,  # a token at a time, to tell which of them are the text's
        **tools.choice(body.tool_choice),
        **_chat(body, conversation, functions),
    )
    body.refuse_lone_search(request.tools, request.tool_choice)
    custom = {function.name for function, offered in functions if offered.is_custom}
    to_store, image_bytes = _to_store(conversation if body.store else [])
    wanted = Wanted(
        body.stream,
        body.store,
        body.background,
        logprobs,
        {function.name: offered for function, offered in functions},
        unfailing_tools(request) - custom,
        _settings(body),
        to_store,
        request.cache_salt,
    )
    _require_small(len(wanted.settings) + len(to_store) - image_bytes + len(wanted.cache_salt))
    return [request], wanted
