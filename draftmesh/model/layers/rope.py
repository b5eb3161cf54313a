import math
from collections.abc import Sequence

import torch
from torch import Tensor

from draftmesh.model.logarithm import log
from draftmesh.model.spec import RopeSpec
from draftmesh_kernels import elementary
from draftmesh_kernels.indexing import look_up

_PAGE = 1024  # positions


class Rotations:
    """A table of rope's cosines and sines, which is filled as later positions are asked for."""

    def __init__(self, rope: RopeSpec, device: torch.device, context: int) -> None:
        # Frequencies and angles are rounded to float32, as they were when the models were trained.
        exponents = torch.arange(0, rope.size, 2).float() / rope.paired
        log_theta = elementary.log(torch.tensor([rope.theta], dtype=torch.float32))
        periods = elementary.exp(exponents * log_theta).float()
        if factors := rope.factors(context):
            self._frequencies = 1.0 / (torch.tensor(factors) * periods)
        else:
            kept = _share_kept(rope, frequencies := 1.0 / periods)
            self._frequencies = frequencies / rope.factor * (1 - kept) + frequencies * kept
        self._magnitude, self._unturned = rope.magnitude, (rope.head_dim - rope.size) // 2
        self._growth, self._original_length = rope.growth, rope.original_length
        self._axes = torch.tensor([*rope.axes, *[0] * self._unturned] * 2, device=device)
        # On a GPU the whole context's memory is taken now, before a pool takes what is left.
        length = 0 if torch.device(device).type == "cpu" else -(-context // _PAGE) * _PAGE
        self._table, self._filled = torch.empty(length, rope.head_dim, device=device), 0

    def at(self, positions: Sequence[int]) -> Tensor:
        """`[positions, head_dim]`: cosines, then sines. Pairs that do not turn get 1 and 0."""
        if (last := max(positions)) >= self._filled:
            self._fill(last)
        return look_up(self._table, positions)

    def on_axes(self, time: Sequence[int], rows: Sequence[int], columns: Sequence[int]) -> Tensor:
        """As `at`, for M-RoPE. Text has one position on all axes, which makes it plain rope."""
        in_image = torch.where(self._axes == 1, self.at(rows), self.at(columns))
        return torch.where(self._axes == 0, self.at(time), in_image)

    def _fill(self, last: int) -> None:
        if last >= len(self._table):
            more = (last * 5 // 4 // _PAGE + 1) * _PAGE - len(self._table)
            self._table = torch.cat(
                [self._table, self._table.new_empty(more, self._table.shape[1])]
            )
        for start in range(self._filled, last + 1, _PAGE):
            self._table[start : start + _PAGE] = self._page(start)
            self._filled = start + _PAGE

    def _page(self, start: int) -> Tensor:
        angles = torch.outer(torch.arange(start, start + _PAGE).float(), self._frequencies)
        cos, sin = (turn(angles) * self._magnitude for turn in (elementary.cos, elementary.sin))
        ones = cos.new_ones(_PAGE, self._unturned)
        page = torch.cat([cos, ones, sin, 0 * ones], 1)
        if self._growth:
            lengths = torch.tensor(
                [n // self._original_length for n in range(start, start + _PAGE)]
            )
            page *= 1 + self._growth * elementary.log(1 + lengths[:, None].float())
        return page.to(self._table)


def head_order(rope: RopeSpec) -> Tensor:
    """The order in which a head's elements turn as the kernels turn them: i with i + head_dim / 2.

    Queries and keys both get it on load, which leaves their products as they were.
    """
    turned, rest = torch.arange(rope.paired), torch.arange(rope.paired, rope.head_dim)
    pairs = rope.paired // 2
    halves = turned.view(pairs, 2).T if rope.interleaved else turned.view(2, pairs)
    return torch.cat([halves, rest.view(2, len(rest) // 2)], 1).flatten()


def _share_kept(rope: RopeSpec, frequencies: Tensor) -> Tensor:
    """For each frequency, from 0 (slowed by the whole factor) to 1 (left as trained)."""
    if rope.kind == "llama3":
        turns = rope.original_length / (2 * math.pi / frequencies)
        band = rope.high_freq_factor - rope.low_freq_factor
        return ((turns - rope.low_freq_factor) / band).clamp(0, 1)
    if rope.kind == "yarn":
        pairs = len(frequencies)

        def pair_making(turns: float) -> float:
            return pairs * log(rope.original_length / (2 * math.pi * turns)) / log(rope.theta)

        fast, slow = pair_making(rope.beta_fast), pair_making(rope.beta_slow)
        if rope.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
        return 1 - ((torch.arange(pairs) - fast) / (slow - fast or 0.001)).clamp(0, 1)
    return torch.zeros_like(frequencies)
