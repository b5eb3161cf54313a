import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from draftmesh.model.checkpoint.token_bytes import TokenBytes
from gateway.text.detokenizer import Detokenizer

TEXT = "a naïve 😀 café, 日本語 and  a <s> tea"


def sentencepiece_style():
    """As Llama 2 and Mistral have it: a marker for the space, and bytes for the rest."""
    pieces = ["▁", "a", "▁a", "t", "e", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


@pytest.fixture
def byte_level(target):
    return Tokenizer.from_file(str(target / "tokenizer.json"))


def pieces(tokenizer, tokens):
    detokenizer = Detokenizer(TokenBytes(tokenizer))
    return [*map(detokenizer.add, tokens), detokenizer.finish()]


def test_the_answer_continues_the_prompt_in_whole_characters(byte_level):
    for tokenizer in (byte_level, sentencepiece_style()):
        ids = tokenizer.encode(TEXT).ids
        for cut in range(1, len(ids)):
            before = tokenizer.decode(ids[:cut])
            if "\ufffd" not in before:
                assert before + "".join(pieces(tokenizer, ids[cut:])) == tokenizer.decode(ids)


def test_pieces_of_any_bytes_join_to_the_unstreamed_text(byte_level):
    rng = random.Random(0)
    for _ in range(300):
        ids = rng.choices(range(byte_level.get_vocab_size()), k=rng.randrange(20))
        assert "".join(pieces(byte_level, ids)) == byte_level.decode(ids)
