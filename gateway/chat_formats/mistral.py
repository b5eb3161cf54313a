"""Mistral. Models since Small 3.2 write the first form, and earlier ones the second.

[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}
[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}, {"name": "g", "arguments": {}}]
"""

import re
from hashlib import sha256

from gateway.chat_formats.calls import NAME
from gateway.chat_formats.cursor import Cursor, Reading
from gateway.chat_formats.format import ChatFormat, Message, ReasoningTags
from gateway.chat_formats.json_formats import JsonObjectFormat, NameFirstFormat

_CALLS, _ID = "[TOOL_CALLS]", "[CALL_ID]"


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


class Mistral(_Family, NameFirstFormat):
    call_begin, after_name, other_markers = _CALLS, "[ARGS]", _ID

    def read_name(self, cursor: Cursor) -> Reading[str]:
        name = yield from cursor.run(NAME)
        if (yield from cursor.accept(_ID)):
            yield from cursor.run(NAME)
        return name


class MistralList(_Family, JsonObjectFormat):
    calls_begin, separator, calls_end = f"{_CALLS}[", ", ", "]"


MISTRAL, MISTRAL_LIST = Mistral(), MistralList()
