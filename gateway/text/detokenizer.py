"""Turns tokens into text by way of their bytes, since a token may hold part of a character."""

import codecs
from collections.abc import Collection

from draftmesh.model.checkpoint.token_bytes import TokenBytes


class Detokenizer:
    """One answer's text, in whole characters."""

    def __init__(
        self, token_bytes: TokenBytes, hide_special: bool = True, markers: Collection[str] = ()
    ) -> None:
        """`markers` are further special tokens that stay in the text."""
        self._hidden = token_bytes.special if hide_special else frozenset()
        self._markers = markers
        self._bytes = token_bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0  # of the text so far
        self._added_at: dict[int, str] = {}  # added tokens, by where they start in it

    def add(self, token: int) -> str:
        if token in self._hidden and self._bytes[token].decode() not in self._markers:
            return ""
        text = self._utf8.decode(self._bytes[token])
        self._length += len(text)
        if added := self._bytes.added.get(token):
            self._added_at[self._length - len(added)] = added
        return text

    def is_spelt(self, marker: str, start: int) -> bool:
        """Whether the marker there is made of ordinary tokens, though it has one of its own."""
        return marker in self._bytes.added_texts and self._added_at.get(start) != marker

    def finish(self) -> str:
        """What was held back: bytes that never became a character."""
        return self._utf8.decode(b"", final=True)
