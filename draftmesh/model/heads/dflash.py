"""DFlash (arXiv 2602.06036): a head that guesses a whole block of tokens in one pass.

In every layer, slot `i` of its cache is a projection of the target's features at position `i`.
That is the context. A draft block's rows lie in the slots after it, until it overwrites them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from draftmesh.model.checkpoint.dflash import MASK_EMBEDDING, DFlashSpec, MarkovSpec, SelectorSpec
from draftmesh.model.checkpoint.heads import HeadConfig
from draftmesh.model.decoder import Decoder, scaled_logits
from draftmesh.model.heads.dflash2 import ConvolvedLayer, Selector
from draftmesh.model.heads.dspark import Markov
from draftmesh.model.heads.vocabulary import DraftVocabulary
from draftmesh.model.layers.cache import ModelCache
from draftmesh.model.layers.layer import Layer
from draftmesh.model.layers.passes import Passes, Segment
from draftmesh.model.spec import LinearSpec
from draftmesh.model.weights.loader import Loader, Norm
from draftmesh_kernels import Attention, KVCache, Span
from draftmesh_kernels.indexing import indices, take
from draftmesh_kernels.interface import Layers


class Correction(Protocol):
    """Makes a depth's logits depend on the token before, in DFlash 2 and DSpark."""

    def by_depth(self, states: Tensor, logits: Tensor) -> Sequence[Any]:
        """What `logits` needs of each row of a block's pass."""

    def logits(self, depths: Sequence[Any], previous: Sequence[int]) -> Tensor:
        """Of some nodes, over the target's vocabulary. It calls no other rank."""


class DFlash:
    def __init__(self, config: HeadConfig, load: Loader, target: Decoder) -> None:
        assert config.dflash
        self.config, self.spec, self._target = config, config.dflash, target
        block, size = config.block, config.block.hidden_size

        def norm(name: str) -> Norm:
            return load.norm(replace(block.last_norm, name=name))

        self._fc = load.linear(load.projection(LinearSpec("fc", size, size * len(config.taps))))
        self._context_norm, self.last_norm = norm("hidden_norm"), norm("norm")
        self._mask = load.vector(MASK_EMBEDDING, size) if MASK_EMBEDDING in load.weights else None
        self._layers = []
        for number in range(len(block.layers)):
            before = norm(f"layers.{number}.input_layernorm")
            # An fp8 cache's scale must suit the rows that come through either norm.
            either = torch.maximum(before.weight.abs(), self._context_norm.weight.abs())
            own = load.within(f"layers.{number}")
            if self.spec.convolutions:
                layer: Layer = ConvolvedLayer(config, number, own, either)
            else:
                layer = Layer(block, number, own, either)
            self._layers.append((before, layer))
        self._output = DraftVocabulary(config, load, target) if config.draft_vocab_size else None
        self.correction: Correction | None = None
        match self.spec.correction:
            case SelectorSpec() as spec:
                self.correction = Selector(spec, load, target.config.vocab_size)
            case MarkovSpec() as spec:
                self.correction = Markov(spec, load, self._output.tokens if self._output else None)
        # With data-parallel attention, each rank stores its own rows without the others.
        storing = replace(load.settings, group=load.group.for_attention)
        self.passes = Passes(block, storing, self.context_step)
        self._block_passes = Passes(block, load.settings, self.block_step)

    def store(self, features: Tensor, spans: Sequence[Span], cache: ModelCache) -> None:
        """Writes the spans' slots, from what the target's pass gave for those positions."""
        owns = self._target.settings.group.owns
        ranks = [span.rank for span in spans for _ in range(span.start, span.end)]
        if rows := [row for row, rank in enumerate(ranks) if owns(rank)]:
            own = [span for span in spans if owns(span.rank)]
            self.passes(own, cache, self.tapped(take(features, rows)))

    def forward(self, anchors: Sequence[int], spans: Sequence[Span], cache: ModelCache) -> Tensor:
        """Runs a draft block in each span. Returns the states of the rows that guess."""
        sizes = [span.end - span.start for span in spans]
        places = [place for size in sizes for place in range(size)]
        inputs = [self.embed(anchors, sizes)]
        if self.spec.convolutions:
            inputs.append(indices(places, inputs[0].device).int()[:, None])
        states = self._block_passes(spans, self._for_blocks(cache), *inputs)
        first = self.spec.first_guess
        return take(states, [row for row, place in enumerate(places) if place >= first])

    def record(self, cache: ModelCache, sequences: int) -> None:
        self.passes.record(cache, sequences)
        self._block_passes.record(self._for_blocks(cache), sequences)

    def _for_blocks(self, cache: ModelCache) -> ModelCache:
        return ModelCache(
            (group, cast(KVCache, _BlockCache(each, self.spec))) for group, each in cache.items()
        )

    def warm_up(
        self, features: Tensor, spans: Sequence[Span], cache: ModelCache, logit_rows: int
    ) -> None:
        self.store(features, spans, cache)
        blocks = [replace(span, start=span.end - 2, end=span.end, parents=()) for span in spans]
        logits = self.logits(states := self.forward([0] * len(spans), blocks, cache)[:logit_rows])
        if self.correction:
            self.correction.logits(self.correction.by_depth(states, logits), [0] * len(logits))

    def tapped(self, features: Tensor) -> Tensor:
        return features[:, self._target.config.hidden_size :].contiguous()

    def embed(self, anchors: Sequence[int], sizes: Sequence[int]) -> Tensor:
        """Draft blocks of these sizes."""
        tokens = []
        for anchor, size in zip(anchors, sizes, strict=True):
            tokens += [anchor] + [self.spec.mask_token] * (size - 1)
        embedded = self._target.embeddings.embed(tokens)
        if self._mask is not None:
            for block in torch.split(embedded, [*sizes]):
                block[1:] = self._mask
        return embedded * self.spec.embedding_scale

    def context_step(self, segments: list[Segment], tapped: Tensor) -> Tensor:
        [segment], context = segments, self._context_norm(self._fc(tapped))
        for _, layer in self._layers:
            layer.store(context, segment)
        return context

    def block_step(self, segments: list[Segment], x: Tensor, *places: Tensor) -> Tensor:
        for before, layer in self._layers:
            step = layer.convolved if isinstance(layer, ConvolvedLayer) else layer
            x = step(before(x), segments, x, *places)
        return self.last_norm(x)

    def logits(self, states: Tensor) -> Tensor:
        """Over the target's vocabulary, before any correction."""
        if self._output:
            return self._output.logits(states)
        target = self._target
        return scaled_logits(target.kernels, target.output.logits(states), self.config.block)


