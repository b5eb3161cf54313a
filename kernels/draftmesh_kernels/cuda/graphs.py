"""Records a model's layers once for each size of pass, and replays them."""

import gc
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from draftmesh_kernels.cuda.attention import PagedAttention
from draftmesh_kernels.cuda.padding import Size, fillers, padded_size
from draftmesh_kernels.cuda.pool import Pool, Wrapper
from draftmesh_kernels.cuda.tables import mask_bytes
from draftmesh_kernels.cuda.transfer import pinned
from draftmesh_kernels.cuda.wrappers import Fixed
from draftmesh_kernels.interface import Layers, Span

MAX_GRAPHS = 64  # a cache; the least recently used goes
MAX_PAGES = 1 << 21
MAX_MASK_BYTES = 1 << 24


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


class Buffers:
    """The large buffers, which a cache's graphs share: each plans before it is replayed."""

    def __init__(self, device: torch.device) -> None:
        self._pages = torch.zeros(MAX_PAGES, dtype=torch.int32, device=device)
        self._masks: dict[int | None, Tensor] = {}  # by window, as one pass may read several

    def fixed(self, size: Size, window: int | None) -> Fixed:
        if size.masked and window not in self._masks:
            self._masks[window] = self._pages.new_zeros(MAX_MASK_BYTES, dtype=torch.uint8)
        return Fixed(size.batch, self._pages, self._masks[window] if size.masked else None)


class _Group:
    """One cache's part of a graph. Real rows come first, then the padding."""

    def __init__(self, pool: Pool, size: Size, buffers: Buffers) -> None:
        self._pool, self._size, self._buffers = pool, size, buffers
        self._places = torch.empty(size.rows, dtype=torch.int64, device=pool.device)
        self._spans: Sequence[Span] = ()
        self._wrappers: dict[int | None, Wrapper] = {}  # by window

    def load(self, spans: Sequence[Span], padding: Sequence[Span]) -> None:
        places = np.full(self._size.rows, -1, np.int64)
        real = self._pool.paging.places(spans)
        places[: len(real)] = real
        self._places.copy_(pinned(places), non_blocking=True)
        self._spans = [*spans, *padding]
        for window, wrapper in self._wrappers.items():
            wrapper.plan(self._spans, window)

    def attention(self) -> PagedAttention:
        return PagedAttention(self._pool, self._places, self._read)

    def _read(
        self, queries: Tensor, pages: Tensor, window: int | None, sinks: Tensor | None
    ) -> Tensor:
        if window not in self._wrappers:
            self._wrappers[window] = self._pool.wrapper(self._buffers.fixed(self._size, window))
            self._wrappers[window].plan(self._spans, window)
        return self._wrappers[window].run(queries, pages, sinks)


class Graph:
    """Keeps alive what its recording reads."""

    def __init__(self, groups: list[_Group], rows: int, inputs: Sequence[Tensor]) -> None:
        self.groups = groups
        self._inputs = [x.new_zeros(rows, *x.shape[1:]) for x in inputs]
        self._recording = torch.cuda.CUDAGraph()

    def load(self, inputs: Sequence[Tensor]) -> None:
        for buffer, x in zip(self._inputs, inputs, strict=True):
            buffer[: len(x)] = x

    def record(self, layers: Layers, memory: "torch.cuda._POOL_HANDLE") -> Tensor:
        """Returns the result of a plain run, which plans and compiles as a recording cannot."""
        attentions = [group.attention() for group in self.groups]
        result = layers(*attentions, *self._inputs)
        with (
            _no_collection(),
            torch.cuda.device(result.get_device()),
            torch.cuda.graph(self._recording, pool=memory, capture_error_mode="thread_local"),
        ):
            self._output = layers(*attentions, *self._inputs)
        return result

    def replay(self) -> Tensor:
        self._recording.replay()
        return self._output


class Graphs:
    """One cache's. They share their working memory, so a result is copied out at once."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._graphs: dict[Hashable, Graph] = {}  # least recently used first
        self._memory = torch.cuda.graph_pool_handle()
        self._buffers = Buffers(pool.device)

    def run(
        self,
        spans: Sequence[Span],
        layers: Layers,
        inputs: Sequence[Tensor],
        others: Sequence[tuple["Graphs", Sequence[Span]]] = (),
    ) -> Tensor | None:
        """None, with nothing done, if no graph suits the pass. `others` are its further caches."""
        if (size := padded_size(spans, self._pool.shape)) is None:
            return None
        caches = [(self, spans), *others]
        paddings = [fillers(its, size, each._pool.shape) for each, its in caches]
        for (each, its), padding in zip(caches, paddings, strict=True):
            padded = [*its, *padding]
            pages = sum(-(-span.end // each._pool.paging.size) for span in padded)
            if pages > MAX_PAGES or (size.masked and mask_bytes(padded) > MAX_MASK_BYTES):
                return None

        key = (layers, size, *((x.shape[1:], x.dtype) for x in inputs))
        known = self._graphs.pop(key, None)
        graph = known or Graph(
            [_Group(each._pool, size, each._buffers) for each, _ in caches], size.rows, inputs
        )
        for group, (_, its), padding in zip(graph.groups, caches, paddings, strict=True):
            group.load(its, padding)
        graph.load(inputs)
        result = graph.replay() if known else graph.record(layers, self._memory)
        self._graphs[key] = graph
        if len(self._graphs) > MAX_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return result[: sum(span.end - span.start for span in spans)].clone()
