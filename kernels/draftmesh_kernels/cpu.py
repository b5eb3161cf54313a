"""The row-invariant C++ back end: allocates the outputs and calls `kernels/csrc`."""

import contextlib
import mmap
import sys
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from draftmesh_kernels import _cpu
from draftmesh_kernels.interface import CacheShape, Layers, Move, Partial, Routing, Span
from draftmesh_kernels.quantize import to_int8
from draftmesh_kernels.reference import ReferenceKernels
from draftmesh_kernels.tape import Tape, Traced, share, trace

# A longer pass gains nothing from a tape, and must show its progress layer by layer.
_MAX_TAPED_ROWS = 32


def instruction_sets() -> list[str]:
    """Those that this processor has, best first."""
    return [ops.name for ops in _cpu.supported()]


class _Arena:
    """Memory for weights, in huge pages that small matrices share."""

    _CHUNK_BYTES = 256 << 20

    def __init__(self) -> None:
        self._rest = memoryview(b"")

    def allocate(self, size: int) -> memoryview:
        size = -(-size // 64) * 64
        if size > len(self._rest):
            chunk = mmap.mmap(-1, max(size, self._CHUNK_BYTES), flags=mmap.MAP_PRIVATE)
            if sys.platform == "linux":
                with contextlib.suppress(OSError):  # a kernel built without huge pages
                    chunk.madvise(mmap.MADV_HUGEPAGE)
            self._rest = memoryview(chunk)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken


class CpuMatrix:
    def __init__(self, ops: "_cpu.Ops", weight: Tensor, int8: bool, arena: _Arena) -> None:
        self.outputs, self._inputs = weight.shape
        weight, scales = to_int8(weight) if int8 else (weight, None)
        self.packed = _cpu.PackedMatrix(
            ops,
            share(weight.contiguous()),
            None if scales is None else share(scales),
            arena.allocate,
        )

    def linear(
        self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if isinstance(x, Traced):
            return x.then(_cpu.Tape.linear, self.outputs, self.packed, x, bias, residual)
        y = torch.empty(x.shape[0], self.outputs)
        self.packed.linear(
            share(x),
            None if bias is None else share(bias),
            None if residual is None else share(residual),
            share(y),
        )
        return y

    def embed(self, ids: Sequence[int]) -> Tensor:
        y = torch.empty(len(ids), self._inputs)
        self.packed.embed(ids, share(y))
        return y


class CpuStack:
    def __init__(self, matrices: list[CpuMatrix]) -> None:
        self._outputs = matrices[0].outputs
        self._packed = _cpu.PackedStack([matrix.packed for matrix in matrices])
        self._all = torch.arange(len(matrices), dtype=torch.int32)

    def chosen(self, x: Tensor, which: Tensor) -> Tensor:
        y = torch.empty(len(x), self._outputs)
        self._packed.chosen(share(x), share(which), share(y))
        return y

    def each(self, x: Tensor) -> Tensor:
        y = self.chosen(x.contiguous().flatten(0, 1), self._all.repeat(len(x)))
        return y.view(*x.shape[:2], self._outputs)


class CpuAttention:
    def __init__(self, cache: "_cpu.PagedCache", spans: Sequence[Span], shape: CacheShape) -> None:
        self.paged = _cpu.PagedAttention(
            cache, [(span.blocks, span.start, span.end, span.parents) for span in spans]
        )
        self._query_size = shape.heads * shape.head_dim
        self._result_size = shape.heads * shape.value_dim

    def rope_and_store(self, layer: int, qkv: Tensor, rotations: Tensor) -> Tensor:
        queries = torch.empty(qkv.shape[0], self._query_size)
        self.paged.rope_and_store(layer, share(qkv), share(rotations), share(queries))
        return queries

    def store_latents(self, layer: int, keys: Tensor) -> None:
        self.paged.store_latents(layer, share(keys))

    def attend(self, layer: int, queries: Tensor, scale: float, window: int | None) -> Tensor:
        y = torch.empty(queries.shape[0], self._result_size)
        self.paged.attend(layer, share(queries), scale, window, share(y))
        return y


class CpuCache:
    trees = True

    def __init__(self, ops: "_cpu.Ops", memory: Tensor, shape: CacheShape) -> None:
        self.shape = shape
        self._tapes: dict[Layers, Tape | None] = {}
        self._paged = _cpu.PagedCache(
            ops,
            share(memory),
            shape.dtype.itemsize,
            shape.layers,
            shape.heads,
            shape.kv_heads,
            shape.head_dim,
            shape.block_size,
            shape.latent,
            shape.first_slot,
        )

    def attention(self, spans: Sequence[Span]) -> CpuAttention:
        return CpuAttention(self._paged, spans, self.shape)

    def run(self, spans: Sequence[Span], layers: Layers, *inputs: Tensor) -> Tensor:
        if layers not in self._tapes:
            self._tapes[layers] = trace(layers, self.shape, inputs)
        attention, tape = self.attention(spans), self._tapes[layers]
        if tape and len(inputs[0]) <= _MAX_TAPED_ROWS:
            return tape.play(attention.paged, inputs)
        return layers(attention, *inputs)

    def move(self, moves: Sequence[Move]) -> None:
        for move in moves:
            self._paged.move(*move)

    def latents(self, layer: int, blocks: Sequence[int], start: int, end: int) -> Tensor:
        y = torch.empty(end - start, self.shape.head_dim)
        self._paged.latents(layer, blocks, start, end, share(y))
        return y


class CpuKernels(ReferenceKernels):
    """Only `merge` is the reference's."""

    asynchronous = False

    def __init__(self, instruction_set: str, threads: int) -> None:
        super().__init__()
        self.name = instruction_set
        self._ops = {ops.name: ops for ops in _cpu.supported()}[instruction_set]
        self._arena = _Arena()
        _cpu.set_threads(threads)

    def matrix(self, weight: Tensor, int8: bool = False) -> CpuMatrix:
        return CpuMatrix(self._ops, weight, int8, self._arena)

    def stack(self, weights: Iterable[Tensor], count: int, int8: bool = False) -> CpuStack:
        return CpuStack([self.matrix(weight, int8) for weight in weights])

    def cache(self, memory: Tensor, shape: CacheShape) -> CpuCache:
        return CpuCache(self._ops, memory, shape)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if isinstance(x, Traced):
            return x.then(_cpu.Tape.rms_norm, x.width, self._ops, x, weight, eps)
        y = torch.empty_like(x)
        self._ops.rms_norm(share(x), share(weight), eps, share(y))
        return y

    def gated_silu(self, x: Tensor) -> Tensor:
        if isinstance(x, Traced):
            return x.then(_cpu.Tape.gated_silu, x.width // 2, self._ops, x)
        rows, size = x.shape
        y = torch.empty(rows, size // 2)
        self._ops.gated_silu(share(x), share(y))
        return y

    def route(self, logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        weights = torch.empty(len(logits), routing.top_k)
        experts = torch.empty_like(weights, dtype=torch.int32)
        _cpu.route(
            share(logits),
            share(bias),
            routing.top_k,
            routing.groups,
            routing.top_groups,
            routing.sigmoid,
            routing.normalize,
            routing.scale,
            share(experts),
            share(weights),
        )
        return experts, weights

    def attend_piece(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool
    ) -> Partial:
        if not len(keys):
            return super().attend_piece(queries, keys, values, scale, causal)
        y, lse = torch.empty(*queries.shape[:2], values.shape[2]), torch.empty(queries.shape[:2])
        self._ops.attend_piece(
            share(queries.contiguous()),
            share(keys.transpose(0, 1).contiguous()),
            share(values.transpose(0, 1).contiguous()),
            scale,
            causal,
            share(y.flatten(1)),
            share(lse),
        )
        return y, lse

    def sample(
        self, logits: Tensor, temperatures: Sequence[float], keys: Sequence[int], count: int = 1
    ) -> tuple[Tensor, Tensor]:
        scores = torch.empty(logits.shape[0], count)
        ids = torch.empty_like(scores, dtype=torch.long)
        _cpu.sample(share(logits), temperatures, keys, share(ids), share(scores))
        return ids, scores
