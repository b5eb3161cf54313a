"""Kimi's vocabulary, against tiktoken itself."""

import json
import random
from base64 import b64encode

import pytest
import tiktoken

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.vocabulary import Vocabulary
from support.checkpoints import edit_json
from support.gguf_files import write_gguf

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, SUFFIX = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{SUFFIX}|{LEAD}{UPPER}+{LOWER}*{SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = [*"abAB12 \n/.'s", "  ", "中", "文", "の", "é", "\u0301", "\r\n", "😀"]


def texts(seed, count, pieces=PIECES):
    rng = random.Random(seed)
    return ["".join(rng.choices(pieces, k=rng.randint(1, 30))) for _ in range(count)]


def invented_ranks():
    """Tokens span the pattern's cuts too, so that a missing cut shows."""
    ranks, rng = {bytes([n]): n for n in range(256)}, random.Random(0)
    for data in (text.encode() for text in texts(0, 600)):
        start = rng.randrange(len(data))
        for end in range(start + 2, start + 8):
            ranks.setdefault(data[start:end], len(ranks))
    return ranks


RANKS = invented_ranks()
NAMED = {"[BOS]": len(RANKS), "[EOS]": len(RANKS) + 1, "<|im_end|>": len(RANKS) + 3}


@pytest.fixture
def kimi(copy):
    (copy / "tokenizer.json").rename(copy / "other.json")
    lines = (f"{b64encode(token).decode()} {rank}\n" for token, rank in RANKS.items())
    (copy / "tiktoken.model").write_text("".join(lines))
    added = {str(n): {"content": text, "special": True} for text, n in NAMED.items()}
    settings = {"tokenizer_class": "TikTokenTokenizer", "bos_token": "[BOS]", "eos_token": "[EOS]"}
    edit_json(copy / "tokenizer_config.json", added_tokens_decoder=added, **settings)
    return copy


def assert_tiktokens_ids(model):
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens=NAMED)
    ours = Vocabulary(Checkpoint(str(model))).tokenizer
    for text in texts(1, 500, [*PIECES, "<|im_end|>"]):
        ids = theirs.encode(text, allowed_special="all")
        assert ours.encode(text).ids == ids, text
        assert ours.decode(ids, skip_special_tokens=False) == text


def test_the_vocabulary_gives_tiktokens_ids(kimi):
    assert_tiktokens_ids(kimi)


def test_a_gguf_file_with_kimis_pre_tokenizer_does_too(kimi, target, tmp_path):
    tokenizer = Vocabulary(Checkpoint(str(kimi))).tokenizer
    tokens = list(map(tokenizer.id_to_token, range(tokenizer.get_vocab_size())))

    def replace(writer):
        writer.add_tokenizer_pre("kimi-k2")
        writer.add_token_list(tokens)
        writer.add_token_types([1] * len(RANKS) + [3] * 256)
        writer.add_token_merges(
            list(map(" ".join, json.loads(tokenizer.to_str())["model"]["merges"]))
        )

    assert_tiktokens_ids(write_gguf(target, tmp_path / "m.gguf", edit=replace))


def test_another_class_or_a_cut_file_is_refused(kimi):
    path = kimi / "tiktoken.model"
    for text in ("", path.read_text()[:1003], "version https://git-lfs.github.com/spec/v1\n"):
        path.write_text(text)
        with pytest.raises(DraftmeshError, match=r"tiktoken\.model is damaged"):
            Vocabulary(Checkpoint(str(kimi)))
    edit_json(kimi / "tokenizer_config.json", tokenizer_class="QWenTokenizer")
    with pytest.raises(DraftmeshError, match="tiktoken vocabulary for QWenTokenizer"):
        Vocabulary(Checkpoint(str(kimi)))
