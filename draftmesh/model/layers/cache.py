"""A model's view of a pool, and of its sequences' recurrent states."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftmesh.model.spec import CacheSpec, StateSpec
from draftmesh_kernels import KVCache, Span, StateCache


@dataclass(frozen=True)
class Kept:
    """What a sequence keeps of its span in the last pass."""

    span: Span
    path: Sequence[int]  # the accepted nodes
    # Blocks for a copy of its recurrent state, by the number of tokens that it is to be after.
    # None is within the span's committed rows.
    snapshots: Mapping[int, Sequence[int]] = field(default_factory=dict)


class ModelCache(dict[CacheSpec | StateSpec, KVCache]):
    """A cache for each paged group. All but the `windowed` lie side by side in a span's blocks."""

    def __init__(
        self,
        groups: Iterable[tuple[CacheSpec | StateSpec, KVCache]],
        windowed: Sequence[CacheSpec] = (),
        states: tuple[StateCache, Tensor] | None = None,
        whole: Tensor | None = None,
    ) -> None:
        """`states` comes with its memory. Snapshots of that fill `whole` blocks."""
        super().__init__(groups)
        numbers: dict[object, int] = {group: number for number, group in enumerate(windowed)}
        self._numbered = [(cache, numbers.get(group)) for group, cache in self.items()]
        self.states = states[0] if states else None
        self._state_memory = states[1] if states else torch.empty(0)
        self._whole = whole

    @property
    def trees(self) -> bool:
        return all(cache.trees for cache in self.values()) and (
            not self.states or self.states.trees
        )

    def spans_by_cache(self, spans: Sequence[Span]) -> list[tuple[KVCache, Sequence[Span]]]:
        """A windowed group sees a sequence as if it began with the first block that it has."""
        return [
            (cache, spans if number is None else [_in_window(span, number) for span in spans])
            for cache, number in self._numbered
        ]

    def keep(self, kept: Sequence[Kept]) -> None:
        """Moves accepted nodes to directly after their trunk, and advances the state over them."""
        for cache, spans in self.spans_by_cache([each.span for each in kept]):
            cache.move(
                [
                    (span.blocks, span.trunk + node, span.trunk + depth)
                    for span, each in zip(spans, kept, strict=True)
                    for depth, node in enumerate(each.path)
                    if node != depth
                ]
            )
        if self.states:
            rests = [(each.span.state, self._take_snapshots(self.states, each)) for each in kept]
            if paths := [(state, rows) for state, rows in rests if rows]:
                self.states.commit(paths)

    def restore(self, state: int, snapshot: Sequence[int]) -> None:
        for working, saved in self._pieces(state, snapshot):
            working.copy_(saved)

    def _take_snapshots(self, states: StateCache, kept: Kept) -> list[int]:
        """Advances the state from one to the next. Returns the rows that are left after them."""
        span, trunk = kept.span, kept.span.trunk - kept.span.start
        rows, done = [*range(trunk), *(trunk + node for node in kept.path)], span.committed_rows
        for position, blocks in sorted(kept.snapshots.items()):
            if position - span.start > done:
                states.commit([(span.state, rows[done : position - span.start])])
                done = position - span.start
            for working, saved in self._pieces(span.state, blocks):
                saved.copy_(working)
        return rows[done:]

    def _pieces(self, state: int, blocks: Sequence[int]) -> Iterator[tuple[Tensor, Tensor]]:
        assert self._whole is not None
        pieces = torch.split(self._state_memory[state].view(torch.uint8), self._whole.shape[1])
        for piece, block in zip(pieces, blocks, strict=True):
            yield piece, self._whole[block, : len(piece)]


def _in_window(span: Span, number: int) -> Span:
    first, blocks = span.windows[number]
    return Span(blocks, span.start - first, span.end - first, span.parents, dropped=first)
