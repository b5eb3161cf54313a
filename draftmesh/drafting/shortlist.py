"""A drafter's logits for only the likely part of the vocabulary (FR-Spec, arXiv 2502.14856).

A tokenizer numbers its tokens roughly by frequency, so that part is the first ids. The rarer tokens
of an answer mostly come from its own text, so each sequence adds those.
"""

from collections import abc
from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from draftmesh.drafting.background import Background
from draftmesh.drafting.proposer import Sequence
from draftmesh.model.spec import ModelConfig
from draftmesh.model.weights.loader import Settings
from draftmesh_kernels import Kernels, Matrix
from draftmesh_kernels.formats import joined
from draftmesh_kernels.indexing import indices
from draftmesh_kernels.quantize import quantize
from draftmesh_kernels.shortlist import shortlist_logits

_SHARE, _LEAST_TOKENS, _MOST_TOKENS = 1 / 6, 4096, 32768  # of the vocabulary
_LEAST_SAVING = 0.15  # the output layer's share of a drafter's weights
_MOST_ADDED = 512  # for a sequence; a new one replaces the oldest
_READ_TOKENS = 2048  # at the end of a prompt
_MOST_MISSES, _MEMORY = 0.2, 0.98  # a text with more, as in another script, gets all logits

OutputLayer = Callable[[Tensor], Tensor]  # from normed states to logits


class HasOutput(Protocol):
    """A model, or a head with an output layer over the whole vocabulary."""

    config: ModelConfig
    settings: Settings
    kernels: Kernels

    def output_rows(self, tokens: abc.Sequence[int]) -> Tensor: ...


class _Added:
    """A sequence's rare tokens, with their rows of the output layer."""

    def __init__(self, model: HasOutput, common: int) -> None:
        self._model, self._common = model, common
        self._places: dict[int, int] = {}  # by token, oldest first
        self.tokens: list[int] = []  # by place
        self.rows = torch.empty(_MOST_ADDED, model.config.hidden_size)
        self._read = 0
        self.miss_rate = 0.0  # of the latest tokens

    def follow(self, text: list[int]) -> None:
        places, new = self._places, {}
        for token in text[max(self._read, len(text) - _READ_TOKENS) :]:
            missed = self._common <= token < self._model.config.vocab_size and token not in places
            self.miss_rate += (1 - _MEMORY) * (missed - self.miss_rate)
            if missed:
                is_full = len(places) == _MOST_ADDED
                places[token] = place = places.pop(next(iter(places))) if is_full else len(places)
                self.tokens[place : place + 1], new[place] = [token], token
        self._read = len(text)
        if new:
            self.rows[indices([*new], self.rows.device)] = self._model.output_rows([*new.values()])


class Shortlist:
    """Stands in for a model's output layer, on a CPU with one rank."""

    def __init__(self, model: HasOutput) -> None:
        self._model, self._common = model, _common_tokens(model)
        self._packing = Background("the shortlist", self._pack, wait=False)
        self._added: dict[Sequence, _Added] = {}

    @classmethod
    def if_it_pays(cls, model: HasOutput, drafter: ModelConfig) -> "Shortlist | None":
        """For a drafter with those layers, and with `model`'s output layer."""
        config, settings = model.config, model.settings
        pays = (
            not settings.kernels.asynchronous
            and settings.group.size == 1
            and _common_tokens(model) >= _LEAST_TOKENS
            and config.vocab_size * config.hidden_size >= _LEAST_SAVING * drafter.weights_read(1)
        )
        return cls(model) if pays else None

    def for_rows(self, rows: Mapping[Sequence, int]) -> OutputLayer | None:
        """`rows` counts each sequence's. None if one of them needs the whole vocabulary."""
        if not (matrix := self._packing.result()):
            return None
        for sequence in rows:
            if sequence not in self._added:
                self._added[sequence] = _Added(self._model, self._common)
            self._added[sequence].follow(sequence.tokens)
        if any(s.request.grammar or self._added[s].miss_rate > _MOST_MISSES for s in rows):
            return None
        return partial(self._logits, matrix, rows)

    def close(self, sequence: Sequence) -> None:
        self._added.pop(sequence, None)

    def _logits(self, matrix: Matrix, rows: Mapping[Sequence, int], normed: Tensor) -> Tensor:
        config, added = self._model.config, self._added
        rare = [(count, added[each].tokens, added[each].rows) for each, count in rows.items()]
        logits = shortlist_logits(normed, matrix.linear(normed), rare, config.vocab_size)
        if cap := config.logit_cap:
            return logits.where(logits.isinf(), self._model.kernels.soft_cap(logits, cap))
        return logits

    def _pack(self) -> Matrix:
        tokens, step = range(self._common), _LEAST_TOKENS
        pieces = (self._model.output_rows(tokens[at : at + step]) for at in tokens[::step])
        return self._model.kernels.matrix(*joined([quantize(each, "int8") for each in pieces]))


def _common_tokens(model: HasOutput) -> int:
    return min(_MOST_TOKENS, int(_SHARE * model.config.vocab_size))
