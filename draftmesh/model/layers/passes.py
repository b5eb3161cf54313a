"""Prepares a pass over some spans: their positions, and which rows attend in which way."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from draftmesh.model.layers.rope import Rotations
from draftmesh.model.spec import CacheSpec, ModelConfig, RopeSpec
from draftmesh.model.weights.loader import DTYPES, Settings
from draftmesh_kernels import NO_ADAPTER, Attention, CacheShape, KVCache, Move, Span

# Expanding costs a projection of the whole context, and saves two thirds of each row's attention.
_ROWS_WORTH_EXPANDING = 160


class ModelCache(dict[CacheSpec, KVCache]):
    """A model's view of a pool: a cache for each group of layers, side by side in each block."""

    @property
    def trees(self) -> bool:
        return all(cache.trees for cache in self.values())

    def move(self, moves: Sequence[Move]) -> None:
        for cache in self.values():
            cache.move(moves)


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of a pass."""

    rows: int
    rotations: Mapping[RopeSpec, Tensor]
    attentions: Mapping[CacheSpec, Attention]  # none if the rows are another rank's
    expanded: tuple[ModelCache, Span] | None = None  # one span, in MLA's expanded form
    # These are there only if some row of the pass has an adapter. int32, and negative for none:
    adapters: Tensor | None = None  # [rows, 1]: the number of each row's adapter
    head_adapters: Tensor | None = None  # [rows, heads], for MLA: `adapter * heads + head`


def adapters_of(segments: Sequence[Segment]) -> Tensor | None:
    """Of all rows of a pass."""
    each = [segment.adapters for segment in segments if segment.adapters is not None]
    return torch.cat(each) if len(each) > 1 else segments[0].adapters


class Passes:
    """Runs `layers(segments, *inputs)` for a model or a head."""

    def __init__(
        self,
        config: ModelConfig,
        settings: Settings,
        layers: Callable[..., Tensor],
        first_slot: int = 0,
    ) -> None:
        self._settings, self._layers, self._first_slot = settings, layers, first_slot
        self._groups = config.cache_groups()
        slices = settings.group.parallelism.slices
        self._latent_heads = max(g.of_rank(slices).heads if g.latent else 1 for g in self._groups)
        context, device = settings.max_model_len or config.max_length, settings.kernels.device
        ropes = dict.fromkeys(layer.attention.rope for layer in config.layers)
        self._rotations = {rope: Rotations(rope, device, context) for rope in ropes}
        # The two forms differ in rounding, which an fp8 cache would magnify to whole steps.
        by_default = math.inf if settings.cache_dtype == "fp8" else _ROWS_WORTH_EXPANDING
        least = {"auto": by_default, "expanded": 2, "absorbed": math.inf}[settings.mla_prefill]
        self._least_expanded = least if any(group.latent for group in self._groups) else math.inf
        # What the settings change in this model's bits.
        self.variant = (self._least_expanded, [rope.factors(context) for rope in ropes])

    def block_bytes(self, block_size: int) -> int:
        return sum(shape.block_bytes for shape in self._shapes(block_size))

    def cache(self, memory: Tensor, block_size: int) -> ModelCache:
        """Computes in place in `memory`, which is bytes `[blocks, block_bytes]`."""
        shapes = self._shapes(block_size)
        regions = torch.split(memory, [shape.block_bytes for shape in shapes], 1)
        caches = map(self._settings.kernels.cache, regions, shapes)
        return ModelCache(zip(self._groups, caches, strict=True))

    def private_cache(self, blocks: int, block_size: int) -> ModelCache:
        """Outside any pool."""
        shape, device = (blocks, self.block_bytes(block_size)), self._settings.kernels.device
        return self.cache(torch.zeros(shape, dtype=torch.uint8, device=device), block_size)

    def __call__(self, spans: Sequence[Span], cache: ModelCache, *inputs: Tensor) -> Tensor:
        group, segments = self._settings.group, []
        adapted = any(span.adapter != NO_ADAPTER for span in spans)
        if group.size == len(cache) == 1 and not any(map(self._expanded, spans)):
            [only] = cache.values()  # which can replay the pass from a tape or a CUDA graph
            inputs = (*self._rotations_of(spans).values(), *inputs)
            if adapted:
                return only.run(spans, self._whole_adapted, *self._adapters_of(spans), *inputs)
            return only.run(spans, self._whole, *inputs)
        for (own, alone), run in groupby(spans, lambda s: (group.owns(s.rank), self._expanded(s))):
            for its in [[span] for span in run] if alone else [list(run)]:
                rows = sum(span.end - span.start for span in its)
                attentions = {spec: each.attention(its) for spec, each in cache.items() if own}
                expanded = (cache, its[0]) if alone else None
                rotations = self._rotations_of(its)
                adapters = self._adapters_of(its) if adapted else (None, None)
                segments.append(Segment(rows, rotations, attentions, expanded, *adapters))
        return self._layers(segments, *inputs)

    def _whole(
        self,
        attention: Attention,
        *inputs: Tensor,
        adapters: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> Tensor:
        """The first inputs are the rotations."""
        rotations = dict(zip(self._rotations, inputs, strict=False))
        attentions = dict.fromkeys(self._groups, attention)
        segment = Segment(len(inputs[0]), rotations, attentions, None, *adapters)
        return self._layers([segment], *inputs[len(rotations) :])

    def _whole_adapted(self, attention: Attention, *inputs: Tensor) -> Tensor:
        """Has a tape of its own, so that a pass with no adapter pays nothing for them."""
        return self._whole(attention, *inputs[2:], adapters=(inputs[0], inputs[1]))

    def _shapes(self, block_size: int) -> list[CacheShape]:
        dtype, ranks = DTYPES[self._settings.cache_dtype], self._settings.group.parallelism.slices
        shapes = []
        for spec, layers in self._groups.items():
            own = spec.of_rank(ranks)
            sizes = (layers, own.heads, own.kv_heads, own.head_dim, block_size)
            shapes.append(CacheShape(*sizes, dtype, own.latent, self._first_slot))
        return shapes

    def _expanded(self, span: Span) -> bool:
        return not span.parents and span.end - span.start >= self._least_expanded

    def _adapters_of(self, spans: Sequence[Span]) -> tuple[Tensor, Tensor]:
        numbers = [[span.adapter] for span in spans for _ in range(span.start, span.end)]
        device, heads = self._settings.kernels.device, self._latent_heads
        adapters = torch.tensor(numbers, dtype=torch.int32).to(device, non_blocking=True)
        return adapters, adapters * heads + torch.arange(heads, dtype=torch.int32, device=device)

    def _rotations_of(self, spans: Sequence[Span]) -> dict[RopeSpec, Tensor]:
        positions = [position for span in spans for position in span.positions()]
        return {rope: table.at(positions) for rope, table in self._rotations.items()}
