"""From a request's body to the native request."""

import re
from dataclasses import dataclass

from draftmesh.v1 import gateway_pb2 as pb
from gateway.errors import invalid
from gateway.frontends.anthropic import schema, signatures
from gateway.frontends.bodies import Json, json_text
from gateway.frontends.content import Part
from gateway.frontends.turns import Turns
from gateway.request.grammar import unfailing_tools

# Claude Code's first system block. It differs between requests, so it would defeat the cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


@dataclass(frozen=True)
class Wanted:
    """What a request asks its reply to have."""

    stream: bool
    shows_thinking: bool
    max_tokens: int | None
    unfailing_tools: frozenset[str]


def _result(block: schema.ToolResult) -> list[Part]:
    if not block.is_error:
        return block.content
    first, *rest = block.content or [""]
    return [f"Error: {first}", *rest] if isinstance(first, str) else ["Error:", first, *rest]


def _add_message(turns: Turns, message: schema.Message) -> None:
    """A user's texts follow the message's tool results, which must come right after the calls."""
    content: list[Part] = []
    for block in message.content:
        if isinstance(block, schema.Parts):
            content += block.content
        elif isinstance(block, schema.ToolResult):
            turns.result(block.tool_use_id, _result(block))
        elif isinstance(block, schema.ToolUse):
            turns.call(block.id, block.name, json_text(block.input))
        elif message.role == "assistant":
            turns.reasoning(block.thinking or signatures.hidden_in(block.signature))
    if content or not message.content:
        turns.content(message.role, content)


def _conversation(body: schema.MessagesBody) -> Json:
    turns = Turns()
    # Only the header's line goes, since a proxy may have joined the blocks.
    system = [_BILLING_HEADER.sub("", part) for part in body.system if isinstance(part, str)]
    if any(system):
        turns.content("system", [*filter(None, system)])
    for message in body.messages:
        _add_message(turns, message)
    if not (messages := turns.messages()):
        raise invalid("messages", "none has any content")
    last = messages[-1]
    return {
        "messages": messages,
        "tools": [tool.native() for tool in body.tools],
        "chat_template_kwargs": body.template_variables(thinks_by_default=False),
        "reasoning_effort": body.output_config.effort or body.effort,
        "continue_final_message": last.role == "assistant" and not last.tool_calls,
    }


def generate_request(body: schema.MessagesBody) -> tuple[list[pb.GenerateRequest], Wanted]:
    choice, shape = body.tool_choice, body.output_config.format or body.output_format
    if choice.type == "tool" and not choice.name:
        raise invalid("tool_choice", "must name a tool")
    only_one = choice.disable_parallel_tool_use
    request = body.native(
        pb.StructuredOutput(json_schema=json_text(shape.schema_)) if shape else None,
        {"max_tokens": 1} if body.max_tokens == 0 else {},  # 0 only fills the cache
        tool_choice=_CHOICES[choice.type],
        required_tool=choice.name if choice.type == "tool" else "",
        parallel_tool_calls=None if only_one is None else not only_one,
        omit_reasoning=body.omits_reasoning,
        return_running_usage=True,
        **_conversation(body),
    )
    body.refuse_lone_search(request.tools, request.tool_choice)
    shows_thinking = not (body.thinking and body.thinking.display == "omitted")
    return [request], Wanted(body.stream, shows_thinking, body.max_tokens, unfailing_tools(request))


def tokenize_request(body: schema.MessagesBody) -> pb.TokenizeRequest:
    return pb.TokenizeRequest(**_conversation(body))
