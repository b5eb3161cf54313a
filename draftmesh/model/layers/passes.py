"""Prepares a pass over some spans: their positions, and which rows attend in which way."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftmesh.model.layers.cache import ModelCache
from draftmesh.model.layers.images import (
    BidirectionalAttention,
    ImageRows,
    cut_at_images,
    is_in_image,
    positions_on_axes,
)
from draftmesh.model.layers.rope import Rotations
from draftmesh.model.spec import CacheSpec, ModelConfig, RopeSpec, StateSpec
from draftmesh.model.weights.loader import DTYPES, Settings
from draftmesh_kernels import (
    NO_ADAPTER,
    Attention,
    CacheShape,
    Others,
    Recurrence,
    Span,
    StateCache,
    StateShape,
)

# Expanding costs a projection of the whole context, and saves two thirds of each row's attention.
_ROWS_WORTH_EXPANDING = 160
_MOST_ABSENT_ROWS = 32  # of a span: a graph multiplies other ranks' rows too


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of a pass."""

    rows: int
    rotations: Mapping[RopeSpec, Tensor]
    attentions: Mapping[CacheSpec | StateSpec, Attention]  # none if the rows are another rank's
    expanded: tuple[ModelCache, Span] | None = None  # one span, in MLA's expanded form
    # These are there only if some row of the pass has an adapter. int32, and negative for none:
    adapters: Tensor | None = None  # [rows, 1]: the number of each row's adapter
    head_adapters: Tensor | None = None  # [rows, heads], for MLA: `adapter * heads + head`
    recurrence: Recurrence | None = None  # for the recurrent layers
    # With data-parallel attention, int32 [rows of the whole pass, 1]: the rank that has each row.
    dp_ranks: Tensor | None = None
    # Sparse MLA: the slots that the last layer with an indexer chose. That layer writes them.
    chosen: list[Tensor] = field(default_factory=list, kw_only=True)


class ReadRows(NamedTuple):
    """The rows of a pass whose features are read, and segments of those alone."""

    rows: list[int]
    segments: list[Segment]


def adapters_of(segments: Sequence[Segment]) -> Tensor | None:
    """Of all rows of a pass."""
    each = [segment.adapters for segment in segments if segment.adapters is not None]
    return torch.cat(each) if len(each) > 1 else segments[0].adapters


