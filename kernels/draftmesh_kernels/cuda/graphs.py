"""Records a model's layers once for each size of pass, and replays them."""

import gc
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftmesh_kernels.cuda import padding
from draftmesh_kernels.cuda.attention import PagedAttention
from draftmesh_kernels.cuda.padding import Size
from draftmesh_kernels.cuda.pool import Pool, Wrapper
from draftmesh_kernels.indexing import upload
from draftmesh_kernels.interface import Layers, Span

Pass = dict[Pool, Sequence[Span]]  # the same rows, as each group of layers sees them


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an abandoned graph in the middle of a recording would spoil the recording."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Group:
    """One pool's part in a graph."""

    def __init__(self, pool: Pool, size: Size) -> None:
        self._pool, self._size = pool, size
        self._places = torch.empty(size.rows, dtype=torch.int64, device=pool.device)
        self._spans: Sequence[Span] = ()
        self._wrappers: dict[int | None, Wrapper] = {}  # by window

    def attention(self, real: Tensor) -> PagedAttention:
        """Not kept here, as that cycle would hold the pool's memory until a collection."""
        return PagedAttention(self._pool, self._places, self._read, real)

    def load(self, spans: Sequence[Span], padded: Sequence[Span], rows: NDArray[np.int64]) -> None:
        places = np.full(self._size.rows, -1, np.int64)
        places[rows] = self._pool.paging.places(spans)
        self._places.copy_(upload(places, self._pool.device))
        self._spans = padded
        for window, wrapper in self._wrappers.items():
            wrapper.plan(padded, window)

    def _read(
        self, queries: Tensor, pages: Tensor, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        if window not in self._wrappers:
            self._wrappers[window] = self._pool.wrapper(self._size, window)
            self._wrappers[window].plan(self._spans, window)
        return self._wrappers[window].run(queries, pages, sinks)


class Graph:
    """Keeps alive what its recording reads.

    Padding has zeros for its inputs and its attention, so that all of it wakes the same experts.
    """

    def __init__(self, pools: Sequence[Pool], size: Size, inputs: Sequence[Tensor]) -> None:
        self._size, self._real = size, torch.empty(size.rows, 1, device=pools[0].device)
        self._groups = {pool: Group(pool, size) for pool in pools}
        self._inputs = [x.new_empty(size.rows, *x.shape[1:]) for x in inputs]
        self._recording = torch.cuda.CUDAGraph()

    def load(self, real: Pass, padded: Pass, inputs: Sequence[Tensor]) -> Tensor:
        """Returns where the real rows lie."""
        rows = np.array(padding.real_rows(next(iter(real.values())), self._size), np.int64)
        for pool, group in self._groups.items():
            group.load(real[pool], padded[pool], rows)
        index = upload(rows, self._real.device)
        self._real.zero_().index_fill_(0, index, 1)
        for buffer, x in zip(self._inputs, inputs, strict=True):
            buffer.zero_().index_copy_(0, index, x)
        return index

    def record(self, layers: Layers, memory: "torch.cuda._POOL_HANDLE") -> Tensor:
        """Returns the result of a plain run, which plans and compiles as a recording cannot."""
        attentions = [group.attention(self._real) for group in self._groups.values()]
        arguments = [*attentions, *self._inputs]
        result = layers(*arguments)
        with (
            _no_collection(),
            torch.cuda.device(self._real.get_device()),
            torch.cuda.graph(self._recording, pool=memory, capture_error_mode="thread_local"),
        ):
            self._output = layers(*arguments)
        return result

    def replay(self) -> Tensor:
        self._recording.replay()
        return self._output


class Graphs:
    """One model's. They share their working memory, so a result is copied out at once.

    Freeing any graph frees torch's cuBLAS workspace, which graphs that were recorded later use
    too. So drop a scratch cache before recording on the cache that serves.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, Graph] = {}
        self._memory = torch.cuda.graph_pool_handle()

    def record(
        self, pools: Sequence[Pool], sequences: int, layers: Layers, inputs: Sequence[Tensor]
    ) -> None:
        """Every size, from passes that are all padding and so write nothing."""
        for size in padding.sizes(sequences, _need_masks(pools)):
            self._run(dict.fromkeys(pools, ()), size, layers, [x[:0] for x in inputs])

    def run(self, real: Pass, layers: Layers, inputs: Sequence[Tensor]) -> Tensor | None:
        """None, with nothing done, if no graph suits the pass."""
        pool, spans = next(iter(real.items()))
        size = padding.padded_size(spans, pool.shape, _need_masks([*real]))
        return None if size is None else self._run(real, size, layers, inputs)

    def _run(
        self, real: Pass, size: Size, layers: Layers, inputs: Sequence[Tensor]
    ) -> Tensor | None:
        padded: Pass = {}
        for pool, spans in real.items():
            if (its := padding.padded(spans, size, pool.shape)) is None or not pool.fits(its, size):
                return None
            padded[pool] = its
        key = (layers, size, *real, *((x.shape[1:], x.dtype) for x in inputs))
        known = self._graphs.get(key)
        graph = known or Graph([*real], size, inputs)
        rows = graph.load(real, padded, inputs)
        result = graph.replay() if known else graph.record(layers, self._memory)
        self._graphs[key] = graph
        return result.index_select(0, rows)


def _need_masks(pools: Sequence[Pool]) -> bool:
    return any(pool.masks for pool in pools) and all(pool.trees for pool in pools)
