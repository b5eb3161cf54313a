"""A pool on the device, the kernels that read it, and the memory that their plans share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from draftmesh_kernels.cuda import paths
from draftmesh_kernels.cuda.block_lists import BlockLists
from draftmesh_kernels.cuda.padding import MAX_BATCH, MAX_ROWS, Size
from draftmesh_kernels.cuda.spans import Extents, extents
from draftmesh_kernels.cuda.tables import Paging, Table
from draftmesh_kernels.cuda.wrappers import Fixed, HeadsWrapper, LatentWrapper
from draftmesh_kernels.interface import CacheShape, Span

Wrapper = HeadsWrapper | LatentWrapper | paths.PathWrapper

# The buffers that a pool's graphs share, as each plans before it is replayed.
MAX_PAGES = 1 << 21
MAX_MASK_BYTES = 1 << 24
MAX_PLAN = 1 << 20  # integers

_TILE = 128  # the most (row, head) pairs in one of FlashInfer's work items
_SPLITS = 512  # it splits keys until there are two items for each multiprocessor


class Pool(ABC):
    pages: Tensor  # each layer's, as its wrappers take them
    trees = True
    masks = False  # whether a tree takes other kernels than a chain

    def __init__(self, data: Tensor, shape: CacheShape, hidden: int) -> None:
        """`data` is `[block, layer, keys or values, slot, kv head, head_dim]`."""
        self.data, self.shape, self.device = data, shape, data.device
        self.paging = Paging(shape, len(data), data.stride(0), hidden)
        self.query_type = torch.float32 if data.dtype == torch.float32 else torch.bfloat16
        self._lists = BlockLists(self.device)

    @cached_property
    def _table(self) -> Tensor:
        return torch.zeros(MAX_PAGES, dtype=torch.int32, device=self.device)

    def table(self, spans: Sequence[Span]) -> Table:
        return Table(self.paging, self._lists, spans, extents(spans, self.shape.first_slot))

    def graph_table(self, spans: Sequence[Span], padded: Extents, places: Tensor) -> Table:
        return Table(self.paging, self._lists, spans, padded, (self._table, places))

    def fits(self, spans: Sequence[Span], size: Size) -> bool:
        """Whether the shared buffers hold their plan. Absent spans count, so that ranks agree."""
        page = self.paging.size
        return sum([-(-end // page) for end in self._ends(spans, size)]) <= MAX_PAGES

    def _ends(self, spans: Sequence[Span], size: Size) -> list[int]:
        filling = [self.shape.first_slot + size.width] * (size.batch - len(spans))
        return [span.end for span in spans] + filling

    @abstractmethod
    def wrapper(
        self, size: Size | None = None, window: int | None = None, view: int = 0
    ) -> Wrapper:
        """With a size, it is for a graph, and for the layers that have that window.

        A pass may have several views of a pool: the same rows, attending in other ways.
        """


class TritonPool(Pool):
    wrapper_class = paths.PathWrapper

    def __init__(self, data: Tensor, shape: CacheShape) -> None:
        super().__init__(data, shape, 0)
        self.pages = data.transpose(0, 1)
        self._plans: dict[int, Tensor] = {}  # by view

    def wrapper(
        self, size: Size | None = None, window: int | None = None, view: int = 0
    ) -> Wrapper:
        if size and view not in self._plans:
            self._plans[view] = self._table.new_zeros(MAX_PLAN)
        return self.wrapper_class(self.shape, self.device, self._plans[view] if size else None)

    def fits(self, spans: Sequence[Span], size: Size) -> bool:
        nodes = max([len(span.parents) for span in spans], default=0)
        planned = size.rows * (paths.FIELDS * self.shape.heads + nodes)
        return planned <= MAX_PLAN and super().fits(spans, size)


class FlashInferPool(Pool):
    def __init__(self, data: Tensor, shape: CacheShape) -> None:
        super().__init__(data, shape, shape.first_slot)
        paging = self.paging
        self.trees = self.masks = not shape.latent
        # `[layer, page, keys or values, slot, kv head, head_dim]`. Pages of one token overlap.
        self.pages = data.as_strided(
            (shape.layers, paging.count, data.shape[2], paging.size, *data.shape[4:]),
            (data.stride(1), paging.stride, *data.stride()[2:]),
        )
        # Each item's partial result. In a graph FlashInfer reserves that for the worst batch.
        pairs = _SPLITS * _TILE
        if not shape.latent:
            pairs = max(pairs, MAX_ROWS * shape.heads + MAX_BATCH * shape.kv_heads * _TILE)
        size = pairs * (shape.value_dim + 4) * (1 if shape.latent else 4)
        self._workspace = torch.zeros(size, dtype=torch.uint8, device=self.device)
        self._masks: dict[tuple[int | None, int], Tensor] = {}  # by window and view

    def wrapper(
        self, size: Size | None = None, window: int | None = None, view: int = 0
    ) -> Wrapper:
        kind = LatentWrapper if self.shape.latent else HeadsWrapper
        if size is None:
            return kind(self.paging, self._workspace, None)
        if size.masked and (window, view) not in self._masks:
            self._masks[window, view] = self._workspace.new_zeros(MAX_MASK_BYTES)
        mask = self._masks[window, view] if size.masked else None
        return kind(self.paging, self._workspace, Fixed(size.batch, size.width, self._table, mask))

    def fits(self, spans: Sequence[Span], size: Size) -> bool:
        mask_bytes = size.width * sum(self._ends(spans, size)) if size.masked else 0
        return mask_bytes <= MAX_MASK_BYTES and super().fits(spans, size)
