"""Draft heads: small decoders that read the target's features, and guess the token after next.

A head's slot `i` comes from the state of position `i - 1` and token `i`, so it depends on the
same tokens as the target's slot `i` and can share its block. Slot 0 does not exist.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.heads import HeadConfig
from draftmesh.model.decoder import Decoder, Layer, TokenMatrix
from draftmesh.model.layers.passes import Part, Passes
from draftmesh.model.weights.loader import Loader
from draftmesh_kernels import KVCache, Span


class Head(ABC):
    last_norm: Tensor

    def __init__(self, config: HeadConfig, load: Loader, target: Decoder) -> None:
        self.config, self._target, self._kernels = config, target, load.kernels
        self.embeddings = target.embeddings
        self.passes = Passes(config.block, load.settings, self.step, first_slot=1)

    def forward(
        self, tokens: Sequence[int], states: Tensor, spans: Sequence[Span], cache: KVCache
    ) -> Tensor:
        """From the states before the tokens to those after them, for deeper guesses."""
        return self.passes(spans, cache, self.embeddings.embed(tokens), states)

    @abstractmethod
    def states(self, features: Tensor) -> Tensor:
        """Of committed positions, from what the target's pass gave for them."""

    @abstractmethod
    def step(self, parts: list[Part], embedded: Tensor, states: Tensor) -> Tensor: ...

    @abstractmethod
    def normed(self, states: Tensor) -> Tensor:
        """What its output layer takes."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor:
        """Over the target's vocabulary."""

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._kernels.rms_norm(x, weight, self.config.block.norm_eps)


class Mtp(Head):
    """DeepSeek-V3's. Its embeddings and output layer are the target's, as they were in training."""

    def __init__(self, config: HeadConfig, load: Loader, target: Decoder) -> None:
        super().__init__(config, load, target)
        name, size = f"model.layers.{config.first_layer}", config.block.hidden_size
        self._token_norm, self._state_norm, self.last_norm = (
            load.vector(f"{name}.{norm}.weight", size)
            for norm in ("enorm", "hnorm", "shared_head.norm")
        )
        self._join = load.linear(load.projection(f"{name}.eh_proj", size, 2 * size))
        self._layer = Layer(config.block, load, name, config.first_layer, 0)

    def states(self, features: Tensor) -> Tensor:
        return self._target.normed(features)

    def step(self, parts: list[Part], embedded: Tensor, states: Tensor) -> Tensor:
        both = [self._norm(embedded, self._token_norm), self._norm(states, self._state_norm)]
        return self._norm(self._layer(self._join(torch.cat(both, 1)), parts), self.last_norm)

    def normed(self, states: Tensor) -> Tensor:
        return states

    def logits(self, states: Tensor) -> Tensor:
        return self._target.output.logits(states)


class Eagle3(Head):
    def __init__(self, config: HeadConfig, load: Loader, target: Decoder) -> None:
        super().__init__(config, load, target)
        block, size, tapped = config.block, config.block.hidden_size, target.config.hidden_size
        width = tapped * len(config.taps)
        self._tap_norms = [load.vector("input_norm.weight", width)] if config.norm_before_fc else []
        if config.fc_norm:
            self._tap_norms = [
                load.vector(f"fc_norm.{n}.weight", tapped) for n in range(len(config.taps))
            ]
        self._fc = load.linear(load.projection("fc", size, width))
        name = "midlayer" if "midlayer.hidden_norm.weight" in load.weights else "layers.0"
        self._token_norm = load.vector(f"{name}.input_layernorm.weight", size)
        self._state_norm = load.vector(f"{name}.hidden_norm.weight", size)
        self._first = Layer(
            block, load, name, 0, 0, torch.cat([self._token_norm, self._state_norm])
        )
        self._others = [Layer(block, load, f"layers.{n}", n, n) for n in range(1, block.layers)]
        self.last_norm = load.vector("norm.weight", size)
        if "embed_tokens.weight" in load.weights or size != tapped:
            self.embeddings = TokenMatrix(load, "embed_tokens", target.config.vocab_size, size)
        self._output = TokenMatrix(load, "lm_head", config.draft_vocab_size, size)
        tokens = torch.arange(config.draft_vocab_size)
        if "d2t" in load.weights or len(tokens) != target.config.vocab_size:
            tokens += load.weights.integers("d2t", len(tokens))  # it holds differences
        if tokens.min() < 0 or tokens.max() >= target.config.vocab_size:
            raise DraftmeshError(
                "the EAGLE-3 head names tokens that the model lacks; use a head made for this model"
            )
        self._tokens = tokens.to(load.kernels.device)

    def states(self, features: Tensor) -> Tensor:
        tapped = features[:, self._target.config.hidden_size :].contiguous()
        if norms := self._tap_norms:
            pieces = (piece.contiguous() for piece in tapped.chunk(len(norms), 1))
            tapped = torch.cat(list(map(self._norm, pieces, norms)), 1)
        return self._fc(tapped)

    def step(self, parts: list[Part], embedded: Tensor, states: Tensor) -> Tensor:
        normed = self._norm(states, self._state_norm)
        both = torch.cat([self._norm(embedded, self._token_norm), normed], 1)
        x = self._first.after_norm(
            both, parts, normed if self.config.norm_before_residual else states
        )
        for layer in self._others:
            x = layer(x, parts)
        return self._norm(x, self.last_norm) if self.config.norm_output else x

    def normed(self, states: Tensor) -> Tensor:
        return states if self.config.norm_output else self._norm(states, self.last_norm)

    def logits(self, states: Tensor) -> Tensor:
        logits = states.new_full((len(states), self._target.config.vocab_size), -torch.inf)
        return logits.index_copy_(1, self._tokens, self._output.logits(self.normed(states)))


HEADS: dict[str, type[Mtp | Eagle3]] = {"mtp": Mtp, "eagle3": Eagle3}
