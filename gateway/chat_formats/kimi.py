"""Kimi K2. A call's id holds the tool's name, and counts the conversation's calls.

<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"a": 1}<|tool_call_end|>
"""

import re
from itertools import count

from gateway.chat_formats.calls import NAME
from gateway.chat_formats.cursor import Cursor, Reading
from gateway.chat_formats.format import Function, Message, to_json
from gateway.chat_formats.json_formats import NameFirstFormat
from gateway.chat_formats.rules import Rules, literal

_ARGUMENTS = "<|tool_call_argument_begin|>"


class Kimi(NameFirstFormat):
    calls_begin, calls_end = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    call_begin, call_end = "<|tool_call_begin|>", "<|tool_call_end|>"
    other_openings = (call_begin,)
    after_name = _ARGUMENTS

    def write_call(self, call: Message) -> str:
        return f"{call['id']}{_ARGUMENTS}{to_json(call['function']['arguments'])}"

    def read_name(self, cursor: Cursor) -> Reading[str]:
        return re.sub(r"^functions\.|:\d+$", "", (yield from cursor.run(NAME)))

    def call_grammar(self, rules: Rules, function: Function) -> str:
        call_id = f"{literal(f'functions.{function.name}:')} /[0-9]{{1,5}}/"
        return f"{rules.terminal(call_id)} {rules.text(_ARGUMENTS)} {rules.json(function.schema)}"

    def history(self, messages: list[Message]) -> list[Message]:
        """The model copies the form of earlier ids, so they must be its own."""
        turns, numbers = [dict(message) for message in messages], count()
        renamed: dict[str, str] = {}
        for turn in turns:
            if turn.get("tool_call_id") in renamed:
                turn["tool_call_id"] = renamed[turn["tool_call_id"]]
            if "tool_calls" in turn:
                turn["tool_calls"] = [dict(call) for call in turn["tool_calls"]]
                for call in turn["tool_calls"]:
                    own_id = f"functions.{call['function']['name']}:{next(numbers)}"
                    renamed[call["id"]] = own_id
                    call["id"] = own_id
        return turns


KIMI = Kimi()
