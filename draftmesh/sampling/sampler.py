from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from draftmesh.sampling.bad_words import BadWords
from draftmesh.sampling.grammar import GrammarError, Grammars, Vocabulary, allowed_tokens
from draftmesh.sampling.noise import noise_key
from draftmesh.sampling.penalties import Penalties
from draftmesh.v1.common_pb2 import Open, Sampling
from draftmesh_kernels import Filter

_COLDEST = 1e-30  # a lower temperature could overflow, and is as good as greedy


def _filter(sampling: Sampling, vocab_size: int) -> Filter | None:
    top_p = sampling.top_p if sampling.HasField("top_p") else 1
    top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else 0
    settings = Filter(sampling.temperature, sampling.min_p, top_k, top_p)
    return settings if sampling.temperature and settings != Filter(sampling.temperature) else None


class Sampler:
    """What decides one sequence's next token. Its state is a function of the tokens so far.

    All of it is on the host. `batch.process` applies it to logits.
    """

    def __init__(
        self, request: Open, vocab_size: int, grammars: Grammars, matcher: LLMatcher | None = None
    ) -> None:
        """`matcher` takes the place of one on the grammar's shared lexer."""
        self.length = len(request.prompt_token_ids)
        self._request, self._vocab_size, self._grammars = request, vocab_size, grammars
        self._matcher = matcher or (grammars.matcher(request.grammar) if request.grammar else None)
        self.has_grammar = self._matcher is not None
        sampling = request.sampling
        self.temperature = sampling.temperature if sampling.temperature > _COLDEST else 0
        self.alternatives = sampling.logprobs if sampling.HasField("logprobs") else None
        self.filter, self.penalties = _filter(sampling, vocab_size), Penalties.of(request)
        self.bias: tuple[NDArray[np.int64], NDArray[np.float32]] | None = None
        if sampling.logit_bias:
            tokens, biases = zip(*sampling.logit_bias.items(), strict=True)
            self.bias = np.array(tokens, np.int64), np.array(biases, np.float32)
        self._listed: NDArray[np.bool_] | None = None
        if sampling.allowed_token_ids:
            self._listed = np.zeros(vocab_size, np.bool_)
            self._listed[sampling.allowed_token_ids[:]] = True
        self._bad_words = BadWords(request.bad_words) if request.bad_words else None
        self._stops = sampling.stop_token_ids[:]
        self._min_length = self.length + sampling.min_tokens
        parts = (self._matcher, self.filter, self.penalties, self.bias, self._listed)
        self._always_busy = any(part is not None for part in (*parts, self._bad_words))

    @property
    def plain(self) -> bool:
        """Whether it samples from the logits as they are."""
        return not self._always_busy and self.length >= self._min_length

    @property
    def reads_tokens(self) -> bool:
        """If not, only the number of tokens so far decides how it samples."""
        return any(part is not None for part in (self._matcher, self.penalties, self._bad_words))

    def follow(self, tokens: list[int]) -> None:
        """Takes in those of the sequence's tokens that it has not seen."""
        for token in tokens[self.length :]:
            self.push(token)

    def push(self, token: int) -> None:
        self.length += 1
        if self.penalties:
            self.penalties = self.penalties.after(token)
        if self._matcher:
            self._matcher.consume_token(token)
        if self._bad_words:
            self._bad_words = self._bad_words.after(token)

    def after(self, guess: int) -> "Sampler":
        """A copy that has taken in that token."""
        twin = object.__new__(Sampler)
        twin.__dict__ = self.__dict__.copy()  # copy.copy takes several times as long
        twin._matcher = self._matcher and self._matcher.deep_copy()
        twin.push(guess)
        return twin

    def allowed(self) -> NDArray[np.bool_] | None:
        """The tokens that the request lists and its grammar allows, or None for all.

        Raises GrammarError if the grammar has become too costly to follow.
        """
        if not self._matcher:
            return self._listed
        try:
            codes = np.frombuffer(allowed_tokens(self._matcher), np.uint8, self._vocab_size)
        except GrammarError:
            self._grammars.forget(self._request.grammar)
            raise
        allowed: NDArray[np.bool_] = codes != 0
        return allowed if self._listed is None else allowed & self._listed

    def bad_tokens(self) -> Sequence[int]:
        return self._bad_words.banned() if self._bad_words else ()

    def early_stops(self) -> Sequence[int]:
        """The stop tokens, until the answer has its `min_tokens`."""
        return self._stops if self.length < self._min_length else ()

    def noise_key(self) -> int:
        """0 if it adds no noise."""
        if not self.temperature:
            return 0
        return noise_key(self._request.sampling.seed, self._request.choice, self.length)


@dataclass(frozen=True)
class SamplerFactory:
    vocab_size: int
    grammars: Grammars

    def __call__(self, request: Open, matcher: LLMatcher | None = None) -> Sampler:
        return Sampler(request, self.vocab_size, self.grammars, matcher)


def sampler_factory(vocabulary: Vocabulary) -> SamplerFactory:
    return SamplerFactory(vocabulary.size, Grammars(vocabulary))


class _Sequence(Protocol):
    request: Open
    tokens: list[int]


class Samplers:
    """Gives a sequence's sampler, brought up to its last token."""

    def __init__(self, make: SamplerFactory) -> None:
        self._make = make
        self._made: dict[_Sequence, Sampler] = {}
        self._own_lexers: dict[_Sequence, Future[LLMatcher]] = {}

    @property
    def factory(self) -> SamplerFactory:
        return self._make

    def compiling(self, request: Open) -> Future[Any] | None:
        """Starts on the request's grammar, if it has one. Its sampler would wait for that."""
        return self._make.grammars.compiling(request.grammar) if request.grammar else None

    def recompiling(self, sequence: _Sequence) -> Future[Any]:
        """As `compiling`, for a new sampler on a lexer of its own."""
        self._made.pop(sequence, None)
        self._own_lexers[sequence] = self._make.grammars.compiling_apart(sequence.request.grammar)
        return self._own_lexers[sequence]

    def has_own_lexer(self, sequence: _Sequence) -> bool:
        return sequence in self._own_lexers

    def close(self, sequence: _Sequence) -> None:
        self._made.pop(sequence, None)
        self._own_lexers.pop(sequence, None)

    def __call__(self, sequence: _Sequence) -> Sampler:
        if sequence not in self._made:
            own = self._own_lexers.get(sequence)
            self._made[sequence] = self._make(sequence.request, own.result() if own else None)
        self._made[sequence].follow(sequence.tokens)
        return self._made[sequence]
