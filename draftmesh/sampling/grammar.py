"""Follows a grammar token by token, with llguidance."""

import random
import re
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Protocol
from weakref import WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

# Enough for the widest schema that the gateway lets through. They bound the time of one mask.
_LIMITS = LLParserLimits(max_items_in_row=8192, step_max_items=200_000, verbose_errors=False)
_COMPILERS, _RECENT_GRAMMARS = 2, 16
_TRIAL_TOKENS = 32

# A pattern for llguidance's message, and what a user is told. The first that matches is taken.
_EXPLANATIONS = [
    (r"(?i)^panic|^parser error: (current row|too many)|^(\w+ )?lexer error", "it is too complex"),
    (r"^NoExtension", "no text fits it"),
    (r'Unimplemented keys: \["([^"]*)', r"the keyword \1 is not supported"),
    (r"Unknown format: (\S*)", r"the format \1 is not supported"),
    (r"oneOf constraints", "the alternatives of a oneOf may overlap; use anyOf"),
    (r"Resource '(.*?)' is not present", r"it refers to \1, which is outside it"),
    (r"look-?around", "a regex has a look-ahead, a look-behind or a word boundary"),
    (r"(?s)regex parse error:.*?\nerror: ([^\n]*)", r"a regex is not valid (\1)"),
    (r"^(?:at \d+\(\d+\): )?(?:failed to compile JSON schema: )?(.*)", r"\1"),
]


class Vocabulary(Protocol):
    tokenizer: Tokenizer
    size: int
    end_tokens: set[int]


class GrammarError(ValueError):
    """Its message is a clause that a user can read."""


class Grammars:
    """Workers compile on its threads, since a large schema takes a second. Use it from one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        # Built now, because that holds the GIL for a second. Only a request is failed by its error.
        self._tokenizer: LLTokenizer | str = "the model names no end token to follow a grammar"
        if vocabulary.end_tokens:
            try:
                self._tokenizer = LLTokenizer(
                    vocabulary.tokenizer.to_str(),
                    n_vocab=max(vocabulary.size, vocabulary.tokenizer.get_vocab_size()),
                    eos_token=sorted(vocabulary.end_tokens),
                )
            except ValueError as error:
                self._tokenizer = f"llguidance cannot use this tokenizer: {error}"
        self._compilers = ThreadPoolExecutor(_COMPILERS, "grammar")
        self._in_use: WeakValueDictionary[str, Future[LLMatcher]] = WeakValueDictionary()
        self._recent = lru_cache(_RECENT_GRAMMARS)(self._start)
        self.check = lru_cache(_RECENT_GRAMMARS)(self._check)
        self.try_out = lru_cache(_RECENT_GRAMMARS)(self._try_out)

    @property
    def tokenizer(self) -> LLTokenizer:
        if isinstance(self._tokenizer, str):
            raise GrammarError(self._tokenizer)
        return self._tokenizer

    def bytes_of(self, token: int) -> bytes:
        """Empty if the tokenizer cannot be used."""
        return b"" if isinstance(self._tokenizer, str) else self._tokenizer.decode_bytes([token])

    def compiling(self, grammar: str) -> Future[LLMatcher]:
        """While the caller holds the future, the grammar is not compiled again."""
        return self._recent(grammar)

    def compiling_apart(self, grammar: str) -> Future[LLMatcher]:
        """On a new lexer, which no other caller gets."""
        return self._compilers.submit(self._compile, grammar)

    def matcher(self, grammar: str) -> LLMatcher:
        return self.compiling(grammar).result().deep_copy()

    def forget(self, grammar: str) -> None:
        """Call it after a GrammarError: a grammar's matchers share a lexer, which stays failed."""
        self._in_use.pop(grammar, None)
        self._recent.cache_clear()

    def _check(self, grammar: str) -> None:
        """Raises GrammarError unless it compiles and allows a first token."""
        allowed_tokens(self._compile(grammar))

    def _try_out(self, grammar: str) -> None:
        """As `check`, for the start of a random answer, since llguidance finds its limits late."""
        matcher, choose = self._compile(grammar), random.Random(0).choice
        for _ in range(_TRIAL_TOKENS):
            allowed = np.frombuffer(allowed_tokens(matcher), np.uint8).nonzero()[0]
            matcher.consume_token(int(allowed[choose(range(len(allowed)))]))
            if matcher.is_stopped() and not matcher.is_error():
                break

    def _start(self, grammar: str) -> Future[LLMatcher]:
        future = self._in_use.get(grammar) or self._compilers.submit(self._compile, grammar)
        self._in_use[grammar] = future
        return future

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self.tokenizer, grammar, log_level=0, limits=_LIMITS)


def allowed_tokens(matcher: LLMatcher) -> bytearray:
    """A byte for each token, zero if it may not come next."""
    allowed = bytearray(matcher.compute_logit_bias())
    if matcher.is_error():
        raise GrammarError(_explain(matcher.get_error()))
    return allowed


def _explain(error: str) -> str:
    """llguidance's own message quotes the whole grammar, or has a Rust backtrace."""
    error = re.split(r"\n *\d+ \| ", error.strip(), maxsplit=1)[0]
    found = (m.expand(text) for pattern, text in _EXPLANATIONS if (m := re.search(pattern, error)))
    return next(found)[:200]
