"""Reads calls that are written in JSON. It checks the text as it arrives, so that arguments can
stream and a fault is noticed at the character where it is."""

import json
import re

from gateway.chat_formats.calls import Calls
from gateway.chat_formats.cursor import Cursor, Malformed, Reading

_PLAIN = re.compile(r'[^"\\\x00-\x1f]*')
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
WORD = re.compile(r"[\w.+-]*")
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
MAX_DEPTH = 100
_ARGUMENT_KEYS = ("arguments", "parameters")
_CALL_KEYS = ("type", "id", "name", *_ARGUMENT_KEYS)


def read_arguments(cursor: Cursor, calls: Calls) -> Reading[None]:
    """Streams a JSON object into the open call, except for its closing brace."""
    yield from cursor.skip_space()
    sent = cursor.at
    if (yield from cursor.peek()) != "{":
        raise Malformed
    try:
        for _ in _value(cursor):
            calls.put(cursor.text[sent : cursor.at])
            sent = cursor.at
            yield
    except Malformed:
        calls.put(cursor.text[sent : cursor.at])
        raise
    calls.put(cursor.text[sent : cursor.at - 1])


def read_call_object(cursor: Cursor, calls: Calls) -> Reading[None]:
    """Reads {"name": ..., "arguments": {...}}. Its arguments stream if the name comes first."""
    fields: dict[str, object] = {}
    yield from cursor.expect("{")
    key: str | None = yield from _key(cursor)
    while key is not None:
        if key not in _CALL_KEYS:
            raise Malformed
        yield from cursor.skip_space()
        follows_name = key in _ARGUMENT_KEYS and list(fields) == ["name"] and not calls.is_open
        if follows_name and (yield from cursor.peek()) == "{":
            calls.begin(fields["name"])
            yield from read_arguments(cursor, calls)
        else:
            start = cursor.at
            yield from _value(cursor)
            fields[key] = _loads(cursor.text[start : cursor.at])
        key = (yield from _key(cursor)) if (yield from _sees_another_key(cursor)) else None
    # Models often drop the outer brace, which does no harm once the arguments are whole.
    if not (yield from cursor.accept("}")) and not calls.is_open:
        raise Malformed
    if not calls.is_open:
        _put_whole(fields, calls)


def is_json(text: str) -> bool:
    cursor = Cursor()
    cursor.text, cursor.ended = text.strip(), True
    try:
        next(_value(cursor), None)
    except Malformed:
        return False
    return cursor.at == len(cursor.text)


def _put_whole(fields: dict[str, object], calls: Calls) -> None:
    arguments = next((fields[key] for key in _ARGUMENT_KEYS if fields.get(key)), {})
    if isinstance(arguments, str):
        arguments = _loads(arguments)
    text = json.dumps(arguments)
    if not (isinstance(arguments, dict) and is_json(text)):
        raise Malformed
    calls.begin(fields.get("name"))
    calls.put(text.removesuffix("}"))


def _loads(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Malformed from None


def _sees_another_key(cursor: Cursor) -> Reading[bool]:
    """Reads a comma if a key follows it. Another comma is the one between two calls."""
    if sees := (yield from cursor.accept(', "')):
        cursor.at -= 1
    return sees


def _key(cursor: Cursor) -> Reading[str]:
    yield from cursor.skip_space()
    start = cursor.at
    yield from _string(cursor)
    key = cursor.text[start + 1 : cursor.at - 1]
    yield from _punctuation(cursor, ":")
    return key


def _value(cursor: Cursor, depth: int = 0) -> Reading[None]:
    """Reads one value. The cursor never goes back, since what it has passed may have been sent."""
    yield from cursor.skip_space()
    first = yield from cursor.peek()
    if first == '"':
        yield from _string(cursor)
    elif first in ("{", "[") and depth < MAX_DEPTH:
        closing = "}" if first == "{" else "]"
        cursor.at += 1
        yield from cursor.skip_space()
        done = yield from cursor.accept_exactly(closing)
        while not done:
            if first == "{":
                yield from _key(cursor)
            yield from _value(cursor, depth + 1)
            done = (yield from _punctuation(cursor, f",{closing}")) == closing
    elif not _SCALAR.fullmatch((yield from cursor.run(WORD))):
        raise Malformed


def _string(cursor: Cursor) -> Reading[None]:
    yield from _punctuation(cursor, '"')
    while True:
        yield from cursor.run(_PLAIN)
        if (yield from cursor.accept_exactly('"')):
            return
        if (yield from cursor.has(2)) and cursor.text.startswith("\\u", cursor.at):
            yield from cursor.has(6)
        escape = _ESCAPE.match(cursor.text, cursor.at)
        if not escape:
            raise Malformed
        cursor.at = escape.end()


def _punctuation(cursor: Cursor, choices: str) -> Reading[str]:
    yield from cursor.skip_space()
    char = yield from cursor.peek()
    if not char or char not in choices:
        raise Malformed
    cursor.at += 1
    return char
