"""Draft heads: small decoders that read the target's features, and guess the token after next.

A head's slot `i` comes from the state of position `i - 1` and token `i`, so it depends on the
same tokens as the target's slot `i` and can share its block. Slot 0 does not exist.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.heads import HeadConfig
from draftmesh.model.decoder import Decoder, scaled_logits
from draftmesh.model.layers.cache import ModelCache
from draftmesh.model.layers.ends import TokenMatrix
from draftmesh.model.layers.layer import Layer
from draftmesh.model.layers.passes import Passes, Segment
from draftmesh.model.spec import LinearSpec
from draftmesh.model.weights.loader import Loader, Norm
from draftmesh_kernels import Span


class Head(ABC):
    last_norm: Norm

    def __init__(self, config: HeadConfig, load: Loader, target: Decoder) -> None:
        self.config, self._target, self._kernels = config, target, load.kernels
        self.embeddings = target.embeddings
        self.passes = Passes(config.block, load.settings, self.step, first_slot=1)

    def forward(
        self, tokens: Sequence[int], states: Tensor, spans: Sequence[Span], cache: ModelCache
    ) -> Tensor:
        """From the states before the tokens to those after them, for deeper guesses."""
        return self.passes(spans, cache, self.embeddings.embed(tokens), states)

    def warm_up(
        self, features: Tensor, spans: Sequence[Span], cache: ModelCache, logit_rows: int
    ) -> None:
        states = self.forward([0] * len(features), self.states(features), spans, cache)
        self.logits(states[:logit_rows])

    @abstractmethod
    def states(self, features: Tensor) -> Tensor:
        """Of committed positions, from what the target's pass gave for them."""

    @abstractmethod
    def step(self, segments: list[Segment], embedded: Tensor, states: Tensor) -> Tensor: ...

    @abstractmethod
    def normed(self, states: Tensor) -> Tensor:
        """What its output layer takes."""

    @abstractmethod
    def logits(self, states: Tensor) -> Tensor:
        """Over the target's vocabulary."""

    def _norm(self, load: Loader, name: str, size: int | None = None) -> Norm:
        like = self.config.block.last_norm
        return load.norm(replace(like, name=name, size=size or like.size))


class Mtp(Head):
    """DeepSeek's and Qwen's. Its embeddings and output layer are the target's, as in training."""

    def __init__(self, config: HeadConfig, load: Loader, target: Decoder) -> None:
        super().__init__(config, load, target)
        names, size = config.names, config.block.hidden_size
        self._token_norm, self._state_norm, self.last_norm = (
            self._norm(load, name) for name in (names.token_norm, names.state_norm, names.last_norm)
        )
        self._join = load.linear(load.projection(LinearSpec(names.join, size, 2 * size)))
        self._layer = Layer(config.block, 0, load.within(names.layer))

    def states(self, features: Tensor) -> Tensor:
        return self._target.normed(features)

    def step(self, segments: list[Segment], embedded: Tensor, states: Tensor) -> Tensor:
        both = self._kernels.concat([self._token_norm(embedded), self._state_norm(states)])
        return self.last_norm(self._layer(self._join(both), segments))

    def normed(self, states: Tensor) -> Tensor:
        return states

    def logits(self, states: Tensor) -> Tensor:
        return self._target.output_logits(states)


class DraftVocabulary:
    """A head's own output layer, which may have only some of the target's tokens."""

    def __init__(self, config: HeadConfig, load: Loader, target: Decoder) -> None:
        self._vocab_size = target.config.vocab_size
        self._block, self._kernels = config.block, load.kernels
        stored = (*load.weights.shape("lm_head.weight"), config.block.vocab_size)[0]
        tokens = torch.arange(config.draft_vocab_size or stored)
        self._output = TokenMatrix(load, "lm_head", len(tokens), config.block.hidden_size)
        if "d2t" in load.weights or len(tokens) != self._vocab_size:
            tokens += load.weights.integers("d2t", len(tokens))  # it holds differences
        if tokens.min() < 0 or tokens.max() >= self._vocab_size:
            raise DraftmeshError(
                "the head names tokens that the model lacks; use a head made for this model"
            )
        self.tokens = tokens.to(load.kernels.device)

    def logits(self, normed: Tensor) -> Tensor:
        """Over the target's vocabulary."""
        logits = normed.new_full((len(normed), self._vocab_size), -torch.inf)
        own = scaled_logits(self._kernels, self._output.logits(normed), self._block)
        return logits.index_copy_(1, self.tokens, own)


class Eagle3(Head):
    def __init__(self, config: HeadConfig, load: Loader, target: Decoder) -> None:
        super().__init__(config, load, target)
        block, size, tapped = config.block, config.block.hidden_size, target.config.hidden_size
        width = tapped * len(config.taps)
        names = config.tap_norms
        self._tap_norms = [self._norm(load, name, width // len(names)) for name in names]
        self._fc = load.linear(load.projection(LinearSpec("fc", size, width)))
        first = load.within(
            "midlayer" if "midlayer.hidden_norm.weight" in load.weights else "layers.0"
        )
        self._token_norm = self._norm(first, "input_layernorm")
        self._state_norm = self._norm(first, "hidden_norm")
        both = torch.cat([self._token_norm.weight, self._state_norm.weight])
        self._first = Layer(block, 0, first, both)
        self._others = [
            Layer(block, n, load.within(f"layers.{n}")) for n in range(1, len(block.layers))
        ]
        self.last_norm = self._norm(load, "norm")
        if "embed_tokens.weight" in load.weights or size != tapped:
            self.embeddings = TokenMatrix(load, "embed_tokens", target.config.vocab_size, size)
        # NVIDIA's heads leave out their output layer, which is the target's.
        has_own = size != tapped or any(n.startswith(("lm_head.", "d2t")) for n in load.weights)
        self._logits = (
            DraftVocabulary(config, load, target).logits if has_own else target.output_logits
        )

    def states(self, features: Tensor) -> Tensor:
        tapped = features[:, self._target.config.hidden_size :].contiguous()
        if norms := self._tap_norms:
            pieces = (piece.contiguous() for piece in tapped.chunk(len(norms), 1))
            tapped = torch.cat([norm(each) for norm, each in zip(norms, pieces, strict=True)], 1)
        return self._fc(tapped)

    def step(self, segments: list[Segment], embedded: Tensor, states: Tensor) -> Tensor:
        if (scale := self.config.block.embedding_scale) != 1:
            embedded = self._kernels.scale_add(embedded, scale)
        normed = self._state_norm(states)
        both = self._kernels.concat([self._token_norm(embedded), normed])
        x = self._first(both, segments, normed if self.config.norm_before_residual else states)
        for layer in self._others:
            x = layer(x, segments)
        return self.last_norm(x) if self.config.norm_output else x

    def normed(self, states: Tensor) -> Tensor:
        return states if self.config.norm_output else self.last_norm(states)

    def logits(self, states: Tensor) -> Tensor:
        return self._logits(self.normed(states))


HEADS: dict[str, type[Mtp | Eagle3]] = {"mtp": Mtp, "eagle3": Eagle3}
