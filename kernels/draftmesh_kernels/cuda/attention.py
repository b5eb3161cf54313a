"""One pass's attention: Triton writes the cache, and the pool's wrappers read it."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from draftmesh_kernels.cuda import fused, store
from draftmesh_kernels.cuda.pool import Pool, Wrapper
from draftmesh_kernels.cuda.rounding import rounded
from draftmesh_kernels.cuda.spans import needs_mask
from draftmesh_kernels.cuda.tables import Table
from draftmesh_kernels.indexing import upload


class Reader(Protocol):
    def __call__(
        self, queries: Tensor, pages: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor: ...


class PagedAttention:
    def __init__(self, pool: Pool, places: Tensor, read: Reader) -> None:
        """`places` are a `Table`'s. Padding stores nothing, and its result is zeros."""
        self._pool, self._places, self._read = pool, places, read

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
        pool = self._pool
        if pool.shape.latent:  # scaled as they are rounded, so that a plan serves any layer
            narrow = torch.empty(queries.shape, dtype=pool.query_type, device=queries.device)
            queries, scale = torch.mul(queries, scale, out=narrow), 1
        heads = (
            rounded(queries, pool.query_type).contiguous().view(len(queries), pool.shape.heads, -1)
        )
        mixed = self._read(heads, pool.pages[layer], scale, window, sinks)
        return fused.real_rows(mixed.flatten(1), self._places)


class Planner:
    """A cache's wrappers outside graphs. Each is planned again when another table needs it."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self._wrappers: dict[tuple[bool, int | None], tuple[Wrapper, Table | None]] = {}

    def planned(self, table: Table, window: int | None) -> Wrapper:
        key = (needs_mask(table.spans[0]), window)
        wrapper, planned_for = self._wrappers.get(key) or (self.pool.wrapper(), None)
        if planned_for is not table:
            wrapper.plan(table, window)
        self._wrappers[key] = wrapper, table
        return wrapper


class EagerReader:
    """Reads for trees apart, as a prefill chunk in their batch would need a large mask too."""

    def __init__(self, planner: Planner, table: Table) -> None:
        self._planner, pool, spans = planner, planner.pool, table.spans
        masked = [pool.masks and needs_mask(span) for span in spans]
        self._tables = [table]
        self._rows: list[Tensor] = []  # each table's, if there are two
        if any(masked) and not all(masked):
            groups = ([s for s, its in zip(spans, masked, strict=True) if its == m] for m in (0, 1))
            self._tables = [pool.table(group) for group in groups]
            in_tree = np.repeat(masked, np.diff(table.row_starts))
            self._rows = [upload(np.flatnonzero(its), pool.device) for its in (~in_tree, in_tree)]

    def __call__(
        self, queries: Tensor, pages: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        wrappers = [self._planner.planned(table, window) for table in self._tables]
        if len(wrappers) == 1:
            return wrappers[0].run(queries, pages, scale, sinks)
        out = torch.empty_like(queries)
        for wrapper, rows in zip(wrappers, self._rows, strict=True):
            out[rows] = wrapper.run(queries[rows], pages, scale, sinks)
        return out
