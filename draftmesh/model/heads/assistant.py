"""Gemma 4's assistant: a narrow decoder that attends to the target's keys and values.

It caches nothing. Every guess of a round is made at the position of the sequence's last token,
and sees the slots before it. Only its input state tells a deeper guess of the path to it.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.assistant import ClustersSpec, beside_target
from draftmesh.model.checkpoint.heads import HeadConfig
from draftmesh.model.decoder import Decoder
from draftmesh.model.layers.cache import ModelCache
from draftmesh.model.layers.ends import TokenMatrix
from draftmesh.model.layers.layer import Layer
from draftmesh.model.layers.passes import Passes, Segment
from draftmesh.model.spec import LinearSpec, ModelConfig
from draftmesh.model.weights.loader import Loader
from draftmesh_kernels import KVCache, Span


class Assistant:
    def __init__(self, config: HeadConfig, load: Loader, target: Decoder) -> None:
        assert config.assistant
        self.config, self._target, self._kernels = config, target, load.kernels
        block, spec = config.block, config.assistant
        self._pre, self._post = (
            load.linear(load.projection(each)) for each in (spec.pre, spec.post)
        )
        both, first = beside_target(block, spec, target.config), len(target.layers)
        self._layers = [
            Layer(both, first + n, load.within(f"model.layers.{n}"), earlier=target.layers)
            for n in range(len(block.layers))
        ]
        self._last_norm = load.norm(block.last_norm)
        self.output: WholeOutput | _Clusters
        if spec.clusters:
            self.output = _Clusters(spec.clusters, spec.output, load)
        else:
            self.output = WholeOutput(block, spec.output, load)
        self.passes = Passes(both, load.settings, self._step)

    def states(self, features: Tensor) -> Tensor:
        """Of committed positions, from what the target's pass gave for them."""
        return self._target.normed(features)

    def forward(
        self, tokens: Sequence[int], states: Tensor, spans: Sequence[Span], cache: ModelCache
    ) -> tuple[Tensor, Tensor]:
        """What `output` takes, and the states after the tokens.

        Each token has a span of its sequence's last slot, in `cache`, a view of the target's.
        """
        embedded = self._target.embeddings.embed(tokens)
        both = self.passes(spans, _SlotsBefore(cache), embedded, states)
        normed, states = torch.split(both, [self.config.block.hidden_size, states.shape[1]], 1)
        return normed.contiguous(), states

    def warm_up(
        self, features: Tensor, spans: Sequence[Span], cache: ModelCache, logit_rows: int
    ) -> None:
        last = [replace(span, start=span.end - 1, parents=()) for span in spans]
        states = self.states(features[: len(last)])
        self.output.logits(self.forward([0] * len(last), states, last, cache)[0])

    def _step(self, segments: list[Segment], embedded: Tensor, states: Tensor) -> Tensor:
        embedded = self._kernels.scale_add(embedded, self._target.config.embedding_scale)
        x = self._pre(self._kernels.concat([embedded, states]))
        for layer in self._layers:
            x = layer(x, segments)
        normed = self._last_norm(x)
        return self._kernels.concat([normed, self._post(normed)])


class _SlotsBefore(ModelCache):
    """Has each row attend as if it lay one slot earlier. The target has yet to write its own."""

    def __init__(self, cache: ModelCache) -> None:
        super().__init__(cache.items())
        self._cache = cache

    def spans_by_cache(self, spans: Sequence[Span]) -> list[tuple[KVCache, Sequence[Span]]]:
        earlier = [replace(span, start=span.start - 1, end=span.end - 1) for span in spans]
        return self._cache.spans_by_cache(earlier)


class WholeOutput(TokenMatrix):
    """An output layer that computes every token, so that a shortlist can stand in for it."""

    def __init__(self, block: ModelConfig, spec: LinearSpec, load: Loader) -> None:
        super().__init__(load, spec.name, spec.outputs, spec.inputs)
        self.config = replace(block, logit_cap=None)  # transformers caps no assistant's logits
        self.settings, self.kernels = load.settings, load.kernels

    def output_rows(self, tokens: Sequence[int]) -> Tensor:
        return self.embed(tokens)


class _Clusters:
    """An output layer that computes only the tokens of the best clusters. Every rank has it all."""

    def __init__(self, spec: ClustersSpec, output: LinearSpec, load: Loader) -> None:
        self._top_k, self._vocab_size = spec.top_k, output.outputs
        self._centroids = load.linear(load.projection(spec.centroids))
        order = load.weights.integers(spec.order, self._vocab_size)
        if not torch.equal(order.sort().values, torch.arange(self._vocab_size)):
            raise DraftmeshError(
                f"{spec.order} of {load.weights.model} does not name each token once; "
                "download or copy the assistant again"
            )
        clusters, weight = order.view(spec.centroids.outputs, -1), load.projection(output).weight
        self._stack = load.for_tokens().stack(([weight[each]] for each in clusters), len(clusters))
        self._tokens = clusters.to(load.kernels.device)

    def logits(self, normed: Tensor) -> Tensor:
        best = self._centroids(normed).topk(self._top_k).indices
        chosen = self._stack.chosen(normed[:, None].repeat(1, self._top_k, 1), best.int())
        logits = normed.new_full((len(normed), self._vocab_size), -torch.inf)
        return logits.scatter_(1, self._tokens[best].flatten(1), chosen.flatten(1))
