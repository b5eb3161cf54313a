"""Reads calls that are written in JSON. It checks the text as it arrives, so that arguments can
stream and a fault is noticed at the character where it is.

A raw control character or a stray backslash in a string has only one meaning, so it is escaped.
"""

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

_Faults = list[int]  # the places of characters that must be escaped


def read_arguments(cursor: Cursor, calls: Calls) -> Reading[None]:
    """Streams a JSON object into the open call, except for its closing brace."""
    yield from cursor.skip_space()
    sent, faults = cursor.at, _Faults()
    if (yield from cursor.peek()) != "{":
        raise Malformed
    try:
        for _ in _value(cursor, faults):
            calls.put(_mended(cursor, sent, faults))
            sent = cursor.at
            yield
    except Malformed:
        calls.put(_mended(cursor, sent, faults))
        raise
    calls.put(_mended(cursor, sent, faults)[:-1])


def read_call_object(cursor: Cursor, calls: Calls) -> Reading[None]:
    """Reads {"name": ..., "arguments": {...}}. Its arguments stream if the name comes first."""
    fields: dict[str, object] = {}
    yield from cursor.expect("{")
    key: str | None = yield from _key(cursor, [])
    while key is not None:
        if key not in _CALL_KEYS:
            raise Malformed
        yield from cursor.skip_space()
        follows_name = key in _ARGUMENT_KEYS and list(fields) == ["name"] and not calls.is_open
        if follows_name and (yield from cursor.peek()) == "{":
            calls.begin(fields["name"])
            yield from read_arguments(cursor, calls)
        else:
            start, faults = cursor.at, _Faults()
            yield from _value(cursor, faults)
            fields[key] = _loads(_mended(cursor, start, faults))
        key = (yield from _key(cursor, [])) if (yield from _sees_another_key(cursor)) else None
    # Models often drop the outer brace, which does no harm once the arguments are whole.
    if not (yield from cursor.accept("}")) and not calls.is_open:
        raise Malformed
    if not calls.is_open:
        _put_whole(fields, calls)


def is_json(text: str) -> bool:
    return mended_json(text) == text.strip()


def mended_json(text: str) -> str | None:
    """None unless the text is one JSON value."""
    cursor, faults = Cursor(), _Faults()
    cursor.text, cursor.ended = text.strip(), True
    try:
        next(_value(cursor, faults), None)
    except Malformed:
        return None
    return _mended(cursor, 0, faults) if cursor.at == len(cursor.text) else None


def _mended(cursor: Cursor, start: int, faults: _Faults) -> str:
    """What has been read since `start`. It empties `faults`."""
    pieces = []
    for at in faults:
        pieces += [cursor.text[start:at], json.dumps(cursor.text[at])[1:-1]]
        start = at + 1
    faults.clear()
    return "".join([*pieces, cursor.text[start : cursor.at]])


def _put_whole(fields: dict[str, object], calls: Calls) -> None:
    arguments = next((fields[key] for key in _ARGUMENT_KEYS if fields.get(key)), {})
    if isinstance(arguments, str):
        arguments = _loads(mended_json(arguments) or "")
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


def _key(cursor: Cursor, faults: _Faults) -> Reading[str]:
    yield from cursor.skip_space()
    start = cursor.at
    yield from _string(cursor, faults)
    key = cursor.text[start + 1 : cursor.at - 1]
    yield from _punctuation(cursor, ":")
    return key


def _value(cursor: Cursor, faults: _Faults, depth: int = 0) -> Reading[None]:
    """Reads one value. The cursor never goes back, since what it has passed may have been sent."""
    yield from cursor.skip_space()
    first = yield from cursor.peek()
    if first == '"':
        yield from _string(cursor, faults)
    elif first in ("{", "[") and depth < MAX_DEPTH:
        closing = "}" if first == "{" else "]"
        cursor.at += 1
        yield from cursor.skip_space()
        done = yield from cursor.accept_exactly(closing)
        while not done:
            if first == "{":
                yield from _key(cursor, faults)
            yield from _value(cursor, faults, depth + 1)
            done = (yield from _punctuation(cursor, f",{closing}")) == closing
    elif not _SCALAR.fullmatch((yield from cursor.run(WORD))):
        raise Malformed


def _string(cursor: Cursor, faults: _Faults) -> Reading[None]:
    yield from _punctuation(cursor, '"')
    while True:
        yield from cursor.run(_PLAIN)
        if (yield from cursor.accept_exactly('"')):
            return
        if not (yield from cursor.has(2)):
            raise Malformed
        if cursor.text.startswith("\\u", cursor.at):
            yield from cursor.has(6)
        if escape := _ESCAPE.match(cursor.text, cursor.at):
            cursor.at = escape.end()
        else:
            faults.append(cursor.at)
            cursor.at += 1


def _punctuation(cursor: Cursor, choices: str) -> Reading[str]:
    yield from cursor.skip_space()
    char = yield from cursor.peek()
    if not char or char not in choices:
        raise Malformed
    cursor.at += 1
    return char
