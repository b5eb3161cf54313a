"""The row-invariant C++ back end: allocates the outputs and calls `kernels/csrc`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from draftmesh_kernels import _cpu, numa
from draftmesh_kernels.cpu_matrices import CpuMatrix, CpuStack, Packer
from draftmesh_kernels.cpu_states import CpuStates
from draftmesh_kernels.filters import Filter
from draftmesh_kernels.formats import Weight
from draftmesh_kernels.interface import (
    ONE_ARITHMETIC,
    CacheShape,
    Choices,
    Layers,
    Move,
    Others,
    Partial,
    Routing,
    Span,
    StateShape,
)
from draftmesh_kernels.reference import ReferenceKernels
from draftmesh_kernels.tape import Tape, call, result_of, share

# A longer pass gains nothing from a tape, and must show its progress layer by layer.
_MAX_TAPED_ROWS = 32


def instruction_sets() -> list[str]:
    """Those that this processor has, best first."""
    return [ops.name for ops in _cpu.supported()]


class CpuAttention:
    def __init__(self, cache: "_cpu.PagedCache", spans: Sequence[Span], shape: CacheShape) -> None:
        self.prepared = _cpu.PagedAttention(
            cache, [(s.blocks, s.start, s.end, s.parents, s.dropped) for s in spans]
        )
        self._query_size = shape.heads * shape.head_dim
        self._result_size, self._chosen = shape.heads * shape.value_dim, shape.chosen

    def rope_and_store(self, layer: int, qkv: Tensor, rotations: Tensor) -> Tensor:
        queries = result_of(qkv, len(qkv), self._query_size)
        return call(_cpu.rope_and_store, self.prepared, layer, qkv, rotations, queries)

    def store_latents(self, layer: int, keys: Tensor) -> None:
        call(_cpu.store_latents, self.prepared, layer, keys)

    def attend(
        self,
        layer: int,
        queries: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        y = result_of(queries, len(queries), self._result_size)
        return call(_cpu.attend, self.prepared, layer, queries, scale, window, sinks, y)

    def choose_keys(self, layer: int, queries: Tensor, weights: Tensor) -> Tensor:
        slots = result_of(queries, len(queries), self._chosen, dtype=torch.int32)
        return call(_cpu.choose_keys, self.prepared, layer, queries, weights, slots)

    def attend_chosen(self, layer: int, queries: Tensor, slots: Tensor, scale: float) -> Tensor:
        y = result_of(queries, len(queries), self._result_size)
        return call(_cpu.attend_chosen, self.prepared, layer, queries, slots, scale, y)


class CpuCache:
    trees = True

    def __init__(self, ops: "_cpu.Ops", memory: Tensor, shape: CacheShape) -> None:
        self.shape = shape
        self._tapes: dict[Layers, Tape] = {}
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

    def run(
        self, spans: Sequence[Span], layers: Layers, *inputs: Tensor, others: Others = ()
    ) -> Tensor:
        parts: list[Any] = [self.attention(spans), *(cache.attention(its) for cache, its in others)]
        if inputs[0].shape[0] > _MAX_TAPED_ROWS:
            return layers(*parts, *inputs)
        prepared = [part.prepared for part in parts]
        if layers not in self._tapes:
            self._tapes[layers] = Tape(partial(layers, *parts), inputs, _MAX_TAPED_ROWS, prepared)
        return self._tapes[layers].play(prepared, inputs)

    def record(
        self, sequences: int, layers: Layers, *inputs: Tensor, others: Sequence[object] = ()
    ) -> None:
        """A tape is traced in its first pass, which hardly takes longer for it."""

    def move(self, moves: Sequence[Move]) -> None:
        for move in moves:
            self._paged.move(*move)

    def latents(self, layer: int, blocks: Sequence[int], start: int, end: int) -> Tensor:
        y = torch.empty(end - start, self.shape.head_dim)
        return call(_cpu.load_latents, self._paged, layer, blocks, start, end, y)


class CpuKernels(ReferenceKernels):
    """Only `merge`, which is for expanded MLA, is the reference's."""

    asynchronous = False
    taped_rows = _MAX_TAPED_ROWS

    def __init__(
        self, instruction_set: str, threads: int, compress: bool = True, exact: bool = True
    ) -> None:
        """`compress` holds bfloat16 in 12 bits where that is faster. It changes no result."""
        super().__init__()
        self.name = instruction_set
        ops = {ops.name: ops for ops in _cpu.supported()}[instruction_set]
        self._ops = ops if exact else ops.inexact or ops
        self._exact = self._ops is ops
        nodes = numa.nodes_for(threads)
        # A huge page would hold weights of both nodes' threads.
        self._packer = Packer(self._ops, compress, huge_pages=not nodes)
        _cpu.set_threads(threads, nodes)

    @property
    def arithmetic(self) -> str:
        return ONE_ARITHMETIC if self._exact else self.name

    def prepare_memory(self, size_bytes: int) -> None:
        """Pages that much in for later matrices. The system may take it back if memory is short."""
        self._packer.prepare(size_bytes)

    def matrix(self, *parts: Weight) -> CpuMatrix:
        return CpuMatrix([self._packer.pack(part) for part in parts])

    def stack(self, matrices: Iterable[Sequence[Weight]], count: int) -> CpuStack:
        return CpuStack([self.matrix(*parts) for parts in matrices])

    def cache(self, memory: Tensor, shape: CacheShape) -> CpuCache:
        return CpuCache(self._ops, memory, shape)

    def states(self, memory: Tensor, shape: StateShape) -> CpuStates:
        return CpuStates(self._ops, memory, shape)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return call(_cpu.rms_norm, self._ops, x, weight, eps, result_of(x, *x.shape))

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return call(_cpu.layer_norm, self._ops, x, weight, bias, eps, result_of(x, *x.shape))

    def activate(self, x: Tensor, kind: str) -> Tensor:
        return call(getattr(_cpu, kind), self._ops, x, result_of(x, *x.shape))

    def gated_silu(self, x: Tensor) -> Tensor:
        return call(_cpu.gated_silu, self._ops, x, result_of(x, *x.shape[:-1], x.shape[-1] // 2))

    def gated_gelu(self, x: Tensor) -> Tensor:
        return call(_cpu.gated_gelu, self._ops, x, result_of(x, *x.shape[:-1], x.shape[-1] // 2))

    def gated_clamped(self, x: Tensor, alpha: float, limit: float) -> Tensor:
        y = result_of(x, *x.shape[:-1], x.shape[-1] // 2)
        return call(_cpu.gated_clamped, self._ops, x, alpha, limit, y)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return call(_cpu.sigmoid_gate, self._ops, x, gates, result_of(x, *x.shape))

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return call(_cpu.soft_cap, self._ops, x, cap, result_of(x, *x.shape))

    def scale_add(self, x: Tensor, factor: float, residual: Tensor | None = None) -> Tensor:
        return call(_cpu.scale_add, self._ops, x, factor, residual, result_of(x, *x.shape))

    def scale_add_chosen(
        self, x: Tensor, which: Tensor, scales: Tensor, biases: Tensor | None
    ) -> Tensor:
        flat = None if biases is None else biases.view(-1)
        y = result_of(x, *x.shape)
        return call(_cpu.scale_add_chosen, self._ops, x, which, scales, flat, y)

    def split(self, x: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        return [
            call(_cpu.copy_columns, x, end - size, size, 0, result_of(x, *x.shape[:-1], size))
            for size, end in zip(sizes, accumulate(sizes), strict=True)
        ]

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        sizes = [part.shape[-1] for part in parts]
        y = result_of(parts[0], *parts[0].shape[:-1], sum(sizes))
        for part, size, end in zip(parts, sizes, accumulate(sizes), strict=True):
            call(_cpu.copy_columns, part, 0, size, end - size, y)
        return y

    def rotate(self, heads: Tensor, rotations: Tensor) -> Tensor:
        return call(_cpu.rotate, heads, rotations, result_of(heads, *heads.shape))

    def route(self, logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        shape = (len(logits), routing.top_k)
        experts, weights = result_of(logits, *shape, dtype=torch.int32), result_of(logits, *shape)
        call(_cpu.route, logits, bias, *astuple(routing), experts, weights)
        return experts, weights

    def weighted_sum(self, x: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
        y = result_of(x, len(x), x.shape[-1])
        return call(_cpu.weighted_sum, self._ops, x, weights, residual, y)

    def convolve_blocks(
        self, x: Tensor, places: Tensor, base: Tensor, deltas: Tensor, residual: Tensor | None
    ) -> Tensor:
        y = result_of(x, *x.shape)
        return call(_cpu.convolve_blocks, x, places, base, deltas, residual, y)

    def attend_piece(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, causal: bool
    ) -> Partial:
        if not len(keys):
            return super().attend_piece(queries, keys, values, scale, causal)
        y, lse = torch.empty(*queries.shape[:2], values.shape[2]), torch.empty(queries.shape[:2])
        by_head = [each.transpose(0, 1).contiguous() for each in (keys, values)]
        call(_cpu.attend_piece, self._ops, queries.contiguous(), *by_head, scale, causal, y, lse)
        return y, lse

    def attend_all(
        self,
        qkv: Tensor,
        lengths: Sequence[int],
        heads: int,
        kv_heads: int,
        scale: float,
        rows: range,
    ) -> Tensor:
        y = torch.empty(len(rows), qkv.shape[1] // (heads + 2 * kv_heads) * heads)
        return call(_cpu.attend_all, self._ops, qkv, lengths, heads, kv_heads, scale, rows.start, y)

    def filter(self, logits: Tensor, filters: Mapping[int, Filter]) -> None:
        call(_cpu.filter, [*filters], [*filters.values()], logits)

    def sample(
        self, logits: Tensor, temperatures: Sequence[float], keys: Sequence[int], count: int = 1
    ) -> tuple[Tensor, Tensor]:
        scores = torch.empty(logits.shape[0], count)
        ids = torch.empty_like(scores, dtype=torch.long)
        call(_cpu.sample, logits, temperatures, keys, ids, scores)
        return ids, scores

    def choices(
        self,
        logits: Tensor,
        rows: Sequence[int],
        temperatures: Sequence[float],
        keys: Sequence[int],
        count: int = 1,
        sharpness: float = 1,
    ) -> list[Choices]:
        return _cpu.choices(share(logits), rows, temperatures, keys, count, sharpness)
