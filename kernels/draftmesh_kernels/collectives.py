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

    def merge(self, x: Tensor, keys: Tensor, shares: Sequence[slice], rank: int) -> Tensor:
        """x has the result's rows whose `keys` (int32) are in its share. It may be overwritten."""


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

    def merge(self, x: Tensor, keys: Tensor, shares: Sequence[slice], rank: int) -> Tensor:
        """For CPUs, since counting each rank's rows would wait for a GPU."""

        def run(x: Tensor, keys: Tensor) -> Tensor:
            rows, keys = x.view(-1, x.shape[-1]), keys.flatten()
            places = [((keys >= s.start) & (keys < s.stop)).nonzero()[:, 0] for s in shares]
            own = rows.index_select(0, places[rank])
            others = [other for other in range(len(shares)) if other != rank]
            parts = {n: rows.new_empty(len(places[n]), rows.shape[1]) for n in others}
            transfers = [distributed.irecv(part, n) for n, part in parts.items() if len(part)]
            transfers += [distributed.isend(own, other) for other in others if len(own)]
            for transfer in filter(None, transfers):
                transfer.wait()
            for other, part in parts.items():
                rows.index_copy_(0, places[other], part)
            return x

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

    def merge(self, x: Tensor, keys: Tensor, shares: Sequence[slice], rank: int) -> Tensor:
        own = shares[rank]
        return call(_cpu.merge, self._shared, keys, own.start, own.stop, x.contiguous())
