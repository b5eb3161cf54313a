"""Hides the markers that a client's texts spell, and keeps each text's length."""

import re
from collections.abc import Collection
from typing import Any

from gateway.chat_formats.format import Message

_DELIMITER = re.compile(r"""[^\w\s/.:='"\\-]""")
# The first of a run of symbols that a template's tojson, repr and upper all leave as they are.
_FIRST_STAND_IN = ord("\N{BRAILLE PATTERN DOTS-1}")


def any_of(texts: Collection[str], line_starts: Collection[str] = ()) -> re.Pattern[str]:
    """Longest first, as a tokenizer matches. With no texts it matches nothing."""
    longest_first = sorted(texts, key=len, reverse=True)
    choices = ("^" * (text in line_starts) + re.escape(text) for text in longest_first)
    return re.compile(f"({'|'.join(choices) or '(?!)'})", re.MULTILINE)


class Masking:
    """Replaces each character that delimits a marker by a harmless one."""

    def __init__(self, guarded: Collection[str], tags: set[str], markers: Collection[str]) -> None:
        """`tags` stay in all messages but a tool's result, and `markers` in an assistant's."""
        delimiters = sorted(set(_DELIMITER.findall("".join(guarded))))
        # Each has its own stand-in, or the keys "<=" and ">=" of an object would become one.
        self._table = {ord(each): _FIRST_STAND_IN + n for n, each in enumerate(delimiters)}
        self._labels = [each for each in guarded if not _DELIMITER.search(each)]
        self._tags = any_of(tags)
        self._kept = {"assistant": any_of({*tags, *markers}), "tool": any_of([])}

    def message(self, message: Message) -> Message:
        parts = self._kept.get(message["role"], self._tags).split(message["content"])
        parts[::2] = map(self.value, parts[::2])
        masked: Message = self.value(message | {"content": ""})
        return masked | {"role": message["role"], "content": "".join(parts)}

    def value(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.value(key): self.value(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.value(each) for each in value]
        if not isinstance(value, str):
            return value
        for label in self._labels:
            value = value.replace(label, chr(_FIRST_STAND_IN - 1) + label[1:])
        return value.translate(self._table)
