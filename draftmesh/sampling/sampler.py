import copy
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from draftmesh.sampling.bad_words import BadWords
from draftmesh.sampling.filters import apply_filters
from draftmesh.sampling.grammar import GrammarError, Grammars, Vocabulary, allowed_tokens
from draftmesh.sampling.noise import noise_key
from draftmesh.v1.common_pb2 import Open, Sampling
from draftmesh_kernels import Kernels
from draftmesh_kernels.indexing import indices

Noise = tuple[float, int]  # a temperature and a key
_COLDEST = 1e-30  # a lower temperature could overflow, and is as good as greedy


def _bias(sampling: Sampling, vocab_size: int) -> Tensor:
    """The request's logit_bias, and minus infinity for each token that it does not allow."""
    bias = torch.zeros(vocab_size)
    if sampling.allowed_token_ids:
        bias.fill_(-torch.inf)[sampling.allowed_token_ids[:]] = 0
    if sampling.logit_bias:
        tokens, biases = zip(*sampling.logit_bias.items(), strict=True)
        bias[list(tokens)] += torch.tensor(biases)
    return bias


def _has_a_token(logits: Tensor) -> Tensor:
    """For each row. A ban is lifted where it would leave nothing to sample."""
    return logits.amax(-1, keepdim=True) > -torch.inf


class Sampler:
    """Samples one sequence's tokens in order. Its state is a function of the tokens so far."""

    def __init__(
        self, request: Open, vocab_size: int, kernels: Kernels, grammars: Grammars
    ) -> None:
        self.length = len(request.prompt_token_ids)
        self._request = request
        self._kernels = kernels
        self._grammars = grammars
        self._matcher = grammars.matcher(request.grammar) if request.grammar else None
        sampling = self._sampling = request.sampling
        self._repetition = sampling.repetition_penalty or 1
        self._stops = indices(sampling.stop_token_ids[:], kernels.device)
        self._temperature = sampling.temperature if sampling.temperature > _COLDEST else 0
        self._counts = self._in_prompt = self._bias = None
        if sampling.presence_penalty or sampling.frequency_penalty or self._repetition != 1:
            self._counts = torch.zeros(vocab_size, device=kernels.device)  # of the answer's tokens
        if self._repetition != 1:
            self._in_prompt = torch.zeros(vocab_size, dtype=torch.bool, device=kernels.device)
            self._in_prompt[list(set(request.prompt_token_ids))] = True
        if sampling.logit_bias or sampling.allowed_token_ids:
            self._bias = _bias(sampling, vocab_size).to(kernels.device, non_blocking=True)
        self._bad_words = BadWords(request.bad_words) if request.bad_words else None

    @property
    def reads_tokens(self) -> bool:
        """If not, only their number matters, and it can sample at any depth without them."""
        return any(each is not None for each in (self._counts, self._matcher, self._bad_words))

    def follow(self, tokens: list[int]) -> None:
        """Takes in those of the sequence's tokens that it has not seen."""
        for token in tokens[self.length :]:
            self.push(token)

    def push(self, token: int) -> None:
        self.length += 1
        if self._counts is not None:
            self._counts[token] += 1
        if self._matcher:
            self._matcher.consume_token(token)
        if self._bad_words:
            self._bad_words = self._bad_words.after(token)

    def fork(self) -> "Sampler":
        """A copy that guesses can be pushed to."""
        twin = copy.copy(self)
        twin._counts = None if self._counts is None else self._counts.clone()
        twin._matcher = self._matcher and self._matcher.deep_copy()
        return twin

    def process(self, logits: Tensor, depths: Sequence[int] = ()) -> Tensor:
        """Penalties, bias, grammar, bad words and filters; `sample_rows` applies the temperature.

        Unless it `reads_tokens`, it also takes several rows, each that many tokens ahead.
        Raises GrammarError if the grammar has become too costly to follow.
        """
        sampling, counts = self._sampling, self._counts
        if counts is not None:
            used = counts > 0
            if self._in_prompt is not None:
                lowered = torch.where(
                    logits > 0, logits / self._repetition, logits * self._repetition
                )
                logits = torch.where(used | self._in_prompt, lowered, logits)
            logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * used
        if self._bias is not None:
            logits = logits + self._bias
        if self._matcher:
            try:
                allowed = torch.frombuffer(allowed_tokens(self._matcher), dtype=torch.uint8)
            except GrammarError:
                self._grammars.forget(self._request.grammar)
                raise
            logits = logits.masked_fill(
                allowed[: logits.shape[-1]].to(logits.device) == 0, -torch.inf
            )
        if self._bad_words and (banned := self._bad_words.banned()):
            clean = logits.index_fill(-1, indices(banned, logits.device), -torch.inf)
            logits = torch.where(_has_a_token(clean), clean, logits)
        missing = sampling.min_tokens + len(self._request.prompt_token_ids) - self.length
        if missing > 0:
            unstopped = logits.index_fill(-1, self._stops, -torch.inf)
            barred = _has_a_token(unstopped)
            if depths:
                barred &= indices(depths, logits.device)[:, None] < missing
            logits = torch.where(barred, unstopped, logits)
        return apply_filters(logits, sampling)

    def noise(self, depth: int = 0) -> Noise:
        key = noise_key(self._sampling.seed, self._request.choice, self.length + depth)
        return self._temperature, key


def sample_rows(
    kernels: Kernels, processed: Tensor, noises: list[Noise], count: int = 1
) -> tuple[Tensor, Tensor]:
    """See `Kernels.sample`."""
    return kernels.sample(processed, [t for t, _ in noises], [key for _, key in noises], count)


@dataclass(frozen=True)
class SamplerFactory:
    vocab_size: int
    kernels: Kernels
    grammars: Grammars

    def __call__(self, request: Open) -> Sampler:
        return Sampler(request, self.vocab_size, self.kernels, self.grammars)


def sampler_factory(vocabulary: Vocabulary, kernels: Kernels) -> SamplerFactory:
    return SamplerFactory(vocabulary.size, kernels, Grammars(vocabulary))


class _Sequence(Protocol):
    request: Open
    tokens: list[int]


class Samplers:
    """Gives a sequence's sampler, brought up to its last token. It lasts as the sequence does."""

    def __init__(self, make: SamplerFactory) -> None:
        self._make = make
        self._made: WeakKeyDictionary[_Sequence, Sampler] = WeakKeyDictionary()

    def compiling(self, request: Open) -> Future[Any] | None:
        """Starts on the request's grammar, if it has one. Its sampler would wait for that."""
        return self._make.grammars.compiling(request.grammar) if request.grammar else None

    def __call__(self, sequence: _Sequence) -> Sampler:
        if sequence not in self._made:
            self._made[sequence] = self._make(sequence.request)
        self._made[sequence].follow(sequence.tokens)
        return self._made[sequence]
