"""Turns chat messages into a prompt, and works out the markup that the answer will use."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from draftmesh.model.checkpoint.chat_template import ChatTemplate, Refused
from draftmesh.v1.gateway_pb2 import ChatMessage, GenerateRequest, TokenizeRequest
from gateway.chat_formats.markup import CALL, END_THINK, THINK, CallFormat, Markup, Thinking
from gateway.errors import InvalidRequest, invalid
from gateway.request import tools

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MAX_MESSAGES = 16_384


class Chat:
    def __init__(
        self,
        template: ChatTemplate,
        tool_template: ChatTemplate,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> None:
        self._template, self._tool_template = template, tool_template
        source = tool_template.source
        self._knows_tools = "tools" in tool_template.variables
        self._format = None
        if tool_call_parser != "auto":
            self._format = CallFormat(tool_call_parser)
        elif not self._knows_tools or (CALL in source and "<function=" not in source):
            self._format = CallFormat.HERMES
        elif "ipython" in source:
            self._format = CallFormat.LLAMA3
        self._thinks = reasoning_parser != "none" and (
            reasoning_parser != "auto" or THINK in template.source or END_THINK in template.source
        )

    def render(self, request: GenerateRequest | TokenizeRequest) -> str:
        template = self._tool_template if request.tools else self._template
        variables = tools.json_object("chat_template_kwargs", request.chat_template_kwargs)
        if reserved := sorted(variables.keys() & {"messages", "tools"}):
            raise invalid("chat_template_kwargs", f"{reserved[0]} is a field of the request itself")
        messages = _messages(request.messages, "developer" in template.source)
        described = tools.describe(request.tools)
        if "tools" not in template.variables:
            messages, described = tools.spell_out(messages, described), []
        elif self._format is CallFormat.LLAMA3:  # its templates refuse a turn of several calls
            messages = [turn for message in messages for turn in _one_call_each(message)]
        try:
            return template.render(messages, variables | {"tools": described or None})
        except Refused as error:
            raise invalid("messages", str(error)) from None

    def markup(self, request: GenerateRequest, prompt: str, tool_names: frozenset[str]) -> Markup:
        if tool_names and self._format is None:
            raise invalid(
                "tools",
                "this model's template asks for calls in a format that is not supported; serve it "
                "with a --chat-template in the Hermes or Llama 3 format",
            )
        ending = prompt.rstrip()
        thinking = Thinking.BEGUN if ending.endswith(THINK) else Thinking.MAYBE
        if not self._thinks or ending.endswith(END_THINK):
            thinking = Thinking.NEVER
        # A model that was not trained on tools does not know when to stop calling.
        parallel = self._knows_tools
        if request.HasField("parallel_tool_calls"):
            parallel = request.parallel_tool_calls
        calls = self._format if tool_names else None
        return Markup(thinking, calls, tool_names, parallel and not request.required_tool)


def _messages(messages: Sequence[ChatMessage], knows_developer: bool) -> list[tools.Message]:
    if len(messages) > _MAX_MESSAGES:
        raise invalid("messages", f"must be {_MAX_MESSAGES} at most")
    converted = []
    for index, given in enumerate(messages):
        if given.role not in _ROLES:
            raise invalid(f"messages[{index}].role", f"must be one of {', '.join(_ROLES)}")
        role = "system" if given.role == "developer" and not knows_developer else given.role
        optional = {
            "name": given.name,
            "tool_call_id": given.tool_call_id,
            "reasoning": given.reasoning,
            "reasoning_content": given.reasoning,
            "tool_calls": [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": _arguments(call.arguments)},
                }
                for call in given.tool_calls
            ],
        }
        present = {name: value for name, value in optional.items() if value}
        converted.append({"role": role, "content": given.content} | present)
    return converted


def _one_call_each(message: tools.Message) -> list[tools.Message]:
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", [])] or [message]


def _arguments(text: str) -> Any:
    """Templates expect an object. A call that max_tokens cut short stays the text that it is."""
    with suppress(InvalidRequest):
        return tools.json_object("arguments", text)
    return text
