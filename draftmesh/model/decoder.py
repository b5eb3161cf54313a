"""The decoder. All supported families are this one, with other settings in ModelConfig."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftmesh.model.checkpoint.config import ModelConfig
from draftmesh.model.layers.attention import GroupedAttention
from draftmesh.model.layers.latent import LatentAttention
from draftmesh.model.layers.mlp import Dense, Experts
from draftmesh.model.layers.passes import Part, Passes
from draftmesh.model.weights.loader import Loader
from draftmesh_kernels import KVCache, Span
from draftmesh_kernels.indexing import indices


class TokenMatrix:
    """Embeddings or an output layer, of which each rank holds some tokens."""

    def __init__(self, load: Loader, name: str, tokens: int, size: int) -> None:
        self._group, self._tokens = load.group, tokens
        own = load.group.share(tokens)
        self._own = range(tokens)[own]
        self._matrix = load.linear(load.projection(name, tokens, size, rows=own)).matrix

    def embed(self, tokens: Sequence[int]) -> Tensor:
        if self._group.size == 1:
            return self._matrix.embed(tokens)
        own = self._own
        x = self._matrix.embed([token - own.start if token in own else 0 for token in tokens])
        return self._group.sum(x * indices([token in own for token in tokens], x.device)[:, None])

    def logits(self, x: Tensor) -> Tensor:
        return self._group.gather(self._matrix.linear(x), self._tokens)


class Layer:
    def __init__(
        self,
        config: ModelConfig,
        load: Loader,
        name: str,
        number: int,
        place: int,
        norm: Tensor | None = None,
    ) -> None:
        """`number` is its number in the checkpoint, and `place` that in the cache."""
        self._eps, self._kernels, self._group = config.norm_eps, load.kernels, load.group
        hidden = config.hidden_size
        self._norm = load.vector(f"{name}.input_layernorm.weight", hidden) if norm is None else norm
        kind = LatentAttention if config.latent else GroupedAttention
        self._attention = kind(config, load, place, f"{name}.self_attn", self._norm)
        self._mlp_norm = load.vector(f"{name}.post_attention_layernorm.weight", hidden)
        self._mlp = (
            Experts(config, load, f"{name}.mlp", experts)
            if (experts := config.experts_of(number))
            else Dense(config, load, f"{name}.mlp", config.intermediate_size)
        )

    def __call__(self, x: Tensor, parts: list[Part]) -> Tensor:
        return self.after_norm(self._kernels.rms_norm(x, self._norm, self._eps), parts, x)

    def after_norm(self, normed: Tensor, parts: list[Part], residual: Tensor) -> Tensor:
        x = self._attention(normed, parts, residual)
        normed = self._kernels.rms_norm(x, self._mlp_norm, self._eps)
        return self._group.sum(self._mlp(normed, self._group.once(x)))


class Decoder:
    def __init__(self, config: ModelConfig, load: Loader, taps: Sequence[int] = ()) -> None:
        """`taps` are layers whose inputs a head reads; `config.layers` stands for the output."""
        self.config, self.settings, self.kernels = config, load.settings, load.kernels
        self.progress = 0  # grows with each layer, so that a long pass can be told from a hang
        shape = (config.vocab_size, config.hidden_size)
        self.embeddings = self.output = TokenMatrix(load, "model.embed_tokens", *shape)
        if not config.tied_embeddings:
            self.output = TokenMatrix(load, "lm_head", *shape)
        self._layers = [
            Layer(config, load, f"model.layers.{n}", n, n) for n in range(config.layers)
        ]
        self.last_norm = load.vector("model.norm.weight", config.hidden_size)
        self._taps = taps
        self.passes = Passes(config, load.settings, self._through_layers)

    def forward(self, tokens: Sequence[int], spans: Sequence[Span], cache: KVCache) -> Tensor:
        """Computes the spans' slots from `tokens`, one a row.

        Returns each row's features: the last hidden state, then the tapped ones.
        """
        self.progress += 1
        return self.passes(spans, cache, self.embeddings.embed(tokens))

    def normed(self, features: Tensor) -> Tensor:
        last = features[:, : self.config.hidden_size].contiguous()
        return self.kernels.rms_norm(last, self.last_norm, self.config.norm_eps)

    def logits(self, features: Tensor) -> Tensor:
        return self.output.logits(self.normed(features))

    def _through_layers(self, parts: list[Part], x: Tensor) -> Tensor:
        inputs = {}
        for number, layer in enumerate(self._layers):
            if number in self._taps:
                inputs[number] = x
            x = layer(x, parts)
            self.progress += 1
        return torch.cat([x, *(inputs.get(tap, x) for tap in self._taps)], 1) if self._taps else x
