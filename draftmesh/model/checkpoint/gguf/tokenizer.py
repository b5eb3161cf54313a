"""Writes the tokenizer's files and the sampling defaults that GGUF metadata stands for."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.gguf import bert
from draftmesh.model.checkpoint.gguf.header import Header

Json = dict[str, Any]


@dataclass(frozen=True)
class _ByteLevel:
    """What a file leaves unsaid about a byte-level BPE: it has only a name for all this."""

    patterns: tuple[str, ...]  # each splits the pieces that the one before has left
    nfc: bool = False
    whole_words: bool = False  # a piece that is a token is taken without merging
    adds_start: bool = False  # if the file does not say


_SUFFIXES = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _words(digits: int, letters: str = r"\p{L}") -> tuple[str]:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return (rf"{_SUFFIXES}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}|{signs}|{_SPACES}",)


def _cased_words(digits: int, suffix: str) -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


def _kimis_words() -> tuple[str]:
    """Han characters form words of their own."""
    upper, lower = (rf"[{each}&&[^\p{{Han}}]]" for each in (_UPPER, _LOWER))
    words = f"{_LEAD}{upper}*{lower}+{_SUFFIXES}?|{_LEAD}{upper}+{lower}*{_SUFFIXES}?"
    return (rf"\p{{Han}}+|{words}|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",)


_DEEPSEEK_V2 = (
    r"[\r\n]",
    r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _CJK,
    r"\p{N}",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)
# By `tokenizer.ggml.pre`.
_BYTE_LEVEL = {
    name: rules
    for names, rules in {
        "gpt-2 phi-2": _ByteLevel((_GPT2,)),
        "olmo mpt": _ByteLevel((_GPT2,), nfc=True),
        "smollm starcoder refact": _ByteLevel((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3": _ByteLevel(_words(3), whole_words=True, adds_start=True),
        "smaug-bpe glm4": _ByteLevel(_words(3), whole_words=True),
        "dbrx": _ByteLevel(_words(3)),
        "qwen2 deepseek-r1-qwen": _ByteLevel(_words(1), nfc=True),
        "qwen35": _ByteLevel(_words(1, r"\p{L}\p{M}"), nfc=True),
        "tekken pixtral": _ByteLevel(_cased_words(1, ""), whole_words=True, adds_start=True),
        "gpt-4o minimax-m2": _ByteLevel(_cased_words(3, f"{_SUFFIXES}?")),
        "kimi-k2": _ByteLevel(_kimis_words(), whole_words=True),
        "deepseek-coder": _ByteLevel((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
        "deepseek-llm": _ByteLevel(_DEEPSEEK_V2),
        "deepseek-v3": _ByteLevel(_DEEPSEEK_V3),
    }.items()
    for name in names.split()
}
_SPACE = "\u2581"
# A file names one end token, or three. Its model's others are known by their text.
_END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|return|>", "<|call|>"),
)
# Published files give some of these the type of ordinary text.
_CONTROL_TOKENS = {
    *_END_TOKENS,
    *("<start_of_turn>", "<|im_start|>", "<|channel>", "<channel|>", '<|"|>'),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
}
_ADDED = {TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN}
_NAMED = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def tokenizer(header: Header) -> Json:
    if header.architecture == "bert":
        return dict(json.loads(bert.tokenizer(header).to_str()))
    tokens, types = _tokens(header)
    if (model := header.get("tokenizer.ggml.model")) == "llama":
        tokens = [token.replace(" ", _SPACE) for token in tokens]
    elif model not in ("gemma4", "gpt2"):
        raise _unsupported(header, f"the tokenizer {model}", "gemma4, gpt2, llama")
    vocab = {token: number for number, token in reversed(list(enumerate(tokens)))}
    # Phi-3's tokens swallow the spaces after them, and no key says so.
    strips = model == "llama" and header.architecture == "phi3"
    added = [
        {
            "id": number,
            "content": token,
            "special": kind != TokenType.USER_DEFINED,
            "normalized": model == "llama" and set(token) == {_SPACE},
            "rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            "lstrip": False,
            "single_word": False,
        }
        for number, (token, kind) in enumerate(zip(tokens, types, strict=True))
        if kind in _ADDED
    ]
    rest = _byte_level(header, vocab) if model == "gpt2" else _sentencepiece(header, vocab, types)
    return {"version": "1.0", "added_tokens": added} | rest


def tokenizer_config(header: Header) -> Json:
    if header.architecture == "bert":  # whose tokenizer has all its settings
        return {}
    tokens, config = header.get("tokenizer.ggml.tokens"), dict[str, Any]()
    for name, key in _NAMED.items():
        if (number := header.get(f"tokenizer.ggml.{key}_token_id", len(tokens))) < len(tokens):
            config[f"{name}_token"] = tokens[number]
    model = header.get("tokenizer.ggml.model")
    usual = model != "gpt2" or _BYTE_LEVEL[_pre_tokenizer(header)].adds_start
    templates = {
        "default": "tokenizer.chat_template",
        "tool_use": "tokenizer.chat_template.tool_use",
    }
    return config | {
        # Gemma 4's first files say no by mistake, and it writes badly without the token.
        "add_bos_token": model == "gemma4" or header.get("tokenizer.ggml.add_bos_token", usual),
        "chat_template": [
            {"name": name, "template": header.get(key, None)} for name, key in templates.items()
        ],
    }


def generation_config(header: Header) -> Json:
    named = {header.get(f"tokenizer.ggml.{name}_token_id", None) for name in ("eos", "eot", "eom")}
    named.update(header.get("tokenizer.ggml.eos_token_ids", ()))  # Ollama's
    tokens = header.get("tokenizer.ggml.tokens")
    known = {n for n, token in enumerate(tokens) if token in _END_TOKENS}
    if header.architecture == "gpt-oss":  # where this ends a message, and the answer goes on
        known = {n for n in known if tokens[n] != "<|end|>"}
    if header.architecture == "gemma4":  # the model writes this once it has made its calls
        known |= {n for n, token in enumerate(tokens) if token == "<|tool_response>"}
    settings = {
        name: header.get(f"general.sampling.{key}", None) for name, key in _SAMPLING.items()
    }
    # The rounding undoes float32's, so that 0.7 means what it does in a request.
    given = {name: round(value, 6) for name, value in settings.items() if value is not None}
    if suppressed := header.get("tokenizer.ggml.suppress_tokens", None):
        given["suppress_tokens"] = suppressed
    return given | {"eos_token_id": sorted((named | known) - {None})}


def _tokens(header: Header) -> tuple[list[str], list[int]]:
    """Without those that only pad the list to the embeddings' size."""
    tokens = list(header.get("tokenizer.ggml.tokens"))
    types = header.get("tokenizer.ggml.token_type", [TokenType.NORMAL] * len(tokens))
    while tokens and re.fullmatch(r"\[PAD\d+\]", tokens[-1]):
        tokens.pop()
    given = zip(tokens, types[: len(tokens)], strict=True)
    return tokens, [TokenType.CONTROL if each in _CONTROL_TOKENS else kind for each, kind in given]


