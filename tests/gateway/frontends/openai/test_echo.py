import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from draftmesh.model.checkpoint.token_bytes import TokenBytes
from gateway.frontends.openai.echo import prompt_text


@pytest.mark.parametrize(
    "normalizer", [normalizers.Sequence([]), normalizers.NFC(), normalizers.NFKC()], ids=str
)
@pytest.mark.parametrize(
    "start", ["red", "red\x04", "\x04\x04red", "cafe\u0301", "\ufb01ne", "\x04e\u0301\x04 é"]
)
def test_later_words_keep_their_offsets_when_text_is_dropped_or_normalised(normalizer, start):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer, tokenizer.decoder = normalizer, decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    corpus = "red green blue café cafe\u0301 \ufb01ne fine"  # so the vocabulary lacks \x04
    tokenizer.train_from_iterator([corpus], trainers.BpeTrainer(show_progress=False))
    given = f"{start} green blue"
    ids = tokenizer.encode(given).ids
    text, offsets = prompt_text(tokenizer, TokenBytes(tokenizer), given, ids)
    assert (text, len(offsets), sorted(offsets)) == (given, len(ids), offsets)
    assert offsets[-2:] == [given.index(" green"), given.index(" blue")]
