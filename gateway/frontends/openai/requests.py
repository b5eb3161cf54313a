"""From request bodies to the native requests."""

from typing import Any

from draftmesh.v1 import gateway_pb2 as pb
from gateway.errors import invalid
from gateway.frontends.bodies import Json, json_text
from gateway.frontends.openai import schema
from gateway.frontends.openai.responses import Wanted
from gateway.frontends.options import output_format
from gateway.frontends.turns import Turns

_MAX_COPIED_BYTES = 32 << 20


def _wanted(body: schema.GenerateBody, **fields: Any) -> Wanted:
    return Wanted(
        stream=body.stream,
        usage=body.stream and body.stream_options.include_usage,
        token_ids=body.return_token_ids,
        sources=body.stream and body.return_sources,
        prompt_logprobs=body.prompt_logprobs is not None,
        **fields,
    )


def _generate(body: schema.GenerateBody, sampling: Json, **fields: Any) -> pb.GenerateRequest:
    kind, given = body.response_format.type, body.response_format.json_schema
    return body.native(
        output_format(kind, given.schema_ if given else None, "response_format.json_schema"),
        {"n": body.n, "prompt_logprobs": body.prompt_logprobs} | sampling,
        prediction=body.prediction.content if body.prediction else "",
        return_sources=body.return_sources,
        return_running_usage=body.stream and body.stream_options.continuous_usage_stats,
        **fields,
    )


def _message(message: schema.Message) -> pb.ChatMessage:
    calls = [(call.id, call.function) for call in message.tool_calls]
    calls += [("", message.function_call)] if message.function_call else []
    return pb.ChatMessage(
        role="tool" if message.role == "function" else message.role,
        name=message.name,
        reasoning=message.reasoning or message.reasoning_content,
        tool_call_id=message.tool_call_id,
        tool_calls=[
            pb.ToolCall(id=id_, name=function.name, arguments=json_text(function.arguments))
            for id_, function in calls
        ],
    )


def _conversation(body: schema.Conversation) -> Json:
    if body.tools and body.functions:
        raise invalid("functions", "give it or tools, not both")
    functions = body.functions or [tool.function for tool in body.tools]
    kwargs, turns = body.chat_template_kwargs, Turns()
    for message in body.messages:
        turns.add(_message(message), message.content if any(message.content) else [message.refusal])
    return {
        "messages": turns.messages(),
        "tools": [function.native() for function in functions],
        "chat_template_kwargs": json_text(kwargs) if kwargs else None,
        "add_generation_prompt": body.add_generation_prompt,
        "continue_final_message": body.continue_final_message,
        "reasoning_effort": body.reasoning_effort,
    }


def _tool_choice(body: schema.ChatBody) -> Json:
    choice = body.function_call or body.tool_choice
    if isinstance(choice, str):
        return {"tool_choice": choice}
    if isinstance(choice, schema.ToolChoice) and (allowed := choice.allowed_tools):
        names = [tool.function.name for tool in allowed.tools]
        return {"tool_choice": allowed.mode, "allowed_tools": names}
    function = choice.function if isinstance(choice, schema.ToolChoice) else choice
    if not (function and function.name):
        raise invalid("tool_choice", "must name a function")
    return {"tool_choice": "required", "required_tool": function.name}


def chat_request(body: schema.ChatBody) -> tuple[list[pb.GenerateRequest], Wanted]:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    sampling = {"logprobs": body.top_logprobs if body.logprobs else None}
    if body.max_completion_tokens is not None:
        sampling["max_tokens"] = body.max_completion_tokens
    request = _generate(
        body,
        sampling,
        parallel_tool_calls=False if body.functions else body.parallel_tool_calls,
        **_tool_choice(body),
        **_conversation(body),
    )
    return [request], _wanted(body, logprobs=body.logprobs, function_call=bool(body.functions))


def completion_requests(body: schema.CompletionBody) -> tuple[list[pb.GenerateRequest], Wanted]:
    sampling = {"logprobs": body.logprobs}
    if body.echo and (body.logprobs is not None or body.max_tokens == 0):
        sampling["prompt_logprobs"] = max(body.logprobs or 0, body.prompt_logprobs or 0)
    if [] in body.prompt:
        raise invalid("prompt", "is empty; give it at least one token")
    if body.echo and body.suffix:
        raise invalid("suffix", "cannot go with echo")
    shared = _generate(body, sampling, suffix=body.suffix)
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
    wanted = _wanted(body, logprobs=body.logprobs is not None, echo=body.echo)
    if wanted.echo or wanted.logprobs:
        wanted.prompts = [p if isinstance(p, str) else None for p in body.prompt]
    return natives, wanted


def tokenize_request(body: schema.TokenizeBody) -> pb.TokenizeRequest:
    return pb.TokenizeRequest(
        prompt=body.prompt, add_special_tokens=body.add_special_tokens, **_conversation(body)
    )
