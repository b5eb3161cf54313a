"""Gemma 4. Arguments are like JSON, with bare keys and with strings between quote tokens.

<|channel>thought
Reasoning.
<channel|><|tool_call>call:f{city:<|"|>Oslo<|"|>,days:[1,2]}<tool_call|>
"""

import re

from gateway.chat_formats import bare_values
from gateway.chat_formats.calls import NAME, Calls
from gateway.chat_formats.cursor import Cursor, Malformed, Put, Reading
from gateway.chat_formats.format import (
    ChatFormat,
    Function,
    Message,
    ReasoningTags,
    results_after_calls,
    text_as_reasoning,
    to_json,
)
from gateway.chat_formats.gemma4_values import CALL_MARKERS, IN_KEY, QUOTE, Values, write_value
from gateway.chat_formats.json_calls import MAX_DEPTH, WORD, is_json
from gateway.chat_formats.rules import Rules

_KEY = re.compile(f"{IN_KEY}*")


class Gemma4(ChatFormat):
    call_begin, call_end = CALL_MARKERS
    reasoning = ReasoningTags("<|channel>thought", "<channel|>", gap="")

    def write_call(self, call: Message) -> str:
        return f"call:{call['function']['name']}{write_value(call['function']['arguments'])}"

    def read_call(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        yield from cursor.expect("call:")
        name = yield from cursor.run(NAME)
        yield from cursor.expect("{")
        calls.begin(name)
        calls.put("{")
        yield from _read_items(cursor, calls.put, "}", depth=1)

    def call_grammar(self, rules: Rules, function: Function) -> str:
        return f"{rules.text(f'call:{function.name}')} {Values(rules, function).grammar()}"

    def history(self, messages: list[Message]) -> list[Message]:
        """Its templates put a call's text after the results, and then end the model's turn early.

        They would also write a later developer's turn under a role that the model does not know.
        """
        messages = results_after_calls(messages)
        turns = map(bare_values.with_object_arguments, map(text_as_reasoning, messages))
        return [t | {"role": "system"} if t["role"] == "developer" else t for t in turns]


GEMMA4 = Gemma4()


def _read_items(cursor: Cursor, put: Put, closing: str, depth: int) -> Reading[None]:
    """Reads the rest of an object or a list, and puts it as JSON but for the closing bracket."""
    separator = ""
    while not (yield from cursor.accept(closing)):
        if separator:
            yield from cursor.expect(",")
        put(separator)
        separator = ", "
        if closing == "}":
            yield from _read_key(cursor, put)
        yield from _read_value(cursor, put, depth)


def _read_key(cursor: Cursor, put: Put) -> Reading[None]:
    if (yield from cursor.accept(QUOTE)):
        yield from _read_string(cursor, put)
    else:  # models put a key that is no identifier between ordinary quotes too
        put(to_json((yield from cursor.run(_KEY)).strip().strip("\"'")))
    yield from cursor.expect(":")
    put(": ")


def _read_value(cursor: Cursor, put: Put, depth: int) -> Reading[None]:
    if (yield from cursor.accept(QUOTE)):
        yield from _read_string(cursor, put)
        return
    for opening, closing in ("{}", "[]"):
        if depth < MAX_DEPTH and (yield from cursor.accept(opening)):
            put(opening)
            yield from _read_items(cursor, put, closing, depth + 1)
            put(closing)
            return
    yield from cursor.skip_space()
    word = yield from cursor.run(WORD)
    if not is_json(word := bare_values.PYTHON_WORDS.get(word, word)):
        raise Malformed
    put(word)


def _read_string(cursor: Cursor, put: Put) -> Reading[None]:
    def put_escaped(text: str) -> None:
        put(to_json(text)[1:-1])

    put('"')
    # A string that lacks its closing quote must not run on into the next call.
    if (yield from cursor.until([QUOTE, *CALL_MARKERS], put_escaped)) != QUOTE:
        raise Malformed
    put_escaped((yield from cursor.through(QUOTE)).removesuffix(QUOTE))
    put('"')
