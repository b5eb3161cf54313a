"""How ranks put their parts of a result together. Both ways only copy, and can be taped."""

import mmap
import os
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, distributed
from torch.nn import functional

from draftmesh_kernels import _cpu
from draftmesh_kernels.tape import call, call_python, result_of, share

_SHARED_BYTES = 2 << 20  # a larger result crosses in pieces
_TIMEOUT_SECONDS = 1800  # as torch.distributed's


class Collectives(Protocol):
    """Every rank makes the same calls in one order, and gets the whole float32 result."""

    def gather(self, x: Tensor, shares: Sequence[slice], rank: int) -> Tensor:
        """x is the result's columns `shares[rank]`. Shares are in order, and may repeat."""

    def merge(self, x: Tensor, keys: Tensor, own: range) -> Tensor:
        """x has the result's rows whose `keys` (int32) are in `own`. It may be overwritten."""


class TorchCollectives:
    """Over torch.distributed's default group: Gloo between hosts, and NCCL between GPUs."""

    def gather(self, x: Tensor, shares: Sequence[slice], rank: int) -> Tensor:
        widths = [each.stop - each.start for each in shares]

        def run(x: Tensor) -> Tensor:
            padded = functional.pad(x, (0, max(widths) - x.shape[1]))
            parts = [torch.empty_like(padded) for _ in shares]
            distributed.all_gather(parts, padded)
            by_start = {s.start: p[:, :n] for s, p, n in zip(shares, parts, widths, strict=True)}
            return torch.cat(list(by_start.values()), 1)

        return call_python(run, (len(x), shares[-1].stop), x)

    def merge(self, x: Tensor, keys: Tensor, own: range) -> Tensor:
        def run(x: Tensor, keys: Tensor) -> Tensor:
            owned = ((keys >= own.start) & (keys < own.stop)).view(*x.shape[:-1], 1)
            bits = x.view(torch.int32) * owned  # a sum of floats would lose the sign of -0
            distributed.all_reduce(bits)
            return bits.view(torch.float32)

        return call_python(run, x.shape, x, keys)


class SharedMemoryCollectives:
    """For ranks on one host's CPUs. A small collective takes microseconds."""

    def __init__(self, file: int, rank: int, ranks: int, timeout_s: float = _TIMEOUT_SECONDS):
        """All ranks give a descriptor of the same new file."""
        os.ftruncate(file, _SHARED_BYTES)
        memory = torch.frombuffer(mmap.mmap(file, _SHARED_BYTES), dtype=torch.uint8)
        self._shared = _cpu.SharedMemory(share(memory), rank, ranks, timeout_s)

    def gather(self, x: Tensor, shares: Sequence[slice], rank: int) -> Tensor:
        y = result_of(x, len(x), shares[-1].stop)
        return call(_cpu.gather, self._shared, x.contiguous(), shares[rank].start, y)

    def merge(self, x: Tensor, keys: Tensor, own: range) -> Tensor:
        return call(_cpu.merge, self._shared, keys, own.start, own.stop, x.contiguous())