def _followed_by(
    layers: Callable[..., Tensor], then: Callable[[Tensor], Tensor]
) -> Callable[..., Tensor]:
    return lambda *arguments: then(layers(*arguments))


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
        self._state_shapes = [
            StateShape(layers, *astuple(spec.of_rank(slices)))
            for spec, layers in config.state_groups().items()
        ]
        self._latent_heads = max(g.of_rank(slices).heads if g.latent else 1 for g in self._groups)
        context, device = settings.max_model_len or config.max_length, settings.kernels.device
        ropes = config.ropes()
        self._rotations = {rope: Rotations(rope, device, context) for rope in ropes}
        # The two forms differ in rounding, which an fp8 cache would magnify to whole steps.
        by_default = math.inf if settings.cache_dtype == "fp8" else _ROWS_WORTH_EXPANDING
        least = {"auto": by_default, "expanded": 2, "absorbed": math.inf}[settings.mla_prefill]
        expands = any(group.latent and not group.chosen for group in self._groups)
        self._least_expanded = least if expands else math.inf
        self._followed: dict[object, Callable[..., Tensor]] = {}  # kept, as they name their tapes
        self._example: list[Tensor] = []  # a row of each input of the first pass
        # What the settings change in this model's bits, and how its layers share blocks.
        factors = [rope.factors(context) for rope in ropes]
        self.variant = (self._least_expanded, factors, list(self._groups.items()))

    def block_bytes(self, block_size: int) -> int:
        """With all groups side by side."""
        return sum(shape.block_bytes for shape in self._shapes(block_size).values())

    def cache(
        self,
        memory: Tensor,
        block_size: int,
        states: Tensor | None = None,
        whole: Tensor | None = None,
    ) -> ModelCache:
        """Computes in place in `memory`, which is bytes `[blocks, block_bytes]`.

        Given the `whole` blocks that `memory` is a part of, the windowed groups lie in those, and
        spans need their `windows`. `states` is from `state_memory`; by default, for one sequence.
        """
        kernels, shapes = self._settings.kernels, self._shapes(block_size)
        regions = {
            group: whole[:, : shape.block_bytes]
            for group, shape in shapes.items()
            if group.window and whole is not None
        }
        windowed = list(regions)
        sizes = {group: shapes[group].block_bytes for group in shapes if group not in regions}
        used = memory[:, : sum(sizes.values())]
        regions |= zip(sizes, torch.split(used, list(sizes.values()), 1), strict=True)
        caches = ((group, kernels.cache(regions[group], shapes[group])) for group in shapes)
        if not self._state_shapes:
            return ModelCache(caches, windowed)
        [shape] = self._state_shapes
        states = self.state_memory(1) if states is None else states
        return ModelCache(caches, windowed, (kernels.states(states, shape), states), whole)

    def state_memory(self, sequences: int) -> Tensor:
        """For their recurrent states. On a CPU, each takes memory from its first use on."""
        values = sum(shape.values for shape in self._state_shapes)
        memory = torch.empty(sequences, values, device=self._settings.kernels.device)
        memory[0] = 0  # a probe reads it unwritten
        for shape in self._state_shapes:  # a GPU takes the memory for their drafts now
            self._settings.kernels.states(memory, shape)
        return memory

    def private_cache(self, blocks: int, block_size: int, states: int = 1) -> ModelCache:
        """Outside any pool."""
        shape, device = (blocks, self.block_bytes(block_size)), self._settings.kernels.device
        memory = torch.zeros(shape, dtype=torch.uint8, device=device)
        return self.cache(memory, block_size, self.state_memory(states))

    def record(self, cache: ModelCache, sequences: int) -> None:
        """After a warm-up: has a GPU record its graphs now, and not in the first requests."""
        one = [Span([], 0, 1)]
        if self._example and self._replayable(one, 1):
            first, *paged = cache.values()
            others = [*paged, cache.states] if cache.states else paged
            inputs = self._rotations_of(one)
            if self._settings.group.parallelism.data_parallel:
                inputs.append(self._by_row(one, [0]))
            first.record(sequences, self._whole, *inputs, *self._example, others=others)

    def __call__(
        self,
        spans: Sequence[Span],
        cache: ModelCache,
        *inputs: Tensor,
        images: ImageRows | None = None,
        then: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """`layers` gets the `images` too, if there are any. Its result goes through `then`."""
        self._example = self._example or [x[:1].clone() for x in inputs]
        group = self._settings.group
        adapted = any(span.adapter != NO_ADAPTER for span in spans)
        dp_ranks = None
        if group.parallelism.data_parallel:
            dp_ranks = self._by_row(spans, [span.rank for span in spans])
        if not images and self._replayable(spans, inputs[0].shape[0]):
            # The first cache can replay the pass from a tape or a CUDA graph.
            (first, own_spans), *paged = cache.spans_by_cache(spans)
            others: Others = [*paged, (cache.states, spans)] if cache.states else paged
            if dp_ranks is not None:
                own_spans = self._for_this_rank(own_spans, spans)
                others = [(each, self._for_this_rank(its, spans)) for each, its in others]
                inputs = (dp_ranks, *inputs)
            inputs = (*self._rotations_of(spans), *inputs)
            if adapted:
                inputs = (*inputs, *self._adapters_of(spans))
            layers: Callable[..., Tensor] = self._whole_adapted if adapted else self._whole
            if then:
                layers = self._followed.setdefault((adapted, then), _followed_by(layers, then))
            return first.run(own_spans, layers, *inputs, others=others)
        bidirectional = images.bidirectional if images else "none"
        segments = self._segments(spans, cache, cache.states, bidirectional, dp_ranks)
        layers = partial(self._layers, images=images) if images else self._layers
        result = layers(segments, *inputs)
        return then(result) if then else result

    def for_read_rows(self, spans: Sequence[Span], cache: ModelCache, *inputs: Tensor) -> Tensor:
        """`layers` gets the `read` rows too. Layers that take only those must not be recurrent."""
        rows: list[int] = []
        end = 0
        for span in spans:
            end += span.end - span.start
            rows += range(end - (span.end - span.start - span.unread), end)
        rests = [replace(span, start=span.start + span.unread, unread=0) for span in spans]
        segments = self._segments([rest for rest in rests if rest.start < rest.end], cache, None)
        whole = self._segments(spans, cache, cache.states)
        return self._layers(whole, *inputs, read=ReadRows(rows, segments))

    def _segments(
        self,
        spans: Sequence[Span],
        cache: ModelCache,
        states: StateCache | None,
        bidirectional: str = "none",
        dp_ranks: Tensor | None = None,
    ) -> list[Segment]:
        group, segments = self._settings.group, []
        adapted = any(span.adapter != NO_ADAPTER for span in spans)
        if bidirectional != "none":
            spans = [part for span in spans for part in cut_at_images(span)]

        def kind(span: Span) -> tuple[bool, bool, bool]:
            in_image = bidirectional != "none" and is_in_image(span)
            return group.owns(span.rank), self._expanded(span), in_image

        for (own, expands, in_image), run in groupby(spans, kind):
            for its in [[span] for span in run] if expands or in_image else [list(run)]:
                rows = sum(span.end - span.start for span in its)
                paged = cache.spans_by_cache(its) if own else []
                attentions: dict[CacheSpec | StateSpec, Attention] = {}
                for spec, (each, its_spans) in zip(self._groups, paged, strict=False):
                    if not (in_image and (spec.window or bidirectional == "all")):
                        attentions[spec] = each.attention(its_spans)
                    elif self._settings.kernels.asynchronous:
                        both_ways = replace(its_spans[0], bidirectional=True)
                        attentions[spec] = each.attention([both_ways])
                    else:
                        attentions[spec] = BidirectionalAttention(each, its_spans[0])
                recurrence = states.attention(its) if own and states else None
                expanded = (cache, its[0]) if expands else None
                rotations = dict(zip(self._rotations, self._rotations_of(its), strict=True))
                adapters: tuple[Tensor | None, Tensor | None] = (None, None)
                if adapted:
                    adapters = self._adapters_of(its)
                segments.append(
                    Segment(rows, rotations, attentions, expanded, *adapters, recurrence, dp_ranks)
                )
        return segments

    def _replayable(self, spans: Sequence[Span], rows: int) -> bool:
        """Of several ranks' passes, those that fit a tape or a graph."""
        group, kernels = self._settings.group, self._settings.kernels
        if any(map(self._expanded, spans)):
            return False
        if group.size == 1:
            return True
        if rows > kernels.taped_rows:
            return False
        if not kernels.asynchronous:  # a tape skips the rows before and after this rank's
            own_runs = sum(own for own, _ in groupby(group.owns(span.rank) for span in spans))
            return own_runs <= 1 and not group.sums
        short = all(span.end - span.start <= _MOST_ABSENT_ROWS for span in spans)
        return not group.parallelism.data_parallel or short

    def _for_this_rank(self, seen: Sequence[Span], spans: Sequence[Span]) -> Sequence[Span]:
        """Of the `spans` as a cache sees them. A GPU needs all, so that ranks pad them alike."""
        group = self._settings.group
        pairs = zip(seen, (group.owns(span.rank) for span in spans), strict=True)
        if self._settings.kernels.asynchronous:
            return [span if own else replace(span, absent=True) for span, own in pairs]
        return [span for span, own in pairs if own]

    def _whole(
        self, *arguments: Any, adapters: tuple[Tensor | None, Tensor | None] = (None, None)
    ) -> Tensor:
        """Takes the segment's attentions, recurrence, rotations and `dp_ranks`, then the inputs."""
        rest = iter(arguments)
        attentions: dict[CacheSpec | StateSpec, Attention] = {g: next(rest) for g in self._groups}
        recurrence = next(rest) if self._state_shapes else None
        rotations = {rope: next(rest) for rope in self._rotations}
        dp_ranks = next(rest) if self._settings.group.parallelism.data_parallel else None
        rows = len(arguments[-1])
        segment = Segment(rows, rotations, attentions, None, *adapters, recurrence, dp_ranks)
        return self._layers([segment], *rest)

    def _whole_adapted(self, *arguments: Any) -> Tensor:
        """Has a tape of its own, so that a pass with no adapter pays nothing for them."""
        return self._whole(*arguments[:-2], adapters=(arguments[-2], arguments[-1]))

    def _shapes(self, block_size: int) -> dict[CacheSpec, CacheShape]:
        dtype, ranks = DTYPES[self._settings.cache_dtype], self._settings.group.parallelism.slices
        shapes = {}
        for spec, layers in self._groups.items():
            own = spec.of_rank(ranks)
            sizes = (layers, own.heads, own.kv_heads, own.head_dim, block_size)
            shapes[spec] = CacheShape(*sizes, dtype, own.latent, self._first_slot, own.chosen)
        return shapes

    def _expanded(self, span: Span) -> bool:
        return not span.parents and span.end - span.start >= self._least_expanded

    def _adapters_of(self, spans: Sequence[Span]) -> tuple[Tensor, Tensor]:
        device, heads = self._settings.kernels.device, self._latent_heads
        adapters = self._by_row(spans, [span.adapter for span in spans])
        return adapters, adapters * heads + torch.arange(heads, dtype=torch.int32, device=device)

    def _by_row(self, spans: Sequence[Span], numbers: Sequence[int]) -> Tensor:
        """From a number for each span to int32 `[rows, 1]`."""
        pairs = zip(spans, numbers, strict=True)
        rows = [[number] for span, number in pairs for _ in range(span.start, span.end)]
        device = self._settings.kernels.device
        return torch.tensor(rows, dtype=torch.int32).to(device, non_blocking=True)

    def _rotations_of(self, spans: Sequence[Span]) -> list[Tensor]:
        """For each rope."""
        positions = [position for span in spans for position in span.positions()]
        has_images = any(span.images for span in spans)
        return [
            table.on_axes(*positions_on_axes(spans))
            if has_images and rope.sections
            else table.at(positions)
            for rope, table in self._rotations.items()
        ]
