"""What MTP and EAGLE-3 share: they read the target's features, and guess the token after next.

A head's slot `i` comes from the state of position `i - 1` and token `i`, so it depends on the
same tokens as the target's slot `i` and can share its block. Slot 0 does not exist.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from draftmesh.model.checkpoint.heads import HeadConfig
from draftmesh.model.decoder import Decoder
from draftmesh.model.layers.cache import ModelCache
from draftmesh.model.layers.passes import Passes, Segment
from draftmesh.model.weights.loader import Loader, Norm
from draftmesh_kernels import Span


class Head(ABC):
    last_norm: Norm
    borrows_output = True  # its output layer is the target's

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
