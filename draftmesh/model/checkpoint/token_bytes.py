"""The bytes that each token stands for."""

import re
from collections.abc import Collection

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a visible byte as itself, and the others as U+0100 onwards."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(0x100 + n): b for n, b in enumerate(others)}


ALPHABET = _byte_level_alphabet()


class TokenBytes(dict[int, bytes]):
    """What each token adds to a text that has already begun. Filled as tokens are met."""

    def __init__(self, tokenizer: Tokenizer, markers: Collection[str] = ()) -> None:
        """`markers` are special tokens that stay in the text, for a parser to read."""
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.added = {id_: token.content for id_, token in added.items()}
        self.added_texts = frozenset(self.added.values())
        self.special = frozenset(
            id_ for id_, token in added.items() if token.special and token.content not in markers
        )
        decoder = tokenizer.decoder
        self._byte_level = decoder is not None and decoder.decode(["Ã©"]) == "é"
        self._byte_fallback = decoder is not None and decoder.decode(["<0x41>"]) == "A"

    def __missing__(self, token: int) -> bytes:
        self[token] = self._spell(token)
        return self[token]

    def text(self, token: int) -> str:
        """As logprobs show it."""
        try:
            return self[token].decode()
        except UnicodeDecodeError:  # part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self[token])

    def _spell(self, token: int) -> bytes:
        piece: str | None = self._tokenizer.id_to_token(token)
        if piece is None:  # a padding row of the model's vocabulary
            return b""
        if self._byte_level and token not in self.added and set(piece) <= ALPHABET.keys():
            return bytes(ALPHABET[char] for char in piece)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        decoder = self._tokenizer.decoder
        # Behind another token, since decoders drop the space that starts a text.
        text: str = decoder.decode(["a", piece])[1:] if decoder else f" {piece}"
        return text.encode()
