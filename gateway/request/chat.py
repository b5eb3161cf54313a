"""Turns chat messages into a prompt, and works out the markup that the answer will use."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from draftmesh.model.checkpoint.chat_template import ChatTemplate, Refused
from draftmesh.v1.gateway_pb2 import ChatMessage, GenerateRequest, TokenizeRequest
from gateway.chat_formats import FORMATS
from gateway.chat_formats.calls import Schema
from gateway.chat_formats.format import Message, ReasoningTags, result_in_user_turn
from gateway.chat_formats.hermes import HERMES
from gateway.chat_formats.markup import Markup, Thinking
from gateway.errors import InvalidRequest, invalid
from gateway.request import limits, tools
from gateway.request.format_choice import choose_format, knows_calls
from gateway.request.masking import Masking
from gateway.request.turn_order import TurnOrder

ChatRequest = GenerateRequest | TokenizeRequest

_ROLES = ("system", "developer", "user", "assistant", "tool")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # templates know it by one name or the other
_CUT = "THE-ANSWER-GOES-ON-FROM-HERE"


class Chat:
    def __init__(
        self,
        template: ChatTemplate,
        tool_template: ChatTemplate,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> None:
        self.source = template.source + tool_template.source
        self._template, self._tool_template = template, tool_template
        self._turn_orders = {each: TurnOrder.of(each) for each in (template, tool_template)}
        self._format = choose_format(tool_template, tool_call_parser)
        self._tags = (self._format or HERMES).reasoning
        if not _mentions(template, self._tags):
            self._tags = ReasoningTags()
        self._thinks = reasoning_parser != "none" and (
            reasoning_parser != "auto" or _mentions(template, self._tags)
        )

    @property
    def markers(self) -> frozenset[str]:
        """What the model itself may write in a turn, for reasoning and calls."""
        if self._tags.channels:  # those markers would start a turn
            return frozenset()
        return Markup(Thinking.MAYBE, self._format, tags=self._tags).markers

    def render(self, request: ChatRequest, masking: Masking | None = None) -> str:
        template = self._tool_template if request.tools else self._template
        variables = _variables(request)
        messages = _messages(request.messages, self._turn_orders[template].developer)
        described = tools.describe(request.tools)
        if masking:
            messages = [masking.message(message) for message in messages]
            variables, described = masking.value(variables), masking.value(described)
        if request.continue_final_message:
            messages[-1]["content"] += _CUT
        chat_format = self._format or HERMES
        messages = chat_format.history(messages)
        if "tool_calls" not in template.source:
            messages = [chat_format.calls_in_content(message) for message in messages]
        if not knows_calls(template):
            messages = [result_in_user_turn(message) for message in messages]
        if described and "tools" not in template.variables:
            messages, described = tools.in_system_turn(messages, described, chat_format), []
        messages = self._turn_orders[template].fit(messages)
        variables = chat_format.variables(variables | {"tools": described or None})
        try:
            text = limits.render_in_time(lambda: template.render(messages, variables))
        except Refused as error:
            raise invalid("messages", str(error)) from None
        if request.continue_final_message:
            text, cut, _ = text.rpartition(_CUT)
            if not cut:
                raise invalid("continue_final_message", "the chat template drops the last message")
        return text

    def markup(
        self, request: GenerateRequest, prompt: str, schemas: Mapping[str, Schema]
    ) -> Markup:
        """`schemas` are those of the tools that may be called, by name."""
        if schemas and self._format is None:
            names = ", ".join(sorted({name for name, _, _ in FORMATS}))
            raise invalid(
                "tools",
                "this model's template asks for calls in a format that is not supported; serve it "
                f"with a --chat-template in one of these formats: {names}",
            )
        # A model that was not trained on tools does not know when to stop calling.
        parallel = knows_calls(self._tool_template)
        if request.HasField("parallel_tool_calls"):
            parallel = request.parallel_tool_calls
        return Markup(
            self._thinking(request, prompt.rstrip()),
            self._format if schemas else None,
            schemas,
            parallel and (self._format or HERMES).parallel and not request.required_tool,
            self._tags,
        )

    def _thinking(self, request: GenerateRequest, prompt: str) -> Thinking:
        tags = self._tags
        if tags.channels:  # no answer can be read without them
            return Thinking.NEVER if request.continue_final_message else Thinking.MAYBE
        if not self._thinks or prompt.endswith(tags.end):
            return Thinking.NEVER
        if request.continue_final_message and (begun := request.messages[-1].content):
            is_open = begun.rfind(tags.begin) > begun.rfind(tags.end)
            return Thinking.BEGUN if is_open else Thinking.NEVER
        return Thinking.BEGUN if prompt.endswith(tags.begin) else Thinking.MAYBE


def _mentions(template: ChatTemplate, tags: ReasoningTags) -> bool:
    return tags.begin in template.source or tags.end in template.source


def _variables(request: ChatRequest) -> dict[str, Any]:
    given = tools.json_object("chat_template_kwargs", request.chat_template_kwargs)
    if reserved := sorted(given.keys() & {"messages", "tools"}):
        raise invalid("chat_template_kwargs", f"{reserved[0]} is a field of the request itself")
    variables: dict[str, Any] = {}
    switches = [given[name] for name in _THINKING_SWITCHES if name in given]
    if effort := request.reasoning_effort:
        if effort not in _EFFORTS:
            raise invalid("reasoning_effort", f"must be one of {', '.join(_EFFORTS)}")
        variables["reasoning_effort"] = effort
        switches.append(effort != "none")
    if switches:
        variables |= dict.fromkeys(_THINKING_SWITCHES, switches[0])
    variables |= given
    if request.continue_final_message:
        if request.add_generation_prompt:
            raise invalid("continue_final_message", "needs add_generation_prompt to be false")
        if request.messages[-1].tool_calls:
            raise invalid("continue_final_message", "the last message must have no tool calls")
    if request.continue_final_message or request.HasField("add_generation_prompt"):
        variables["add_generation_prompt"] = request.add_generation_prompt
    return variables


def _messages(messages: Sequence[ChatMessage], knows_developer: bool) -> list[Message]:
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


def _arguments(text: str) -> Any:
    """Templates expect an object. A call that max_tokens cut short stays the text that it is."""
    with suppress(InvalidRequest):
        return tools.json_object("arguments", text)
    return text
