"""A drafter's logits for a part of the vocabulary, on a CPU."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from draftmesh_kernels import _cpu
from draftmesh_kernels.tape import call

Rare = tuple[int, Sequence[int], Tensor]  # a count of rows, their further tokens, and their weights


def shortlist_logits(x: Tensor, common: Tensor, rare: Iterable[Rare], vocab_size: int) -> Tensor:
    """`common` has the first tokens' logits. Those of tokens that are not `rare` are -inf."""
    logits, first = torch.empty(x.shape[0], vocab_size), 0
    for count, tokens, weights in rare:
        call(_cpu.shortlist_logits, x, common, first, count, tokens, weights, logits)
        first += count
    return logits
