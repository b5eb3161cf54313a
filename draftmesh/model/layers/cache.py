"""A model's view of a pool, and of its sequences' recurrent states."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from draftmesh.model.spec import CacheSpec, StateSpec
from draftmesh_kernels import KVCache, Move, Span, StateCache


class ModelCache(dict[CacheSpec | StateSpec, KVCache]):
    """A cache for each paged group. All but the `windowed` lie side by side in a span's blocks."""

    def __init__(
        self,
        groups: Iterable[tuple[CacheSpec | StateSpec, KVCache]],
        windowed: Sequence[CacheSpec] = (),
        states: tuple[StateCache, Tensor] | None = None,
    ) -> None:
        """`states` comes with its memory."""
        super().__init__(groups)
        self._windowed: dict[object, int] = {group: number for number, group in enumerate(windowed)}
        self.states = states[0] if states else None
        self._state_memory = states[1] if states else torch.empty(0)

    @property
    def trees(self) -> bool:
        return all(cache.trees for cache in self.values()) and (
            not self.states or self.states.trees
        )

    def spans_by_cache(self, spans: Sequence[Span]) -> list[tuple[KVCache, Sequence[Span]]]:
        """A windowed group sees a sequence as if it began with the first block that it has."""
        return [
            (cache, spans if number is None else [_in_window(span, number) for span in spans])
            for cache, number in zip(self.values(), map(self._windowed.get, self), strict=True)
        ]

    def move(self, moves: Sequence[Move]) -> None:
        """For a cache with no `windowed` group."""
        for cache in self.values():
            cache.move(moves)

    def keep(self, paths: Sequence[tuple[Span, Sequence[int]]]) -> None:
        """Moves the accepted nodes of each span's tree to directly after its trunk."""
        for cache, spans in self.spans_by_cache([span for span, _ in paths]):
            cache.move(
                [
                    (span.blocks, span.trunk + node, span.trunk + depth)
                    for span, (_, path) in zip(spans, paths, strict=True)
                    for depth, node in enumerate(path)
                    if node != depth
                ]
            )

    def state_bytes(self, state: int) -> Tensor:
        return self._state_memory[state].view(torch.uint8)


def _in_window(span: Span, number: int) -> Span:
    first, blocks = span.windows[number]
    return Span(blocks, span.start - first, span.end - first, span.parents)
