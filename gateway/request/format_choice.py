"""Finds the chat format of a template."""

import json

from draftmesh.model.checkpoint.chat_template import ChatTemplate, Refused
from draftmesh.v1.gateway_pb2 import GenerateResponse
from gateway.chat_formats import FORMATS
from gateway.chat_formats.format import ChatFormat, Message
from gateway.chat_formats.hermes import HERMES
from gateway.chat_formats.markup import Markup
from gateway.chat_formats.parser import ChatParser

_NAME, _ARGUMENTS = "find_city", {"city": "Oslo", "days": [1, 2]}
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "array"}}}
TOOL = {"type": "function", "function": {"name": _NAME, "description": "", "parameters": _SCHEMA}}
_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": _NAME, "arguments": _ARGUMENTS},
}
_QUESTION, _RESULT = "The question.", "The result."
_CONVERSATION: list[Message] = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _RESULT, "name": _NAME, "tool_call_id": _CALL["id"]},
]


def knows_calls(template: ChatTemplate) -> bool:
    return "tools" in template.variables or "tool_calls" in template.source


def choose_format(template: ChatTemplate, name: str = "auto") -> ChatFormat | None:
    """None if the template writes calls in no format of ours, unless `name` insists on one."""
    rows = [row for row in FORMATS if name in ("auto", row[0])]
    source = template.source if knows_calls(template) else ""
    named = [chat_format for _, texts, chat_format in rows if all(t in source for t in texts)]
    if name != "auto":  # one that has several rows is narrowed by the template
        return named[0] if named else rows[-1][2]
    if not knows_calls(template):
        return HERMES  # which is then described to the model in words
    return next((each for each in named if not _contradicts(template, each)), None)


def _contradicts(template: ChatTemplate, chat_format: ChatFormat) -> bool:
    """Whether the template writes a call that does not parse back. Families share markers."""
    try:
        text = template.render(chat_format.history(_CONVERSATION), {"tools": [TOOL]})
    except Refused:
        return False
    turn = text.rpartition(_QUESTION)[2].partition(_RESULT)[0]
    # Where the model's part of the turn starts is not known.
    starts = range(turn.find("Oslo"))
    return bool(starts) and not any(_is_the_call(turn[start:], chat_format) for start in starts)


def _is_the_call(text: str, chat_format: ChatFormat) -> bool:
    parser = ChatParser(Markup(calls=chat_format, tools={_NAME: _SCHEMA}, parallel_calls=False))
    parser.finish(text, parsed := GenerateResponse())
    return parser.called and json.loads(parsed.tool_calls[0].arguments) == _ARGUMENTS