def _pre_tokenizer(header: Header) -> str:
    if (name := header.get("tokenizer.ggml.pre", "default")) not in _BYTE_LEVEL:
        raise _unsupported(header, f"the pre-tokenizer {name}", ", ".join(_BYTE_LEVEL))
    return str(name)


def _byte_level(header: Header, vocab: dict[str, int]) -> Json:
    return byte_level(_pre_tokenizer(header), vocab, header.get("tokenizer.ggml.merges"))


def byte_level(pre_tokenizer: str, vocab: dict[str, int], merges: Sequence[object]) -> Json:
    rules = _BYTE_LEVEL[pre_tokenizer]
    as_bytes = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    splits = [
        {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
        for each in rules.patterns
    ]
    return {
        "normalizer": {"type": "NFC"} if rules.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "model": {
            "type": "BPE",
            "vocab": vocab,
            "merges": merges,
            "ignore_merges": rules.whole_words,
        },
        "decoder": as_bytes,
    }


def _merges_by_score(
    header: Header, vocab: dict[str, int], types: list[int]
) -> list[tuple[str, str]]:
    """SentencePiece merges any two neighbours whose union is a token, the best score first."""
    scores = header.get("tokenizer.ggml.scores")
    plain = [token for token, number in vocab.items() if types[number] == TokenType.NORMAL]
    return [
        (token[:cut], token[cut:])
        for token in sorted(plain, key=lambda token: (-scores[vocab[token]], vocab[token]))
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]


def _sentencepiece(header: Header, vocab: dict[str, int], types: list[int]) -> Json:
    listed = header.get("tokenizer.ggml.model") == "gemma4"
    merges = (
        header.get("tokenizer.ggml.merges") if listed else _merges_by_score(header, vocab, types)
    )
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if header.get("tokenizer.ggml.add_space_prefix", not listed):
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = next((token for token, n in vocab.items() if types[n] == TokenType.UNKNOWN), None)
    fallback = {"byte_fallback": True, "unk_token": unknown, "fuse_unk": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, **fallback},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _unsupported(header: Header, what: str, known: str) -> DraftmeshError:
    return DraftmeshError(
        f"{header.path} has {what}, which is not supported; "
        f"use the safetensors checkpoint, or a GGUF file with one of {known}"
    )
