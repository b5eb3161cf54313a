"""Follows a grammar token by token, with llguidance."""

from functools import cached_property, lru_cache
from typing import Protocol

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer


class Vocabulary(Protocol):
    tokenizer: Tokenizer
    size: int
    end_tokens: set[int]


class GrammarError(ValueError):
    pass


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._compiled = lru_cache(maxsize=16)(self._compile)

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        """Built when first needed, since it takes a second."""
        vocabulary = self._vocabulary
        if not vocabulary.end_tokens:
            raise GrammarError("the model names no end token to follow a grammar")
        try:
            return LLTokenizer(
                vocabulary.tokenizer.to_str(),
                n_vocab=max(vocabulary.size, vocabulary.tokenizer.get_vocab_size()),
                eos_token=sorted(vocabulary.end_tokens),
            )
        except ValueError as error:
            raise GrammarError(f"llguidance cannot use this tokenizer: {error}") from None

    def matcher(self, grammar: str) -> LLMatcher:
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)


def allowed_tokens(matcher: LLMatcher) -> bytearray:
    """A byte for each token, zero if it may not come next."""
    allowed = bytearray(matcher.compute_logit_bias())
    if matcher.is_error():
        raise GrammarError(matcher.get_error().strip())
    return allowed
