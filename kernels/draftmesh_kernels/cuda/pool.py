"""A pool on the device, with the scratch memory that its attention shares."""

import torch
from torch import Tensor

from draftmesh_kernels.cuda.padding import MAX_BATCH, MAX_ROWS
from draftmesh_kernels.cuda.tables import Paging
from draftmesh_kernels.cuda.wrappers import Fixed, HeadsWrapper, LatentWrapper

Wrapper = HeadsWrapper | LatentWrapper

_TILE = 128  # the most (row, head) pairs in one of FlashInfer's work items
_SPLITS = 512  # it splits keys until there are two items for each multiprocessor


class Pool:
    def __init__(self, data: Tensor, paging: Paging) -> None:
        """`data` is `[block, layer, keys or values, slot, kv head, head_dim]`."""
        self.data, self.paging, self.shape, self.device = data, paging, paging.shape, data.device
        shape = paging.shape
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

    def wrapper(self, fixed: Fixed | None = None) -> Wrapper:
        kind = LatentWrapper if self.shape.latent else HeadsWrapper
        return kind(self.paging, self._workspace, fixed)
