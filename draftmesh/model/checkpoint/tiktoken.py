"""Writes the tokenizer.json that Kimi's tiktoken vocabulary stands for."""

import json
from base64 import b64decode

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.files import Files, damaged
from draftmesh.model.checkpoint.gguf.tokenizer import byte_level
from draftmesh.model.checkpoint.token_bytes import ALPHABET

VOCABULARY = "tiktoken.model"
_SETTINGS = "tokenizer_config.json"
_KIMIS_CLASS = "TikTokenTokenizer"
_RESERVED = 256  # ids after the file's own, of which the settings name some
_SPELLING = {byte: char for char, byte in ALPHABET.items()}


def tiktoken_text(files: Files) -> str | None:
    if (text := files.text(VOCABULARY)) is None:
        return None
    settings = files.json(_SETTINGS)
    # How text is split is in no file but the class's code.
    if (kind := settings.get("tokenizer_class")) != _KIMIS_CLASS:
        raise DraftmeshError(
            f"{files.model} has a tiktoken vocabulary for {kind}, and only Kimi's "
            f"{_KIMIS_CLASS} is known; add a tokenizer.json"
        )
    try:
        vocab = _ranks(text)
    except ValueError as error:
        raise damaged(files.path_of(VOCABULARY), error) from None
    try:
        added = _added_tokens(settings.get("added_tokens_decoder", {}), len(vocab))
    except (AttributeError, KeyError, TypeError):
        raise damaged(files.path_of(_SETTINGS), "an added token has no content") from None
    # tiktoken merges the two neighbours whose union has the least rank.
    merges = [
        (token[:cut], token[cut:])
        for token in vocab
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    rest = byte_level("kimi-k2", vocab, merges)
    return json.dumps({"version": "1.0", "added_tokens": added} | rest)


def _ranks(text: str) -> dict[str, int]:
    """A line has a token's bytes in base64, and its rank, which is its id."""
    lines = (line.split() for line in text.splitlines() if line.strip())
    by_rank = sorted((int(rank), b64decode(token, validate=True)) for token, rank in lines)
    vocab = {token.decode("latin-1").translate(_SPELLING): rank for rank, token in by_rank}
    if list(vocab.values()) != list(range(len(vocab))) or not ALPHABET.keys() <= vocab.keys():
        raise ValueError("it lacks some tokens")
    return vocab


def _added_tokens(named: dict[str, dict[str, object]], first: int) -> list[dict[str, object]]:
    switches = dict.fromkeys(("normalized", "lstrip", "rstrip", "single_word"), False)
    tokens = []
    for number in range(first, first + _RESERVED):
        token = named.get(str(number), {"content": f"<|reserved_token_{number}|>"})
        own = {"id": number, "content": token["content"], "special": token.get("special", True)}
        tokens.append(own | switches)
    return tokens
