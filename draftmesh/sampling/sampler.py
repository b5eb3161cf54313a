import copy
from collections.abc import Callable, Sequence
from typing import Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from draftmesh.sampling.filters import apply_filters
from draftmesh.sampling.grammar import Grammars, Vocabulary, allowed_tokens
from draftmesh.sampling.noise import noise_key
from draftmesh.v1.common_pb2 import Open
from draftmesh_kernels import Kernels
from draftmesh_kernels.indexing import indices

Noise = tuple[float, int]  # a temperature and a key
_COLDEST = 1e-30  # a lower temperature could overflow, and is as good as greedy


class Sampler:
    """Samples one sequence's tokens in order. Its state is a function of the tokens so far."""

    def __init__(
        self, request: Open, vocab_size: int, kernels: Kernels, grammars: Grammars
    ) -> None:
        self.length = len(request.prompt_token_ids)
        self._request = request
        self._kernels = kernels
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
        if sampling.logit_bias:
            tokens, biases = zip(*sampling.logit_bias.items(), strict=True)
            bias = torch.zeros(vocab_size)
            bias[list(tokens)] = torch.tensor(biases)
            self._bias = bias.to(kernels.device, non_blocking=True)

    @property
    def reads_tokens(self) -> bool:
        """If not, only their number matters, and it can sample at any depth without them."""
        return self._counts is not None or self._matcher is not None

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

    def fork(self) -> "Sampler":
        """A copy that guesses can be pushed to."""
        twin = copy.copy(self)
        twin._counts = None if self._counts is None else self._counts.clone()
        twin._matcher = self._matcher and self._matcher.deep_copy()
        return twin

    def process(self, logits: Tensor, depths: Sequence[int] = ()) -> Tensor:
        """Penalties, bias, grammar and filters; `sample_rows` applies the temperature.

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
            allowed = torch.frombuffer(allowed_tokens(self._matcher), dtype=torch.uint8)
            logits = logits.masked_fill(
                allowed[: logits.shape[-1]].to(logits.device) == 0, -torch.inf
            )
        missing = sampling.min_tokens + len(self._request.prompt_token_ids) - self.length
        if missing > 0:
            unstopped = logits.index_fill(-1, self._stops, -torch.inf)
            barred = unstopped.amax(-1, keepdim=True) > -torch.inf  # unless nothing else is left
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


def sampler_factory(vocabulary: Vocabulary, kernels: Kernels) -> Callable[[Open], Sampler]:
    grammars = Grammars(vocabulary)
    return lambda request: Sampler(request, vocabulary.size, kernels, grammars)


class _Sequence(Protocol):
    request: Open
    tokens: list[int]


class Samplers:
    """Gives a sequence's sampler, brought up to its last token. It lasts as the sequence does."""

    def __init__(self, make: Callable[[Open], Sampler]) -> None:
        self._make = make
        self._made: WeakKeyDictionary[_Sequence, Sampler] = WeakKeyDictionary()

    def __call__(self, sequence: _Sequence) -> Sampler:
        if sequence not in self._made:
            self._made[sequence] = self._make(sequence.request)
        self._made[sequence].follow(sequence.tokens)
        return self._made[sequence]
