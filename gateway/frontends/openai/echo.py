"""A completion's prompt as text, and where in it each token starts."""

import re
from itertools import accumulate

from tokenizers import Tokenizer

from draftmesh.model.checkpoint.token_bytes import TokenBytes
from gateway.text.detokenizer import Detokenizer

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]*")  # some vocabularies lack them


def prompt_text(
    tokenizer: Tokenizer, spell: TokenBytes, given: str | None, token_ids: list[int]
) -> tuple[str, list[int]]:
    """The client's text, if it gave one and all of it is the prompt. Otherwise the tokens'."""
    detokenizer = Detokenizer(spell, hide_special=False)
    pieces = [detokenizer.add(token) for token in token_ids]
    if given is not None:
        [encoding] = tokenizer.encode_batch([given])  # unlike encode, it lets go of the GIL
        if encoding.ids == token_ids:
            return given, _offsets(given, pieces, encoding.offsets)
    return "".join(pieces), [0, *accumulate(map(len, pieces[:-1]))]


def _offsets(text: str, pieces: list[str], spans: list[tuple[int, int]]) -> list[int]:
    """Finds each token's text after the last one's, and else goes by the tokenizer's span.

    The spans alone may leave out a leading space, and are wrong after a dropped character.
    """
    offsets, cursor = [0], 0
    for piece, (start, end) in zip(pieces, spans, strict=True):
        skipped = _CONTROL_CHARACTERS.match(text, cursor)
        places = (cursor, skipped.end() if skipped else cursor)
        found = next((at for at in places if text.startswith(piece, at)), None)
        if found is not None:
            offsets.append(found)
            cursor = found + len(piece)
        else:  # the tokenizer normalised the text here, or added a start token
            offsets.append(max(start, offsets[-1]) if start < end else cursor)
            cursor = max(cursor, end)
    return offsets[1:]
