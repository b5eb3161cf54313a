"""A cache that FlashInfer can read. Its layout is the reference's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from draftmesh_kernels.cuda.attention import EagerReader, PagedAttention, Planner
from draftmesh_kernels.cuda.graphs import Graphs
from draftmesh_kernels.cuda.pool import Pool
from draftmesh_kernels.cuda.tables import Paging
from draftmesh_kernels.cuda.transfer import upload
from draftmesh_kernels.interface import Attention, CacheShape, Layers, Move, Others, Span
from draftmesh_kernels.reference_cache import ReferenceCache


class PagedCache(ReferenceCache):
    def __init__(self, memory: Tensor, shape: CacheShape, graphs: bool) -> None:
        super().__init__(memory, shape)
        self.trees = not shape.latent
        self._pool = Pool(self.data, Paging(shape, len(memory), self.data.stride(0)))
        self._planner = Planner(self._pool)
        self._graphs = Graphs(self._pool) if graphs else None

    def attention(self, spans: Sequence[Span]) -> Attention:
        pool = self._pool
        places = upload(pool.paging.places(spans), pool.device)
        return PagedAttention(pool, places, EagerReader(self._planner, spans, pool.device))

    def run(
        self, spans: Sequence[Span], layers: Layers, *inputs: Tensor, others: Others = ()
    ) -> Tensor:
        """A graph takes paged caches only, each once. So recurrent layers run eagerly."""
        paged = [
            (cache._graphs, its)
            for cache, its in others
            if isinstance(cache, PagedCache) and cache._graphs and cache is not self
        ]
        result = None
        if self._graphs and len(paged) == len(others):
            result = self._graphs.run(spans, layers, inputs, paged)
        return super().run(spans, layers, *inputs, others=others) if result is None else result

    def move(self, moves: Sequence[Move]) -> None:
        if not moves:
            return
        located = [self.locate(blocks, slots) for blocks, *slots in moves]
        blocks, offsets = upload(np.array(located).transpose(1, 2, 0), self._pool.device)
        words = self.data.view(torch.int64)
        words[blocks[1], :, :, offsets[1]] = words[blocks[0], :, :, offsets[0]]

    def latents(self, layer: int, blocks: Sequence[int], start: int, end: int) -> Tensor:
        size = self.shape.block_size
        needed = np.array(blocks[start // size : -(-end // size)], np.int64)
        words = self.data.view(torch.int64)[:, layer, 0, :, 0][upload(needed, self._pool.device)]
        return words.flatten(0, 1)[start % size :][: end - start].view(self.shape.dtype).float()
