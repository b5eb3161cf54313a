"""The host's time for a replayed pass's page table and masks. Needs the cuda extra, but no GPU.

The kernels that write them are not launched, and FlashInfer's own `plan` is left out.
"""

import random
import statistics
import time
from collections import defaultdict
from unittest import mock

import torch

from draftmesh_kernels import CacheShape, Span

LOADS = [(32, 8000), (64, 32_000)]  # streams, and the tokens of each
TREE = [-1, 0, -1, 1, 0, 3, 2]
# The first slot of the cache, which is 1 for a head's, and each stream's draft.
PASSES = {"decoding": (0, []), "verifying trees": (0, TREE), "a head's": (1, TREE[:3])}
BLOCK_SIZE = 16


def add_arguments(parser):
    parser.add_argument("--passes", type=int, default=200)


def milliseconds(streams, tokens, first_slot, parents, passes):
    """The median, while the streams grow."""
    from draftmesh_kernels.cuda import padding, pool

    rng, count = random.Random(0), tokens // BLOCK_SIZE
    shape = CacheShape(1, 32, 8, 128, BLOCK_SIZE, torch.bfloat16, first_slot=first_slot)
    free = rng.sample(range(total := streams * (count + passes)), total)
    its = pool.FlashInferPool(torch.empty(1, 1, 2, BLOCK_SIZE, 8, 128, dtype=shape.dtype), shape)
    lists = [[free.pop() for _ in range(count)] for _ in range(streams)]
    lengths = [tokens - rng.randrange(BLOCK_SIZE) for _ in range(streams)]
    places, mask = torch.empty(512, dtype=torch.int64), torch.empty(1 << 24, dtype=torch.uint8)
    times = []
    for step in range(passes):
        spans = []
        for blocks, length in zip(lists, lengths, strict=True):
            if (end := length + step + 1 + len(parents)) > len(blocks) * BLOCK_SIZE:
                blocks.append(free.pop())
            spans.append(Span(blocks, length + step, end, parents))
        started = time.thread_time_ns()
        size = padding.padded_size(spans, shape, masks=True)
        assert its.fits(spans, size)
        table = its.graph_table(spans, padding.padded(spans, size, shape), places)
        if size.masked:
            table.packed_mask(None, mask)
        times.append(time.thread_time_ns() - started)
    return statistics.median(times) / 1e6


def run(options):
    from draftmesh_kernels.cuda import tables

    idle = defaultdict(lambda: lambda *arguments, **constants: None)  # by a launch's grid
    with mock.patch.multiple(tables, table_kernel=idle, mask_kernel=idle):
        for streams, tokens in LOADS:
            for name, kind in PASSES.items():
                taken = milliseconds(streams, tokens, *kind, options.passes)
                print(f"{streams} streams of {tokens:,} tokens, {name} pass: {taken:.2f} ms")
