"""Sampling in Triton, with the keyed noise of `draftmesh_kernels.noise` in float64."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from draftmesh_kernels.indexing import upload

_TILE = 1024  # token ids a program


@triton.jit
def _gumbel(key, ids):
    z = key.to(tl.uint64, bitcast=True) + (ids + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    z = z ^ (z >> 31)
    uniform = ((z >> 12).to(tl.float64) + 0.5) * (2.0**-52)
    return -tl.log(-tl.log(uniform))


@triton.jit(do_not_specialize=["count"])
def sample_kernel(logits, settings, best_ids, best_scores, vocab_size, count, tile: tl.constexpr):
    """Writes a tile's `count` best, in order. Ids past the vocabulary come last."""
    row = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * tile + tl.arange(0, tile)
    lowest = float("-inf")
    scores = tl.load(logits + row * vocab_size + ids, ids < vocab_size, lowest).to(tl.float64)
    scores = tl.where(scores == scores, scores, lowest)  # or NaN would leave a rank with no id
    temperature = tl.load(settings + 2 * row).to(tl.float64, bitcast=True)
    if temperature != 0:
        scores = scores / temperature + _gumbel(tl.load(settings + 2 * row + 1), ids)
    out = (row * tl.num_programs(1) + tl.program_id(1)) * count
    left = ids >= 0
    rank = 0
    while rank < count:
        score = tl.max(tl.where(left, scores, lowest), 0)
        best = tl.min(tl.where(left & (scores == score), ids, 0x7FFFFFFF), 0)
        tl.store(best_ids + out + rank, best.to(tl.int64))
        tl.store(best_scores + out + rank, score)
        left = left & (ids != best)
        rank += 1


def sample(
    logits: Tensor, temperatures: Sequence[float], keys: Sequence[int], count: int
) -> tuple[Tensor, Tensor]:
    rows, vocab_size = logits.shape
    bits = [np.array(temperatures, np.float64).view(np.uint64), np.array(keys, np.uint64)]
    settings = upload(np.stack(bits, 1).view(np.int64), logits.device)
    tiles, count = triton.cdiv(vocab_size, _TILE), min(count, vocab_size)
    each = min(count, _TILE)
    ids = logits.new_empty(rows, tiles * each, dtype=torch.int64)
    scores = logits.new_empty(rows, tiles * each, dtype=torch.float64)
    with torch.cuda.device(logits.get_device()):
        sample_kernel[(rows, tiles)](
            logits.contiguous(), settings, ids, scores, vocab_size, each, tile=_TILE
        )
    scores, order = scores.sort(descending=True, stable=True)  # so ties go to the lower id
    units = settings[:, :1].view(torch.float64)
    return ids.gather(1, order[:, :count]), (scores[:, :count] * units.where(units != 0, 1)).float()
