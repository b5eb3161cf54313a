"""One pass's attention: Triton writes the cache, and the pool's wrappers read it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from draftmesh_kernels.cuda import store
from draftmesh_kernels.cuda.pool import Pool, Wrapper
from draftmesh_kernels.cuda.tables import branches
from draftmesh_kernels.indexing import upload
from draftmesh_kernels.interface import Span


class Reader(Protocol):
    def __call__(
        self, queries: Tensor, pages: Tensor, window: int | None, sinks: Tensor | None
    ) -> Tensor: ...


class PagedAttention:
    def __init__(
        self, pool: Pool, places: Tensor, read: Reader, real: Tensor | None = None
    ) -> None:
        """`places` has each row's `Paging.places`, or -1 for a row that is not to be stored.

        In a graph, `real` is `[rows, 1]`: 0 for padding, and 1 for the other rows.
        """
        self._pool, self._places, self._read, self._real = pool, places, read, real

    def rope_and_store(self, layer: int, qkv: Tensor, rotations: Tensor) -> Tensor:
        pool = self._pool
        return store.rope_and_store(pool.data[:, layer], self._places, qkv, rotations, pool.shape)

    def store_latents(self, layer: int, keys: Tensor) -> None:
        store.store_latents(self._pool.data[:, layer], self._places, keys)

    def attend(
        self,
        layer: int,
        queries: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        # Scaled as they are rounded, so that a plan serves layers of any scale.
        rounded = torch.empty(queries.shape, dtype=self._pool.query_type, device=queries.device)
        torch.mul(queries, scale, out=rounded)
        heads = rounded.view(len(rounded), self._pool.shape.heads, -1)
        mixed = self._read(heads, self._pool.pages[layer], window, sinks).flatten(1)
        return mixed.float() if self._real is None else mixed * self._real


class Planner:
    """A cache's wrappers outside graphs. Each is planned again when other spans need it."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._wrappers: dict[tuple[bool, int | None], tuple[Wrapper, Sequence[Span]]] = {}

    def planned(self, spans: Sequence[Span], window: int | None) -> Wrapper:
        key = (branches(spans[0]), window)
        wrapper, planned_for = self._wrappers.get(key) or (self.pool.wrapper(), ())
        if planned_for is not spans:
            wrapper.plan(spans, window)
            self._wrappers[key] = (wrapper, spans)
        return wrapper


class EagerReader:
    """Reads for trees apart, as a prefill chunk in their batch would need a large mask too."""

    def __init__(self, planner: Planner, spans: Sequence[Span]) -> None:
        self._planner, device, masks = planner, planner.pool.device, planner.pool.masks
        trees = [span for span in spans if masks and branches(span)]
        chains = [span for span in spans if not (masks and branches(span))]
        self._groups = [group for group in (chains, trees) if group]
        self._rows: list[Tensor] = []  # each group's, if there are two
        if trees and chains:
            in_tree = np.repeat([*map(branches, spans)], [span.end - span.start for span in spans])
            self._rows = [upload(np.flatnonzero(rows), device) for rows in (~in_tree, in_tree)]

    def __call__(
        self, queries: Tensor, pages: Tensor, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        wrappers = [self._planner.planned(group, window) for group in self._groups]
        if len(wrappers) == 1:
            return wrappers[0].run(queries, pages, sinks)
        out = torch.empty_like(queries)
        for wrapper, rows in zip(wrappers, self._rows, strict=True):
            out[rows] = wrapper.run(queries[rows], pages, sinks)
        return out
