"""The architecture `bert`, which BERT and XLM-RoBERTa both become: config, names and tokenizer."""

import re
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.gguf.header import Header
from draftmesh.model.checkpoint.gguf.names import Source, unknown_tensor
from draftmesh.model.families.bert import LAYERS

_OUTER = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "cls": "pooler.dense",
    "cls.output": "classifier",
}
_IN_LAYER = {
    **{f"attn_{name[0]}": f"attention.self.{name}" for name in ("query", "key", "value")},
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
_WORD_START = "\u2581"


def config(header: Header) -> dict[str, Any]:
    """RoBERTa's table of positions has lost the rows before its first, so it is a BERT here."""
    tensors = header.tensors
    if "cls.output.weight" in tensors and "cls.weight" not in tensors:
        raise DraftmeshError(
            f"{header.path} lacks its reranker's pooler.dense, which llama.cpp's converter drops, "
            "so its scores would be wrong; use the safetensors checkpoint"
        )
    return {
        "model_type": "bert",
        "layer_norm_eps": header.get(".attention.layer_norm_epsilon"),
        "type_vocab_size": tensors["token_types.weight"].rows,
    }


def sources(header: Header) -> dict[str, Source]:
    found = {}
    for name, stored in header.tensors.items():
        stem, _, kind = name.rpartition(".")
        module = _OUTER.get(stem)
        if (inner := re.fullmatch(r"blk\.(\d+)\.(.+)", stem)) and inner[2] in _IN_LAYER:
            module = f"{LAYERS}.{inner[1]}.{_IN_LAYER[inner[2]]}"
        if module is None:
            raise unknown_tensor(header, name)
        is_matrix = kind == "weight" and "norm" not in stem  # one of a single row may lie flat
        shape = (stored.rows, stored.shape[-1]) if is_matrix else stored.shape
        found[f"{module}.{kind}"] = Source(shape, (stored,))
    return found


def tokenizer(header: Header) -> Tokenizer:
    """WordPiece, which the file calls `bert`, or a unigram model, which it calls `t5`."""
    tokens, types = header.get("tokenizer.ggml.tokens"), header.get("tokenizer.ggml.token_type")
    special = [
        token
        for token, kind in zip(tokens, types, strict=True)
        if kind in (TokenType.CONTROL, TokenType.UNKNOWN)
    ]
    is_word_piece = header.get("tokenizer.ggml.model") == "bert"
    made = _word_piece(header, tokens, set(special)) if is_word_piece else _unigram(header, tokens)
    made.add_special_tokens(special)
    return made


def _word_piece(header: Header, tokens: list[str], special: set[str]) -> Tokenizer:
    """The file marks the pieces that start a word, and the original those that do not."""

    def original(token: str) -> str:
        if token in special:
            return token
        return token[1:] if token.startswith(_WORD_START) else f"##{token}"

    vocab = {original(token): number for number, token in enumerate(tokens)}
    made = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    # Older files do not say, but only a cased vocabulary has capitals.
    is_cased = any(token.lstrip(_WORD_START).istitle() for token in set(tokens) - special)
    made.normalizer = normalizers.BertNormalizer(
        lowercase=header.get("tokenizer.ggml.normalizer.lowercase", not is_cased),
        strip_accents=header.get("tokenizer.ggml.normalizer.strip_accents", None),
    )
    made.pre_tokenizer, made.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    made.post_processor = processors.BertProcessing(*((n, vocab[n]) for n in ("[SEP]", "[CLS]")))
    return made


def _unigram(header: Header, tokens: list[str]) -> Tokenizer:
    scores = header.get("tokenizer.ggml.scores")
    made = Tokenizer(models.Unigram([*zip(tokens, scores, strict=True)], tokens.index("<unk>")))
    if table := header.get("tokenizer.ggml.precompiled_charsmap", None):
        made.normalizer = normalizers.Precompiled(bytes(table))
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    made.pre_tokenizer, made.decoder = pre_tokenizers.Sequence(words), decoders.Metaspace()
    end, start = ((name, tokens.index(name)) for name in ("</s>", "<s>"))
    made.post_processor = processors.RobertaProcessing(end, start)
    return made
