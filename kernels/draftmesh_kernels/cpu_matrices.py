"""Packs weights of each format into the C++ kernels' panels, and multiplies by them."""

import contextlib
import mmap
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from draftmesh_kernels import _cpu
from draftmesh_kernels.formats import BlockFp8, Grouped, Int8, Quantized, Weight
from draftmesh_kernels.tape import call, result_of, share

_CHUNK_BYTES = 256 << 20
_LEAST_AHEAD, _MOST_AHEAD = 4 << 20, 32 << 20  # bytes that are paged in before they are taken


@dataclass(frozen=True)
class Packed:
    matrix: "_cpu.PackedMatrix"
    outputs: int
    inputs: int


class Packer:
    """Owns the weights' memory, in chunks that small matrices share. Each thread packs the panels
    that it will read, so their pages are first touched on its NUMA node."""

    def __init__(self, ops: "_cpu.Ops", compress: bool, huge_pages: bool) -> None:
        self._huge_pages = huge_pages
        self._ops, self._compress, self._rest = ops, compress, memoryview(b"")
        self._lock = threading.Lock()  # a drafter may load in the background
        self._ready: list[mmap.mmap] = []
        self._preparing = threading.Lock()
        self._taken_bytes = 0
        self._pager, self._pager_due = threading.Thread(), 0  # in taken bytes

    def pack(self, weight: Weight) -> Packed:
        return Packed(self._matrix(weight), *weight.shape)

    def prepare(self, size_bytes: int) -> None:
        """In a virtual machine, a page's first touch can take longer than packing into it."""
        if not self._huge_pages:  # the first touch is to choose the NUMA node
            return
        with self._preparing, contextlib.suppress(OSError):  # it only saves time
            for _ in range(size_bytes // _CHUNK_BYTES - len(self._ready)):
                chunk = self._new_chunk(_CHUNK_BYTES)
                _cpu.page_in(chunk)
                chunk.madvise(mmap.MADV_FREE)
                self._ready.append(chunk)

    def _matrix(self, weight: Weight) -> "_cpu.PackedMatrix":
        given = weight.tensors if isinstance(weight, Quantized) else {"values": weight}
        arrays = {name: share(tensor.flatten(1).contiguous()) for name, tensor in given.items()}
        new, where = _cpu.PackedMatrix, (self._ops, self._allocate)
        match weight:
            case Quantized(Int8()):
                return new.int8(*where, arrays["values"], arrays["scales"])
            case Quantized(BlockFp8(block)):
                return new.fp8(*where, arrays["values"], arrays["scales"], block)
            case Quantized(Grouped(bits, fields, zero, table, order, book, fp8_factors), inputs):
                planes = [(arrays.pop(field.name), field.width, field.run) for field in fields]
                layout: dict[str, Any] = {
                    "bits": bits,
                    "zero": zero,
                    "table": table,
                    "order": order,
                }
                codebook = book and (book.span, book.high_bits, book.words)
                layout |= {"codebook": codebook, "fp8_factors": fp8_factors}
                return new.grouped(*where, inputs=inputs, fields=planes, **layout, **arrays)
        return new.floats(*where, arrays["values"], self._compress)

    def _allocate(self, size: int) -> memoryview:
        size = -(-size // 64) * 64
        with self._lock:
            if size > len(self._rest):
                fits = self._ready and size <= _CHUNK_BYTES
                chunk = self._ready.pop() if fits else self._new_chunk(max(size, _CHUNK_BYTES))
                self._rest = memoryview(chunk)
            taken, self._rest = self._rest[:size], self._rest[size:]
            self._taken_bytes += size
            self._page_in_ahead()
        return taken

    def _page_in_ahead(self) -> None:
        """On a core that is idle while one thread reads and hashes the next weights."""
        ahead = self._rest[: min(self._taken_bytes // 8, _MOST_AHEAD)]
        if self._huge_pages and len(ahead) >= _LEAST_AHEAD and self._taken_bytes >= self._pager_due:
            self._pager_due = self._taken_bytes + len(ahead) // 2
            self._pager = threading.Thread(target=_cpu.page_in, args=(ahead,))
            self._pager.start()

    def _new_chunk(self, size: int) -> mmap.mmap:
        chunk = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # a kernel built without huge pages
                chunk.madvise(mmap.MADV_HUGEPAGE if self._huge_pages else mmap.MADV_NOHUGEPAGE)
        return chunk


class CpuMatrix:
    def __init__(self, parts: Sequence[Packed]) -> None:
        *firsts, self.outputs = accumulate((part.outputs for part in parts), initial=0)
        self._inputs = parts[0].inputs
        self.parts = {first: part.matrix for first, part in zip(firsts, parts, strict=True)}

    def linear(
        self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = result_of(x, x.shape[0], self.outputs)
        for first, part in self.parts.items():
            call(_cpu.linear, part, x, bias, residual, first, y)
        return y

    def embed(self, ids: Sequence[int]) -> Tensor:
        [whole] = self.parts.values()
        return call(_cpu.embed, whole, ids, torch.empty(len(ids), self._inputs))


class CpuStack:
    def __init__(self, matrices: list[CpuMatrix]) -> None:
        self._outputs = matrices[0].outputs
        self._parts = {
            first: _cpu.PackedStack([matrix.parts[first] for matrix in matrices])
            for first in matrices[0].parts
        }
        self._all = torch.arange(len(matrices), dtype=torch.int32)

    def chosen(self, x: Tensor, which: Tensor) -> Tensor:
        y = result_of(x, *which.shape, self._outputs)
        for first, part in self._parts.items():
            call(_cpu.chosen, part, x, which, first, y)
        return y

    def each(self, x: Tensor) -> Tensor:
        return self.chosen(x.contiguous(), self._all.repeat(len(x), 1))
