"""Mistral. Models since Small 3.2 write the first form, and earlier ones the second.

[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}
[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {}}]
"""

import re
from functools import cached_property
from hashlib import sha256

from gateway.chat_formats.calls import NAME, Calls
from gateway.chat_formats.cursor import Cursor, Reading
from gateway.chat_formats.format import ChatFormat, Function, Message, ReasoningTags, to_json
from gateway.chat_formats.json_calls import read_arguments
from gateway.chat_formats.json_object import JsonObjectFormat
from gateway.chat_formats.rules import Rules

_CALLS, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


def _short_id(call_id: str) -> str:
    fits = re.fullmatch(r"[A-Za-z0-9]{9}", call_id)
    return call_id if fits else sha256(call_id.encode()).hexdigest()[:9]


class _Family(ChatFormat):
    reasoning = ReasoningTags("[THINK]", "[/THINK]", gap="")

    def history(self, messages: list[Message]) -> list[Message]:
        """Its templates refuse a call id that is not nine letters or digits."""
        turns = [dict(message) for message in messages]
        for turn in turns:
            if turn["role"] == "tool":
                turn["tool_call_id"] = _short_id(turn.get("tool_call_id", ""))
            if calls := turn.get("tool_calls"):
                turn["tool_calls"] = [call | {"id": _short_id(call["id"])} for call in calls]
        return turns


class Mistral(_Family):
    call_begin = _CALLS

    def write_call(self, call: Message) -> str:
        return f"{call['function']['name']}{_ARGUMENTS}{to_json(call['function']['arguments'])}"

    def read_call(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.skip_space()
        name = yield from cursor.run(NAME)
        if (yield from cursor.accept(_ID)):
            yield from cursor.run(NAME)
        yield from cursor.expect(_ARGUMENTS)
        calls.begin(name)
        yield from read_arguments(cursor, calls)

    def call_grammar(self, rules: Rules, function: Function) -> str:
        return f"{rules.text(function.name + _ARGUMENTS)} {rules.json(function.schema)}"

    @cached_property
    def markers(self) -> frozenset[str]:
        return frozenset({_CALLS, _ID, _ARGUMENTS})


class MistralList(_Family, JsonObjectFormat):
    calls_begin, separator, calls_end = f"{_CALLS}[", ", ", "]"


MISTRAL, MISTRAL_LIST = Mistral(), MistralList()
