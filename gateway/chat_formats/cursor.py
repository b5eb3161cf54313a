"""Lets a parser be written as if it had all its text: it yields wherever it must wait for more."""

from collections.abc import Callable, Generator
from typing import TypeVar

from gateway.text.stop_strings import partial_match

Result = TypeVar("Result")
Reading = Generator[None, None, Result]


class Cursor:
    def __init__(self) -> None:
        self.text = ""  # arrived, and not yet taken
        self.ended = False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def has(self, count: int) -> Reading[bool]:
        while len(self.text) < count and not self.ended:
            yield
        return len(self.text) >= count

    def span(self, characters: str) -> Reading[int]:
        """How many of `characters` the text starts with."""
        count = 0
        while (yield from self.has(count + 1)) and self.text[count] in characters:
            count += 1
        return count

    def sees(self, marker: str, after: str) -> Reading[int]:
        """Where `marker` ends, if only characters of `after` come before it; else 0."""
        start = yield from self.span(after)
        for end, char in enumerate(marker, start + 1):
            if not (yield from self.has(end)) or self.text[end - 1] != char:
                return 0
        return start + len(marker)

    def copy(self, put: Callable[[str], None]) -> Reading[None]:
        while (yield from self.has(1)):
            put(self.take(len(self.text)))

    def copy_until(self, marker: str, put: Callable[[str], None]) -> Reading[str]:
        """Takes and returns the marker with the white space before it; "" if it never comes."""
        while (start := self.text.find(marker)) < 0:
            if self.ended:
                put(self.take(len(self.text)))
                return ""
            put(self.take(len(self.text[: partial_match(self.text, marker)].rstrip())))
            yield
        before = self.take(len(self.text[:start].rstrip()))
        put(before)
        return self.take(start - len(before) + len(marker))
