"""min-p, top-k and top-p in Triton: a search for each row's least logit, with no sort."""

import math
from collections.abc import Mapping

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from draftmesh_kernels.filters import Filter
from draftmesh_kernels.indexing import upload

_TILE = 1024  # token ids at a time
_COLDEST = 1e-30  # float32 holds it


@triton.jit
def sort_key(logit):
    """An int32 that is ordered as the floats are."""
    bits = tl.where(logit == 0, 0.0, logit).to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def edge(row, least, top, temperature, wanted, by_mass: tl.constexpr, size, tile: tl.constexpr):
    """Of the tokens from the key `least` up, the greatest key from which on there are enough.

    That is `wanted` tokens, or `by_mass` that share of their probability. Four bits a sweep.
    """
    found = tl.full((), -0x80000000, tl.int32)
    for sweep in range(8):
        shift = 28 - 4 * sweep
        pivots = found + (tl.arange(0, 16) << shift)
        sums = tl.zeros((16, tile), tl.float32)
        for start in tl.range(0, size, tile, num_stages=4):
            ids = start + tl.arange(0, tile)
            logit = tl.load(row + ids, ids < size, float("-inf"))
            key = sort_key(logit)
            weight = ((ids < size) & (key >= least)).to(tl.float32)
            if by_mass:
                weight *= tl.exp((logit - top) / temperature)
            sums += tl.where(key[None, :] >= pivots[:, None], weight[None, :], 0.0)
        above = tl.sum(sums, 1)
        if by_mass:  # the first sweep's lowest pivot has all of the mass
            wanted = tl.where(sweep == 0, wanted * tl.max(above, 0), wanted)
        enough = tl.sum(((above >= wanted) & (above > 0)).to(tl.int32), 0)
        found += tl.maximum(enough - 1, 0) << shift
    return tl.maximum(found, least)


@triton.jit
def filter_kernel(logits, tops, rows, settings, size: tl.constexpr, tile: tl.constexpr):
    number = tl.load(rows + tl.program_id(0))
    row, top, own = logits + number * size, tl.load(tops + number), settings + 4 * tl.program_id(0)
    temperature, top_k, top_p = tl.load(own), tl.load(own + 2), tl.load(own + 3)
    least = sort_key(top + tl.load(own + 1))
    if top_k > 0:
        least = edge(row, least, top, temperature, top_k, False, size, tile)
    if top_p < 1:
        least = edge(row, least, top, temperature, top_p, True, size, tile)
    for start in range(0, size, tile):
        ids = start + tl.arange(0, tile)
        dropped = sort_key(tl.load(row + ids, ids < size, 0.0)) < least
        tl.store(row + ids, float("-inf"), (ids < size) & dropped)


def apply(logits: Tensor, filters: Mapping[int, Filter]) -> None:
    """`logits` is contiguous."""
    # min-p is a distance from the top logit.
    settings = [
        (max(t, _COLDEST), t * math.log(min_p) if min_p else -math.inf, top_k, top_p)
        for t, min_p, top_k, top_p in filters.values()
    ]
    with torch.cuda.device(logits.get_device()):
        filter_kernel[(len(filters),)](
            logits,
            logits.amax(1),
            upload(np.array([*filters]), logits.device),
            upload(np.array(settings, np.float32), logits.device),
            logits.shape[1],
            _TILE,
            num_warps=16,
        )
