"""A pool on the device, the kernels that read it, and the memory that their plans share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from draftmesh_kernels.cuda import paths
from draftmesh_kernels.cuda.padding import MAX_BATCH, MAX_ROWS, Size
from draftmesh_kernels.cuda.tables import Paging, mask_bytes
from draftmesh_kernels.cuda.wrappers import Fixed, HeadsWrapper, LatentWrapper
from draftmesh_kernels.interface import Span

Wrapper = HeadsWrapper | LatentWrapper | paths.PathWrapper

# The buffers that a pool's graphs share, as each plans before it is replayed.
MAX_PAGES = 1 << 21
MAX_MASK_BYTES = 1 << 24

_TILE = 128  # the most (row, head) pairs in one of FlashInfer's work items
_SPLITS = 512  # it splits keys until there are two items for each multiprocessor


class Pool(ABC):
    pages: Tensor  # each layer's, as its wrappers take them
    trees = True
    masks = False  # whether a tree takes other kernels than a chain

    def __init__(self, data: Tensor, paging: Paging) -> None:
        """`data` is `[block, layer, keys or values, slot, kv head, head_dim]`."""
        self.data, self.paging, self.shape, self.device = data, paging, paging.shape, data.device
        self.query_type = torch.float32 if data.dtype == torch.float32 else torch.bfloat16

    @cached_property
    def _table(self) -> Tensor:
        return torch.zeros(MAX_PAGES, dtype=torch.int32, device=self.device)

    @abstractmethod
    def wrapper(self, size: Size | None = None, window: int | None = None) -> Wrapper:
        """With a size, it is for a graph, and for the layers that have that window."""

    @abstractmethod
    def fits(self, spans: Sequence[Span], size: Size) -> bool:
        """Whether the shared buffers hold their plan."""


class TritonPool(Pool):
    def __init__(self, data: Tensor, paging: Paging) -> None:
        super().__init__(data, paging)
        self.pages = data.transpose(0, 1)

    def wrapper(self, size: Size | None = None, window: int | None = None) -> Wrapper:
        return paths.PathWrapper(self.shape, self.device, self._table if size else None)

    def fits(self, spans: Sequence[Span], size: Size) -> bool:
        return paths.table_bound(spans, self.shape) <= MAX_PAGES


class FlashInferPool(Pool):
    def __init__(self, data: Tensor, paging: Paging) -> None:
        super().__init__(data, paging)
        shape = paging.shape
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
        self._masks: dict[int | None, Tensor] = {}  # by window, as one pass may read several

    def wrapper(self, size: Size | None = None, window: int | None = None) -> Wrapper:
        kind = LatentWrapper if self.shape.latent else HeadsWrapper
        if size is None:
            return kind(self.paging, self._workspace, None)
        if size.masked and window not in self._masks:
            self._masks[window] = self._workspace.new_zeros(MAX_MASK_BYTES)
        mask = self._masks[window] if size.masked else None
        return kind(self.paging, self._workspace, Fixed(size.batch, size.width, self._table, mask))

    def fits(self, spans: Sequence[Span], size: Size) -> bool:
        pages = sum(-(-span.end // self.paging.size) for span in spans)
        return pages <= MAX_PAGES and not (size.masked and mask_bytes(spans) > MAX_MASK_BYTES)
