"""A cache on a GPU. Its layout is the reference's."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from draftmesh_kernels.cuda.attention import EagerReader, PagedAttention, Planner
from draftmesh_kernels.cuda.graphs import Graphs, Part
from draftmesh_kernels.cuda.pool import Pool
from draftmesh_kernels.cuda.spans import folded
from draftmesh_kernels.cuda.sparse import SparseAttention
from draftmesh_kernels.cuda.states import CudaStates
from draftmesh_kernels.indexing import upload
from draftmesh_kernels.interface import Attention, CacheShape, Layers, Move, Others, Span
from draftmesh_kernels.reference_cache import ReferenceCache


class PagedCache(ReferenceCache):
    def __init__(
        self,
        memory: Tensor,
        shape: CacheShape,
        kind: Callable[[Tensor, CacheShape], Pool],
        graphs: bool,
    ) -> None:
        super().__init__(memory, shape)
        self.pool = kind(self.data, shape)
        self.trees = self.pool.trees
        self._planner = Planner(self.pool)
        self._graphs = Graphs() if graphs else None

    def attention(self, spans: Sequence[Span]) -> Attention:
        table = self.pool.table(_as_read(self, spans))
        if self.shape.chosen:
            planned = partial(self._planner.planned, table, None)
            return SparseAttention(self.pool, table.places, planned)
        return PagedAttention(self.pool, table.places, EagerReader(self._planner, table))

    def run(
        self, spans: Sequence[Span], layers: Layers, *inputs: Tensor, others: Others = ()
    ) -> Tensor:
        every = [(self, spans), *others]
        if self._graphs and (parts := _parts([cache for cache, _ in every])):
            result = self._graphs.run(parts, [_as_read(*each) for each in every], layers, inputs)
            if result is not None:
                return result
        return super().run(spans, layers, *inputs, others=others)

    def record(
        self, sequences: int, layers: Layers, *inputs: Tensor, others: Sequence[object] = ()
    ) -> None:
        if self._graphs and (parts := _parts([self, *others])):
            self._graphs.record(parts, sequences, layers, inputs)

    def move(self, moves: Sequence[Move]) -> None:
        if not moves:
            return
        located = [self.locate(blocks, slots) for blocks, *slots in moves]
        blocks, offsets = upload(np.array(located).transpose(1, 2, 0).copy(), self.pool.device)
        words = self.data.view(torch.int16)
        words[blocks[1], :, :, offsets[1]] = words[blocks[0], :, :, offsets[0]]

    def latents(self, layer: int, blocks: Sequence[int], start: int, end: int) -> Tensor:
        size = self.shape.block_size
        needed = np.array(blocks[start // size : -(-end // size)], np.int64)
        words = self.data.view(torch.int16)[:, layer, 0, :, 0][upload(needed, self.pool.device)]
        return words.flatten(0, 1)[start % size :][: end - start].view(self.shape.dtype).float()


def _parts(caches: Sequence[object]) -> list[Part]:
    """None at all, if one of the caches can have no part in a graph."""
    parts: list[Part] = []
    for cache in caches:
        if isinstance(cache, CudaStates):
            parts.append(cache)
        elif isinstance(cache, PagedCache) and cache._graphs:
            parts.append(cache.pool)
        else:
            return []
    return parts


def _as_read(cache: object, spans: Sequence[Span]) -> Sequence[Span]:
    if isinstance(cache, PagedCache) and not cache.shape.latent:
        return folded(spans, cache.shape.first_slot)
    return spans