class _BlockAttention:
    """Lets a draft block's rows see one another, with kernels that have only causal masks.

    All rows are stored first. In `whole`, each query then attends as if it were its block's last
    row. It has been rotated already, so it keeps its own position.
    """

    def __init__(self, spec: DFlashSpec, causal: Attention, whole: Attention) -> None:
        self._spec, self._causal, self._whole = spec, causal, whole
        self.rope_and_store, self.store_latents = causal.rope_and_store, causal.store_latents

    def attend(
        self,
        layer: int,
        queries: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if self._spec.causal_sliding if window else self._spec.causal_full:
            return self._causal.attend(layer, queries, scale, window, sinks)
        # The window covers the context, and the block comes on top.
        window = window and window + self._spec.block_size
        return self._whole.attend(layer, queries, scale, window, sinks)


def _last_rows(spans: Sequence[Span]) -> list[Span]:
    """For each row, its span's last."""
    return [last for s in spans for last in [replace(s, start=s.end - 1)] * (s.end - s.start)]


@dataclass(frozen=True)
class _BlockCache:
    """What a pass needs of a cache, with the attention above."""

    cache: KVCache
    spec: DFlashSpec

    def attention(self, spans: Sequence[Span]) -> Attention:
        return _BlockAttention(self.spec, *map(self.cache.attention, (spans, _last_rows(spans))))

    def run(
        self,
        spans: Sequence[Span],
        layers: Layers,
        *inputs: Tensor,
        others: Sequence[tuple["_BlockCache", Sequence[Span]]],
    ) -> Tensor:
        caches, both = [self.cache, *(each.cache for each, _ in others)], (spans, _last_rows(spans))
        _, *views = product(caches, both)
        return self.cache.run(spans, _Paired(layers, self.spec, len(caches)), *inputs, others=views)

    def record(
        self, sequences: int, layers: Layers, *inputs: Tensor, others: Sequence["_BlockCache"]
    ) -> None:
        caches = [self.cache, *(each.cache for each in others)]
        _, *views = (cache for cache in caches for _ in range(2))
        self.cache.record(sequences, _Paired(layers, self.spec, len(caches)), *inputs, others=views)


@dataclass(frozen=True)
class _Paired:
    """Runs `layers` with each cache's two attentions as one. Equal ones share a tape."""

    layers: Layers
    spec: DFlashSpec
    caches: int

    def __call__(self, *arguments: Any) -> Tensor:
        rest = iter(arguments)
        pairs = [_BlockAttention(self.spec, next(rest), next(rest)) for _ in range(self.caches)]
        return self.layers(*pairs, *rest)
