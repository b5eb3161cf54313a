"""Records a model's layers once for each size of pass, and replays them."""

import gc
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from weakref import WeakSet

import torch
from torch import Tensor

from draftmesh_kernels.cuda import padding
from draftmesh_kernels.cuda.attention import PagedAttention
from draftmesh_kernels.cuda.padding import Size
from draftmesh_kernels.cuda.pool import Pool, Wrapper
from draftmesh_kernels.cuda.spans import Extents
from draftmesh_kernels.cuda.sparse import SparseAttention
from draftmesh_kernels.cuda.states import CudaRecurrence, CudaStates
from draftmesh_kernels.indexing import upload
from draftmesh_kernels.interface import Layers, Span

Part = Pool | CudaStates
Pass = Sequence[Sequence[Span]]  # the same rows, as each part sees them

# All graphs of a process share their working memory. Each uses the cuBLAS workspace that an earlier
# recording has put there, so a model whose graphs had a pool of their own would take that with it.
_recorded = WeakSet["Graph"]()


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
    """One view of a pool in a graph."""

    def __init__(self, pool: Pool, size: Size, view: int) -> None:
        self._pool, self._size, self._view = pool, size, view
        self._places = torch.empty(size.rows, dtype=torch.int64, device=pool.device)
        self._wrappers: dict[int | None, Wrapper] = {}  # by window

    def attention(self) -> PagedAttention:
        """Not kept here, as that cycle would hold the pool's memory until a collection."""
        if self._pool.shape.chosen:
            return SparseAttention(self._pool, self._places, partial(self._planned, None))
        return PagedAttention(self._pool, self._places, self._read)

    def load(self, spans: Sequence[Span], padded: Extents) -> None:
        self._table = self._pool.graph_table(spans, padded, self._places)
        for window, wrapper in self._wrappers.items():
            wrapper.plan(self._table, window)

    def _read(
        self, queries: Tensor, pages: Tensor, scale: float, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        return self._planned(window).run(queries, pages, scale, sinks)

    def _planned(self, window: int | None) -> Wrapper:
        if window not in self._wrappers:
            self._wrappers[window] = self._pool.wrapper(self._size, window, self._view)
            self._wrappers[window].plan(self._table, window)
        return self._wrappers[window]


class Graph:
    """Keeps alive what its recording reads.

    Padding has zeros for its inputs and its attention, so that all of it wakes the same experts.
    """

    def __init__(self, parts: Sequence[Part], size: Size, inputs: Sequence[Tensor]) -> None:
        self._size = size
        self._groups = [
            Group(part, size, parts[:number].count(part))
            if isinstance(part, Pool)
            else CudaRecurrence(part, size)
            for number, part in enumerate(parts)
        ]
        self._inputs = [x.new_empty(size.rows, *x.shape[1:]) for x in inputs]
        self._recording = torch.cuda.CUDAGraph()

    def load(self, real: Pass, padded: Sequence[Extents], inputs: Sequence[Tensor]) -> Tensor:
        """`padded` is for the pools, in order. Returns where the real rows lie."""
        extents = iter(padded)
        for group, spans in zip(self._groups, real, strict=True):
            if isinstance(group, Group):
                group.load(spans, next(extents))
            else:
                group.load(spans)
        index = upload(padding.real_rows(real[0], self._size), inputs[0].device)
        for buffer, x in zip(self._inputs, inputs, strict=True):
            buffer.zero_().index_copy_(0, index, x)
        return index

    def record(self, layers: Layers) -> Tensor:
        """Returns the result of a plain run, which plans and compiles as a recording cannot."""
        prepared = [each.attention() if isinstance(each, Group) else each for each in self._groups]
        arguments = [*prepared, *self._inputs]
        result = layers(*arguments)
        with _no_collection(), torch.cuda.device(result.get_device()):
            memory = next((each._recording.pool() for each in _recorded), None)
            with torch.cuda.graph(self._recording, pool=memory, capture_error_mode="thread_local"):
                self._output = layers(*arguments)
        _recorded.add(self)
        return result

    def replay(self) -> Tensor:
        self._recording.replay()
        return self._output


class Graphs:
    """One model's. A result is copied out at once, since any other replay may overwrite it.

    Collectives are recorded too. All ranks get the same spans, so they choose the same size.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, Graph] = {}

    def record(
        self, parts: Sequence[Part], sequences: int, layers: Layers, inputs: Sequence[Tensor]
    ) -> None:
        """Every size, from passes that are all padding and so write nothing."""
        masks = _need_masks(parts)
        for size in padding.sizes(sequences, masks):
            # A second view of a pool has a draft block's rows attend to all of the block.
            if size.masked or not masks or len(set(parts)) == len(parts):
                self._run(parts, [()] * len(parts), size, layers, [x[:0] for x in inputs])

    def run(
        self, parts: Sequence[Part], real: Pass, layers: Layers, inputs: Sequence[Tensor]
    ) -> Tensor | None:
        """None, with nothing done, if no graph suits the pass."""
        masks, sizes = _need_masks(parts), []
        for part, spans in zip(parts, real, strict=True):
            if isinstance(part, Pool):
                if len(spans) != len(real[0]):
                    return None
                if (size := padding.padded_size(spans, part.shape, masks)) is None:
                    return None
                sizes.append(size)
        size = replace(sizes[0], masked=any(each.masked for each in sizes))
        return self._run(parts, real, size, layers, inputs)

    def _run(
        self,
        parts: Sequence[Part],
        real: Pass,
        size: Size,
        layers: Layers,
        inputs: Sequence[Tensor],
    ) -> Tensor | None:
        padded = []
        for part, spans in zip(parts, real, strict=True):
            if isinstance(part, Pool):
                its = padding.padded(spans, size, part.shape)
                if its is None or not part.fits(spans, size):
                    return None
                padded.append(its)
        key = (layers, size, *parts, *((x.shape[1:], x.dtype) for x in inputs))
        known = self._graphs.get(key)
        graph = known or Graph(parts, size, inputs)
        rows = graph.load(real, padded, inputs)
        result = graph.replay() if known else graph.record(layers)
        self._graphs[key] = graph
        return result.index_select(0, rows)


def _need_masks(parts: Sequence[Part]) -> bool:
    masks = any(isinstance(part, Pool) and part.masks for part in parts)
    return masks and all(part.trees for part in parts)
