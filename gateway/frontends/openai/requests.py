"""From request bodies to the native requests."""

from typing import Any

from draftmesh.v1 import gateway_pb2 as pb
from gateway.errors import invalid
from gateway.frontends.bodies import Json
from gateway.frontends.openai import schema, tools
from gateway.frontends.openai.responses import Wanted
from gateway.frontends.turns import Turns

_MAX_COPIED_BYTES = 32 << 20
_NO_LIMIT = -1  # as llama.cpp and LM Studio read max_tokens


def _wanted(body: schema.GenerateBody, **fields: Any) -> Wanted:
    return Wanted(
        stream=body.stream,
        usage=body.stream and body.stream_options.include_usage,
        token_ids=body.return_token_ids,
        tokens_as_ids=body.return_tokens_as_token_ids,
        sources=body.stream and body.return_sources,
        prompt_logprobs=body.prompt_logprobs is not None,
        **fields,
    )


def _generate(body: schema.GenerateBody, sampling: Json, **fields: Any) -> pb.GenerateRequest:
    sampling = {"n": body.n, "prompt_logprobs": body.prompt_logprobs} | sampling
    if sampling.get("max_tokens", body.max_tokens) == _NO_LIMIT:
        sampling["max_tokens"] = None
    return body.native(
        body.response_format.native("response_format.json_schema"),
        sampling,
        prediction=body.prediction.content if body.prediction else "",
        return_sources=body.return_sources,
        return_running_usage=body.stream and body.stream_options.continuous_usage_stats,
        **fields,
    )


def _message(message: schema.Message) -> pb.ChatMessage:
    calls = [call.function.native(call.id) for call in message.tool_calls]
    calls += [message.function_call.native("")] if message.function_call else []
    return pb.ChatMessage(
        role="tool" if message.role == "function" else message.role,
        name=message.name,
        reasoning=message.reasoning or message.reasoning_content,
        tool_call_id=message.tool_call_id,
        tool_calls=calls,
    )


def _conversation(body: schema.Conversation, functions: list[pb.Tool]) -> Json:
    turns = Turns()
    for message in body.messages:
        turns.add(_message(message), message.content if any(message.content) else [message.refusal])
    is_prefix = bool(body.messages) and body.messages[-1].prefix
    return {
        "messages": turns.messages(),
        "tools": functions,
        "chat_template_kwargs": body.template_variables(),
        "add_generation_prompt": body.add_generation_prompt,
        "continue_final_message": body.continue_final_message or is_prefix,
        "reasoning_effort": body.effort,
    }


def _functions(body: schema.Conversation) -> list[tuple[pb.Tool, tools.Offered]]:
    if body.tools and body.functions:
        raise invalid("functions", "give it or tools, not both")
    return list(tools.functions(body.functions or body.tools))


def chat_request(body: schema.ChatBody) -> tuple[list[pb.GenerateRequest], Wanted]:
    if body.top_logprobs and not body.logprobs:
        raise invalid("top_logprobs", "needs logprobs to be true")
    alternatives = body.top_logprobs or (0 if body.logprobs is True else body.logprobs)
    sampling = {"logprobs": alternatives if body.logprobs else None}
    if body.max_completion_tokens is not None:
        sampling["max_tokens"] = body.max_completion_tokens
    functions = _functions(body)
    request = _generate(
        body,
        sampling,
        parallel_tool_calls=False if body.functions else body.parallel_tool_calls,
        omit_reasoning=body.omits_reasoning,
        **tools.choice(body.function_call or body.tool_choice),
        **_conversation(body, [function for function, _ in functions]),
    )
    body.refuse_lone_search(request.tools, request.tool_choice)
    return [request], _wanted(
        body,
        logprobs=bool(body.logprobs),
        function_call=bool(body.functions),
        custom_tools={function.name for function, offered in functions if offered.is_custom},
    )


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
    conversation = _conversation(body, [function for function, _ in _functions(body)])
    return pb.TokenizeRequest(
        prompt=body.prompt, add_special_tokens=body.add_special_tokens, **conversation
    )
