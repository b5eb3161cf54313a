"""Lets a parser be written as if it had all its text: it yields wherever it must wait for more."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from gateway.text.stop_strings import partial_match

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Put = Callable[[str], None]
IsSpelt = Callable[[str, int], bool]  # see Detokenizer.is_spelt

SPACE = " \t\r\n"
MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")  # such as <tool_call> or [ARGS]
_SPACES = re.compile(f"[{SPACE}]*")


class Malformed(Exception):
    """The text does not go on as its format demands."""


class Cursor:
    """Only its own token counts as a marker, where the vocabulary has one."""

    def __init__(self, is_spelt: IsSpelt | None = None) -> None:
        self._is_spelt = is_spelt or (lambda marker, start: False)
        self.text = ""
        self.at = 0  # a parser may set it back, to read something else there
        self.ended = False

    def has(self, count: int) -> Reading[bool]:
        while len(self.text) < self.at + count and not self.ended:
            yield
        return len(self.text) >= self.at + count

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        return self.text[self.at] if (yield from self.has(1)) else ""

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Reads as far as `characters`, a pattern like [a-z]*, matches."""
        start = self.at
        while (yield from self.has(1)) and (match := characters.match(self.text, self.at)):
            self.at = match.end()
            if self.at < len(self.text):
                break
        return self.text[start : self.at]

    def skip_space(self) -> Reading[None]:
        yield from self.run(_SPACES)

    def accept_exactly(self, text: str) -> Reading[bool]:
        """Reads `text` if it comes next."""
        for offset, char in enumerate(text):
            if not (yield from self.has(offset + 1)) or self.text[self.at + offset] != char:
                return False
        if MARKER.fullmatch(text) and self._is_spelt(text, self.at):
            return False
        self.at += len(text)
        return True

    def accept(self, text: str) -> Reading[bool]:
        """Reads `text` if it comes next, with any white space before its markers and words."""
        start = self.at
        for part in " ".join(MARKER.split(text)).split():
            yield from self.skip_space()
            if not (yield from self.accept_exactly(part)):
                self.at = start
                return False
        return True

    def expect(self, text: str) -> Reading[None]:
        if not (yield from self.accept(text)):
            raise Malformed

    def until(self, markers: Sequence[str], put: Put) -> Reading[str]:
        """Hands `put` the text before the first marker, and returns that marker; "" if none comes.

        The marker, and the white space before it, stay unread.
        """
        while True:
            rest = self.text[self.at :]
            found = ((start - self.at, m) for m in markers if (start := self._find(m)) >= 0)
            first, marker = min(found, default=(0, ""))
            if not marker and (self.ended or not markers):
                certain = rest
            else:
                end = first if marker else min(partial_match(rest, m) for m in markers)
                certain = rest[:end].rstrip(SPACE)
            self.at += len(certain)
            put(certain)
            if marker or self.ended:
                return marker
            yield

    def through(self, marker: str) -> Reading[str]:
        """After `until`: reads the marker, and returns it with the white space before it."""
        start = self.at
        yield from self.expect(marker)
        return self.text[start : self.at]

    def _find(self, marker: str) -> int:
        start = self.text.find(marker, self.at)
        while start >= 0 and self._is_spelt(marker, start):
            start = self.text.find(marker, start + 1)
        return start
