"""From request bodies to the native requests."""

import json
from typing import Any

from draftmesh.v1 import gateway_pb2 as pb
from draftmesh.v1.common_pb2 import Sampling
from gateway.errors import invalid
from gateway.frontends.openai import schema

_MAX_COPIED_BYTES = 32 << 20


def _as_text(value: str | schema.Json) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _structured_output(body: schema.GenerateBody) -> pb.StructuredOutput | None:
    wanted, given = body.response_format, body.structured_outputs
    if wanted is None or wanted.type == "text":
        if given is None:
            return None
        return pb.StructuredOutput(
            json_schema="" if given.json_ is None else _as_text(given.json_),
            json_object=given.json_object,
            regex=given.regex,
            choice=given.choice,
        )
    if given:
        raise invalid("structured_outputs", "give it or response_format, not both")
    if wanted.type == "json_object":
        return pb.StructuredOutput(json_object=True)
    if wanted.json_schema is None:
        raise invalid("response_format.json_schema", "is required for this type")
    return pb.StructuredOutput(json_schema=_as_text(wanted.json_schema.schema_))


def _generate(
    body: schema.GenerateBody, sampling: dict[str, Any], **fields: Any
) -> pb.GenerateRequest:
    shared = {name: getattr(body, name) for name in schema.SamplingFields.model_fields}
    return pb.GenerateRequest(
        sampling=Sampling(**shared | sampling),
        structured_output=_structured_output(body),
        prediction=body.prediction.content if body.prediction else "",
        cache_salt=body.cache_salt,
        return_sources=body.return_sources,
        **fields,
    )


def _conversation(body: schema.Conversation) -> dict[str, Any]:
    messages = [
        pb.ChatMessage(
            role=message.role,
            content=message.content or message.refusal,
            name=message.name,
            reasoning=message.reasoning or message.reasoning_content,
            tool_call_id=message.tool_call_id,
            tool_calls=[
                pb.ToolCall(
                    id=call.id, name=call.function.name, arguments=_as_text(call.function.arguments)
                )
                for call in message.tool_calls
            ],
        )
        for message in body.messages
    ]
    tools = [
        pb.Tool(
            name=f.name,
            description=f.description,
            parameters=_as_text(f.parameters),
            strict=f.strict,
        )
        for f in (tool.function for tool in body.tools)
    ]
    kwargs = _as_text(body.chat_template_kwargs) if body.chat_template_kwargs else None
    return {"messages": messages, "tools": tools, "chat_template_kwargs": kwargs}


def chat_request(body: schema.ChatBody) -> pb.GenerateRequest:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    sampling = {"logprobs": body.top_logprobs if body.logprobs else None}
    if body.max_completion_tokens is not None:
        sampling["max_tokens"] = body.max_completion_tokens
    choice = body.tool_choice
    if not isinstance(choice, str) and not choice.function.name:
        raise invalid("tool_choice", "must name a function")
    return _generate(
        body,
        sampling,
        tool_choice=choice if isinstance(choice, str) else "required",
        required_tool=None if isinstance(choice, str) else choice.function.name,
        parallel_tool_calls=body.parallel_tool_calls,
        **_conversation(body),
    )


def completion_requests(body: schema.CompletionBody) -> list[pb.GenerateRequest]:
    sampling = {"logprobs": body.logprobs}
    if body.echo and (body.logprobs is not None or body.max_tokens == 0):
        sampling["prompt_logprobs"] = max(body.logprobs or 0, body.prompt_logprobs or 0)
    if [] in body.prompt:
        raise invalid("prompt", "is empty; give it at least one token")
    shared = _generate(body, sampling)
    if shared.ByteSize() * len(body.prompt) > _MAX_COPIED_BYTES:
        limit = f"{_MAX_COPIED_BYTES >> 20} MiB"
        raise invalid("prompt", f"the other fields, once for each prompt, may take {limit}")
    natives = [
        pb.GenerateRequest(prompt=p)
        if isinstance(p, str)
        else pb.GenerateRequest(prompt_token_ids=p)
        for p in body.prompt
    ]
    for native in natives:
        native.MergeFrom(shared)
    return natives


def tokenize_request(body: schema.TokenizeBody) -> pb.TokenizeRequest:
    return pb.TokenizeRequest(
        prompt=body.prompt, add_special_tokens=body.add_special_tokens, **_conversation(body)
    )
