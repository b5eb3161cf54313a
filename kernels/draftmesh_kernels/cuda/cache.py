"""A cache on a GPU. Its layout is the reference's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from draftmesh_kernels.cuda.attention import EagerReader, PagedAttention, Planner
from draftmesh_kernels.cuda.graphs import Graphs
from draftmesh_kernels.cuda.pool import Pool
from draftmesh_kernels.cuda.sparse import SparseAttention
from draftmesh_kernels.cuda.tables import Paging
from draftmesh_kernels.indexing import upload
from draftmesh_kernels.interface import Attention, CacheShape, Layers, Move, Others, Span
from draftmesh_kernels.reference_cache import ReferenceCache


class PagedCache(ReferenceCache):
    def __init__(self, memory: Tensor, shape: CacheShape, kind: type[Pool], graphs: bool) -> None:
        super().__init__(memory, shape)
        self.pool = kind(self.data, Paging(shape, len(memory), self.data.stride(0)))
        self.trees = self.pool.trees
        self._planner = Planner(self.pool)
        self._graphs = Graphs() if graphs else None

    def attention(self, spans: Sequence[Span]) -> Attention:
        places = upload(self.pool.paging.places(spans), self.pool.device)
        read = EagerReader(self._planner, spans)
        if self.shape.chosen:
            return SparseAttention(self.pool, places, read, spans)
        return PagedAttention(self.pool, places, read)

    def run(
        self, spans: Sequence[Span], layers: Layers, *inputs: Tensor, others: Others = ()
    ) -> Tensor:
        """A graph takes paged caches only, each once. So recurrent layers run eagerly."""
        every = [(self, spans), *others]
        paged = {cache.pool: its for cache, its in every if isinstance(cache, PagedCache)}
        if self._graphs and len(paged) == len(every):
            result = self._graphs.run(paged, layers, inputs)
            if result is not None:
                return result
        return super().run(spans, layers, *inputs, others=others)

    def record(
        self, sequences: int, layers: Layers, *inputs: Tensor, others: Sequence[object] = ()
    ) -> None:
        pools = [cache.pool for cache in others if isinstance(cache, PagedCache)]
        if self._graphs and len(pools) == len(others):
            self._graphs.record([self.pool, *pools], sequences, layers, inputs)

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
