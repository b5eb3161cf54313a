"""Ranks as threads of the test's own process."""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import permutations
from queue import SimpleQueue
from types import SimpleNamespace
from unittest.mock import patch

import torch

from draftmesh.model.ranks import RankGroup
from draftmesh.runtime.parallelism import Parallelism
from draftmesh_kernels.collectives import SharedMemoryCollectives, TorchCollectives

TIMEOUT_SECONDS = 30


@contextmanager
def _torch_distributed(ranks, local):
    """Stands in for Gloo, which has one rank a process."""
    barrier, given = threading.Barrier(ranks, timeout=TIMEOUT_SECONDS), {}
    sent = {pair: SimpleQueue() for pair in permutations(range(ranks), 2)}

    def all_gather(parts, x):
        given[local.rank] = x
        barrier.wait()
        for rank, part in enumerate(parts):
            part.copy_(given[rank])
        barrier.wait()

    def all_reduce(x):
        all_gather(parts := [torch.empty_like(x) for _ in range(ranks)], x)
        x.copy_(sum(parts))

    def isend(x, to):
        sent[local.rank, to].put(x)

    def irecv(x, source):
        queue = sent[source, local.rank]
        return SimpleNamespace(wait=lambda: x.copy_(queue.get(timeout=TIMEOUT_SECONDS)))

    calls = {each.__name__: each for each in (all_gather, all_reduce, isend, irecv)}
    with patch.multiple(torch.distributed, **calls):
        yield


def on_ranks(work, ranks, data_parallel=False, shared_memory=True, sums=False):
    """Returns each rank's `work(group)`."""
    local, errors = threading.local(), []

    def as_rank(rank):
        local.rank, collectives = rank, TorchCollectives()
        if shared_memory:
            collectives = SharedMemoryCollectives(file.fileno(), rank, ranks, TIMEOUT_SECONDS)
        try:
            return work(RankGroup(Parallelism(ranks, data_parallel), rank, collectives, sums))
        except Exception as error:
            errors.append(error)

    with (
        tempfile.TemporaryFile() as file,
        _torch_distributed(ranks, local),
        ThreadPoolExecutor(ranks) as threads,
    ):
        results = list(threads.map(as_rank, range(ranks)))
    if errors:
        raise errors[0]  # the later ones are time-outs
    return results
