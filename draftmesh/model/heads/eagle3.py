"""EAGLE-3 (arXiv 2503.01840): a head that reads the inputs of several of the target's layers."""

import torch
from torch import Tensor

from draftmesh.model.checkpoint.heads import HeadConfig
from draftmesh.model.decoder import Decoder
from draftmesh.model.heads.head import Head
from draftmesh.model.heads.vocabulary import DraftVocabulary
from draftmesh.model.layers.ends import TokenMatrix
from draftmesh.model.layers.layer import Layer
from draftmesh.model.layers.passes import Segment
from draftmesh.model.spec import LinearSpec
from draftmesh.model.weights.loader import Loader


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
        has_own = any(name.startswith(("lm_head.", "d2t")) for name in load.weights)
        self.borrows_output = size == tapped and not has_own
        self._logits = target.output_logits
        if not self.borrows_output:
            self._logits = DraftVocabulary(config, load, target).logits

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
