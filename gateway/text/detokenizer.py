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

    def add(self, token: int) -> str:
        if token in self._hidden and self._bytes[token].decode() not in self._markers:
            return ""
        return self._utf8.decode(self._bytes[token])

    def finish(self) -> str:
        """What was held back: bytes that never became a character."""
        return self._utf8.decode(b"", final=True)
