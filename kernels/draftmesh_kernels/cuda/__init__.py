"""The back end for NVIDIA GPUs. What it does not override, the reference computes."""

import logging
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from draftmesh_kernels.cuda import filtering, fused, padding, pieces, sample, support
from draftmesh_kernels.cuda.cache import PagedCache
from draftmesh_kernels.cuda.matrices import CudaMatrix, CudaStack
from draftmesh_kernels.cuda.pool import FlashInferPool, TritonPool
from draftmesh_kernels.cuda.routing import route
from draftmesh_kernels.cuda.sparse import SparsePool
from draftmesh_kernels.cuda.states import CudaStates, SavedSteps
from draftmesh_kernels.filters import Filter
from draftmesh_kernels.formats import Weight
from draftmesh_kernels.interface import (
    CacheShape,
    KVCache,
    Matrix,
    Partial,
    Routing,
    Stack,
    StateCache,
    StateShape,
)
from draftmesh_kernels.reference import ReferenceKernels

__all__ = ["CudaKernels"]

log = logging.getLogger(__name__)

_TORCH, _TRITON = "plain torch, slowly and without graphs", "Triton, and not in FlashInfer"


class CudaKernels(ReferenceKernels):
    name = "cuda"
    exact = False

    def __init__(self, device: torch.device, graphs: bool = True) -> None:
        super().__init__(torch.empty(0, device=device).device)  # with its index, as FlashInfer asks
        self._graphs = graphs
        self._generation = torch.cuda.get_device_capability(self.device)[0]
        self._missing = None if self.exact else support.missing(self._generation)
        self._reported: set[str] = set()
        self._saved_steps = WeakTensorKeyDictionary()  # by the states' memory
        if graphs and self._generation >= support.OLDEST_GENERATION:
            self.taped_rows = padding.MAX_ROWS

    def matrix(self, *parts: Weight) -> Matrix:
        if self._generation < support.OLDEST_GENERATION:
            return super().matrix(*parts)
        return CudaMatrix(parts, self.device, self.exact)

    def stack(self, matrices: Iterable[Sequence[Weight]], count: int) -> Stack:
        if self._generation < support.OLDEST_GENERATION:
            return super().stack(matrices, count)
        return CudaStack(matrices, self.device, self.exact)

    def cache(self, memory: Tensor, shape: CacheShape) -> KVCache:
        if shape.chosen and self._generation >= support.OLDEST_GENERATION:
            return PagedCache(memory, shape, SparsePool, self._graphs)
        if self.exact:
            return PagedCache(memory, shape, TritonPool, self._graphs)
        old = self._generation < support.OLDEST_GENERATION
        obstacle = support.cache_obstacle(memory, shape, self._generation)
        falls_back = self._falls_back(obstacle, _TORCH if old else _TRITON)
        if old:
            return super().cache(memory, shape)
        return PagedCache(memory, shape, TritonPool if falls_back else FlashInferPool, self._graphs)

    def states(self, memory: Tensor, shape: StateShape) -> StateCache:
        if memory not in self._saved_steps:
            self._saved_steps[memory] = SavedSteps(shape, len(memory), memory.device)
        return CudaStates(memory, shape, self._saved_steps[memory])

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return fused.rms_norm(x, weight, eps)

    def gated_silu(self, x: Tensor) -> Tensor:
        return fused.gated("silu", *_halves(x))

    def gated_gelu(self, x: Tensor) -> Tensor:
        return fused.gated("gelu", *_halves(x))

    def gated_clamped(self, x: Tensor, alpha: float, limit: float) -> Tensor:
        return fused.gated("clamped", *_halves(x), alpha, limit)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        if gates.shape != x.shape:
            return super().sigmoid_gate(x, gates)
        return fused.gated("sigmoid", gates, x)

    def scale_add(self, x: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
        return x * factor if residual is None else torch.add(residual, x, alpha=factor)

    def scale_add_chosen(
        self, x: Tensor, which: Tensor, scales: Tensor, biases: Tensor | None
    ) -> Tensor:
        return fused.scale_add_chosen(x, which, scales, biases)

    def rotate(self, heads: Tensor, rotations: Tensor) -> Tensor:
        return fused.rotate(heads, rotations)

    def weighted_sum(self, x: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        return fused.weighted_sum(x, weights, residual)

    def route(self, logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return route(logits, bias, routing)

    def attend_piece(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool
    ) -> Partial:
        # FlashInfer aligns a causal mask with the last key, and we with the first.
        unusual = not len(keys) or not len(queries) or (causal and len(keys) != len(queries))
        if unusual or self._falls_back(
            support.piece_obstacle(keys.shape[2], values.shape[2]), _TORCH
        ):
            return super().attend_piece(queries, keys, values, scale, causal)
        return pieces.attend(queries, keys, values, scale, causal)

    def merge(self, first: Partial, second: Partial) -> Partial:
        if self._missing or not len(first[0]) or first[0].shape[2] not in support.HEAD_SIZES:
            return super().merge(first, second)
        return pieces.merge(first, second)

    def filter(self, logits: Tensor, filters: Mapping[int, Filter]) -> None:
        filtering.apply(logits, filters)

    def sample(
        self, logits: Tensor, temperatures: Sequence[float], keys: Sequence[int], count: int = 1
    ) -> tuple[Tensor, Tensor]:
        return sample.sample(logits, temperatures, keys, count)

    def _falls_back(self, obstacle: str | None, substitute: str) -> bool:
        reason = self._missing or obstacle
        if reason and reason not in self._reported:
            self._reported.add(reason)
            log.warning("attention runs in %s: %s", substitute, reason)
        return reason is not None


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    first, second = x.chunk(2, -1)
    return first, second
