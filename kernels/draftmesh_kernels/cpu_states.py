"""The C++ back end's recurrent states."""

from collections.abc import Sequence
from dataclasses import astuple

from torch import Tensor

from draftmesh_kernels import _cpu
from draftmesh_kernels.interface import DeltaNetWeights, MambaWeights, Span, StateShape
from draftmesh_kernels.tape import call, result_of, share


class CpuRecurrence:
    def __init__(self, cache: "_cpu.StateCache", spans: Sequence[Span], shape: StateShape) -> None:
        self.prepared = _cpu.Recurrence(
            cache, [(s.state, s.start == 0, s.committed_rows, s.row_parents()) for s in spans]
        )
        self._result_size = shape.value_heads * shape.value_dim

    def delta_net(self, layer: int, x: Tensor, weights: DeltaNetWeights) -> Tensor:
        y = result_of(x, len(x), self._result_size)
        return call(_cpu.delta_net, self.prepared, layer, x, *weights, y)

    def mamba(self, layer: int, x: Tensor, weights: MambaWeights) -> Tensor:
        y = result_of(x, len(x), self._result_size)
        return call(_cpu.mamba, self.prepared, layer, x, *weights, y)


class CpuStates:
    trees = True

    def __init__(self, ops: "_cpu.Ops", memory: Tensor, shape: StateShape) -> None:
        self.shape = shape
        self._cache = _cpu.StateCache(ops, share(memory), *astuple(shape))

    def attention(self, spans: Sequence[Span]) -> CpuRecurrence:
        return CpuRecurrence(self._cache, spans, self.shape)

    def commit(self, paths: Sequence[tuple[int, Sequence[int]]]) -> None:
        self._cache.commit(paths)
