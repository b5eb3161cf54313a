"""Splits an answer into reasoning, text and tool calls, the same however it arrives in pieces."""

import json
import re
import secrets
from collections.abc import Callable

from draftmesh.v1.gateway_pb2 import GenerateResponse
from gateway.chat_formats.cursor import Cursor, Reading
from gateway.chat_formats.markup import (
    CALL,
    END_CALL,
    END_THINK,
    THINK,
    CallFormat,
    Markup,
    Thinking,
)

_SPACE = " \t\r\n"
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = {"type", "id", "name", *_ARGUMENT_KEYS}
_CALL_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*')


class _Nesting:
    """Follows the braces of a JSON text, a character at a time."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = self._escaped = False

    def add(self, char: str) -> None:
        if self._escaped:
            self._escaped = False
        elif char == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = char == "\\"
        else:
            self.depth += (char == "{") - (char == "}")


class ChatParser:
    """Whatever looks like a call but is none, or calls an unknown tool, stays text."""

    def __init__(self, markup: Markup) -> None:
        self.calls = 0
        self.done = False  # the one call that was allowed is complete
        self._markup = markup
        self._cursor = Cursor()
        self._out = GenerateResponse()
        self._reading = self._answer()

    def add(self, piece: str, out: GenerateResponse, last: bool = False) -> None:
        """Adds to `out` all that is now certain."""
        self._out = out
        self._cursor.text += piece
        self._cursor.ended = last
        next(self._reading, None)

    def _answer(self) -> Reading[None]:
        cursor, markup = self._cursor, self._markup
        thinks = markup.thinking is Thinking.BEGUN
        if markup.thinking is not Thinking.NEVER and (
            end := (yield from cursor.sees(THINK, _SPACE))
        ):
            cursor.take(end)
            thinks = True
        if thinks:
            cursor.take((yield from cursor.span("\n")))
            yield from cursor.copy_until(END_THINK, self._put_reasoning)
            cursor.take((yield from cursor.span("\n")))
        if markup.calls is CallFormat.HERMES:
            yield from self._hermes_calls()
        elif markup.calls is CallFormat.LLAMA3:
            yield from self._llama_calls()
        if not self.done:
            yield from cursor.copy(self._put_text)

    def _hermes_calls(self) -> Reading[None]:
        cursor = self._cursor
        while not self.done and (opening := (yield from cursor.copy_until(CALL, self._put_text))):
            if (yield from self._call()):
                cursor.take((yield from cursor.sees(END_CALL, _SPACE)))
                cursor.take((yield from cursor.span(_SPACE)))
            else:
                self._put_text(opening)

    def _llama_calls(self) -> Reading[None]:
        while not self.done and (yield from self._call()):
            self._cursor.take((yield from self._cursor.span(_SPACE + ";,")))

    def _call(self) -> Reading[bool]:
        """Reads a call if one comes next, and takes nothing otherwise."""
        cursor, nesting = self._cursor, _Nesting()
        end = yield from cursor.sees("{", _SPACE)
        if not end:
            return False
        start = end - 1
        nesting.add("{")
        while nesting.depth and (yield from cursor.has(end + 1)):
            char = cursor.text[end]
            head = char == "{" and _CALL_HEAD.fullmatch(cursor.text, start, end)
            if head and head[1] in self._markup.tool_names:  # the usual order, which can stream
                cursor.take(end)
                self._begin_call(head[1])
                yield from self._copy_object(_Nesting(), self._put_arguments)
                yield from self._copy_object(nesting, lambda rest: None)
                break
            nesting.add(char)
            end += 1
        else:
            if not self._whole_call(cursor.text[start:end]):
                return False
            cursor.take(end)
        self.done = not self._markup.parallel_calls
        return True

    def _copy_object(self, nesting: _Nesting, put: Callable[[str], None]) -> Reading[None]:
        while (yield from self._cursor.has(1)):
            char = self._cursor.take(1)
            nesting.add(char)
            put(char)
            if not nesting.depth:
                return

    def _whole_call(self, text: str) -> bool:
        try:
            call = json.loads(text)
            arguments: object = next((call[key] for key in _ARGUMENT_KEYS if call.get(key)), {})
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            return False
        named = str(call.get("name")) in self._markup.tool_names
        if not named or call.keys() - _CALL_KEYS or not isinstance(arguments, dict):
            return False
        self._begin_call(str(call["name"]))
        self._put_arguments(json.dumps(arguments))
        return True

    def _begin_call(self, name: str) -> None:
        self._out.tool_calls.add(index=self.calls, id=f"call_{secrets.token_hex(12)}", name=name)
        self.calls += 1

    def _put_arguments(self, text: str) -> None:
        if not self._out.tool_calls:
            self._out.tool_calls.add(index=self.calls - 1)
        self._out.tool_calls[-1].arguments += text

    def _put_text(self, text: str) -> None:
        self._out.text += text

    def _put_reasoning(self, text: str) -> None:
        self._out.reasoning += text
