"""Against sentence-transformers itself, on two published models and on generated ones."""

import pytest
import torch
from torch.testing import assert_close

from support.checkpoints import edit_json
from support.pooling import (
    QUERY,
    TEXTS,
    Local,
    write_decoder,
    write_encoder,
    write_json,
)

pytestmark = pytest.mark.slow

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
HARD = [*TEXTS, "", " ", "Ünïcödé 🙂 [SEP] <s> tab\there", TEXTS[3] * 5, "x" * 300]
SCORING = (
    "<|start|>{% for m in messages if m.role in ('system', 'query', 'document') %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}<|end|>so"
)


@pytest.fixture(scope="module")
def library():
    import sentence_transformers

    return sentence_transformers


def with_dense(library, folder):
    """Saved by the library, so in its newest files."""
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(
        str(write_encoder(folder / "base", pooling=None)), max_seq_length=20
    )
    pooling = modules.Pooling(64, ("cls", "weightedmean"), include_prompt=False)
    parts = [first, pooling, modules.Dense(128, 24), modules.Normalize()]
    library.SentenceTransformer(modules=parts, prompts={"query": "how fast "}).save(str(folder))
    return folder


def in_lower_case(_, folder):
    write_encoder(folder, "XLMRoberta", pooling="max")
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 30, "do_lower_case": True})
    return folder


EMBEDDERS = {
    "all-MiniLM-L6-v2": lambda *_: "sentence-transformers/all-MiniLM-L6-v2",
    "no modules": lambda _, folder: write_encoder(folder, pooling=None),
    "dense": with_dense,
    "lower case": in_lower_case,
    "qwen3": lambda _, folder: write_decoder(folder),
}


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors(library, tmp_path, name):
    path = str(EMBEDDERS[name](library, tmp_path))
    theirs, ours = library.SentenceTransformer(path), Local(path)
    assert_close(ours.embed(HARD), torch.tensor(theirs.encode(HARD)), **CLOSE)
    queries = torch.tensor(theirs.encode_query(TEXTS))
    assert_close(ours.embed(prompt_name="query"), queries, **CLOSE)


def by_logits(library, folder):
    write_decoder(base := folder / "base", "ForCausalLM", vocab_size=336)
    edit_json(base / "tokenizer_config.json", chat_template=SCORING)
    prompts = {"prompts": {"query": "Find it"}, "default_prompt_name": "query"}
    library.CrossEncoder(str(base), max_length=90, **prompts).save(str(folder))
    return folder


RERANKERS = {
    "ms-marco-MiniLM-L6-v2": lambda *_: "cross-encoder/ms-marco-MiniLM-L6-v2",
    "xlm-roberta": lambda _, f: write_encoder(f, "XLMRoberta", "ForSequenceClassification"),
    "qwen3": by_logits,
}


@pytest.mark.parametrize("name", RERANKERS)
def test_scores(library, tmp_path, name):
    path = str(RERANKERS[name](library, tmp_path))
    theirs, ours = library.CrossEncoder(path), Local(path)
    for query in (QUERY, TEXTS[3] * 4):
        expected = theirs.predict([(query, text) for text in HARD])
        assert_close(ours.score(HARD, query), torch.tensor(expected), **CLOSE)
