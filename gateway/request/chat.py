"""Turns chat messages into a prompt, and works out the markup that the answer will use."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from draftmesh.model.checkpoint.chat_template import ChatTemplate, Refused
from draftmesh.v1.gateway_pb2 import ChatMessage, GenerateRequest, TokenizeRequest
from gateway.chat_formats import FORMATS
from gateway.chat_formats.calls import Schema
from gateway.chat_formats.format import Message, ReasoningTags, result_in_user_turn, to_json
from gateway.chat_formats.hermes import HERMES
from gateway.chat_formats.markup import Markup, Thinking
from gateway.errors import InvalidRequest, invalid
from gateway.request import limits, tools
from gateway.request.format_choice import TOOL, choose_format, knows_calls
from gateway.request.images.marks import NO_IMAGES, ImageMarks
from gateway.request.masking import Masking
from gateway.request.turn_order import TurnOrder
from gateway.request.variables import Variables

ChatRequest = GenerateRequest | TokenizeRequest

_ROLES = ("system", "developer", "user", "assistant", "tool")
_CUT = "THE-ANSWER-GOES-ON-FROM-HERE"


class Chat:
    def __init__(
        self,
        template: ChatTemplate,
        tool_template: ChatTemplate,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        default_variables: str = "",
    ) -> None:
        self.source = template.source + tool_template.source
        self._template, self._tool_template = template, tool_template
        self._turn_order = TurnOrder.of(template)
        self._tool_turn_order = TurnOrder.of(tool_template, [TOOL])
        self._variables = Variables(template, default_variables)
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

    def render(
        self, request: ChatRequest, masking: Masking | None = None, images: ImageMarks = NO_IMAGES
    ) -> str:
        template = self._tool_template if request.tools else self._template
        turn_order = self._tool_turn_order if request.tools else self._turn_order
        variables = self._variables.of(request)
        messages = _messages(request.messages, turn_order.developer)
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
        if variables.get("documents") and "documents" not in template.variables:
            lines = ["<documents>", to_json(variables["documents"]), "</documents>"]
            messages = tools.with_instructions(messages, lines)
        messages = turn_order.fit(messages)
        variables = chat_format.variables(variables | {"tools": described or None})
        try:
            text = limits.render_in_time(lambda: images.render(template, messages, variables))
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
        thinking, budget = self._thinking(request, prompt.rstrip()), request.thinking_token_budget
        if budget < -1:
            raise invalid("thinking_token_budget", "must be -1, or 0 or more")
        has_budget = request.HasField("thinking_token_budget") and budget != -1
        return Markup(
            thinking,
            self._format if schemas else None,
            schemas,
            parallel and (self._format or HERMES).parallel and not request.required_tool,
            self._tags,
            budget if has_budget and thinking is not Thinking.NEVER else None,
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
