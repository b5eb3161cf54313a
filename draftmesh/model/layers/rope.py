import math
from collections.abc import Sequence

import torch
from torch import Tensor

from draftmesh.model.checkpoint.config import RopeConfig
from draftmesh_kernels.indexing import take

_PAGE = 1024  # positions


class Rotations:
    """Grows by fixed pages, so that a position's bits do not depend on how far it has grown."""

    def __init__(self, rope: RopeConfig, size: int, device: torch.device) -> None:
        # Frequencies and angles are rounded to float32, as they were when the models were trained.
        frequencies = 1.0 / rope.theta ** (torch.arange(0, size, 2).float() / size)
        kept = _share_kept(rope, frequencies)
        self._frequencies = frequencies / rope.factor * (1 - kept) + frequencies * kept
        self._magnitude = _magnitude(rope)
        self._table = torch.empty(0, size, device=device)

    def at(self, positions: Sequence[int]) -> Tensor:
        """`[positions, size]`: cosines, then sines."""
        if (last := max(positions)) >= len(self._table):
            pages = map(self._page, range(len(self._table), last * 5 // 4 + 1, _PAGE))
            self._table = torch.cat([self._table, *pages])
        return take(self._table, positions)

    def _page(self, start: int) -> Tensor:
        angles = torch.outer(torch.arange(start, start + _PAGE).float(), self._frequencies).double()
        return (torch.cat([angles.cos(), angles.sin()], 1) * self._magnitude).to(self._table)


def score_gain(rope: RopeConfig) -> float:
    """What DeepSeek's YaRN multiplies all attention scores by."""
    if rope.kind == "default" or not rope.mscale_all_dim:
        return 1.0
    return (1 + 0.1 * rope.mscale_all_dim * math.log(max(rope.factor, 1))) ** 2


def _share_kept(rope: RopeConfig, frequencies: Tensor) -> Tensor:
    """For each frequency, from 0 (slowed by the whole factor) to 1 (left as trained)."""
    if rope.kind == "llama3":
        turns = rope.original_length / (2 * math.pi / frequencies)
        band = rope.high_freq_factor - rope.low_freq_factor
        return ((turns - rope.low_freq_factor) / band).clamp(0, 1)
    if rope.kind == "yarn":
        pairs = len(frequencies)

        def pair_making(turns: float) -> float:
            return pairs * math.log(rope.original_length / (2 * math.pi * turns), rope.theta)

        fast, slow = pair_making(rope.beta_fast), pair_making(rope.beta_slow)
        if rope.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
        return 1 - ((torch.arange(pairs) - fast) / (slow - fast or 0.001)).clamp(0, 1)
    return torch.zeros_like(frequencies)


def _magnitude(rope: RopeConfig) -> float:
    if rope.kind != "yarn":
        return 1.0
    if rope.attention_factor:
        return rope.attention_factor
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + rope.mscale * growth) / (1 + rope.mscale_all_dim * growth)
    return 1 + growth
