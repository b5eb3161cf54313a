"""What is reported of each row's token. On a CPU it has the same bits on any processor."""

from typing import cast

import torch
from torch import Tensor

from draftmesh_kernels import _cpu
from draftmesh_kernels.tape import call

Columns = tuple[Tensor, Tensor, Tensor, Tensor]
_ROWS = 64  # at a time on a GPU, where torch takes 13 more bytes for each logit


def logprobs_of(logits: Tensor, tokens: Tensor, alternatives: int, raw: bool) -> Columns:
    """The logprobs and ranks of `tokens` `[rows, 1]`, and the likeliest ids with their logprobs.

    With `raw`, logits take the place of logprobs. On a CPU, ties go to the lower id.
    """
    if not logits.is_cpu:
        pieces = zip(torch.split(logits, _ROWS), torch.split(tokens, _ROWS), strict=True)
        first, *rest = (in_torch(*piece, alternatives, raw) for piece in pieces)
        return (
            cast(Columns, tuple(map(torch.cat, zip(first, *rest, strict=True)))) if rest else first
        )
    ids, ranks = tokens.repeat(1, 1 + alternatives), torch.empty_like(tokens)
    values = call(_cpu.logprobs, logits.contiguous(), raw, ids, ranks, torch.empty(ids.shape))
    return values[:, 0], ranks[:, 0], ids[:, 1:], values[:, 1:]


def in_torch(logits: Tensor, tokens: Tensor, alternatives: int, raw: bool) -> Columns:
    values = logits if raw else logits.log_softmax(1)
    top, ranks = values.topk(alternatives), (logits > logits.gather(1, tokens)).sum(1) + 1
    return values.gather(1, tokens)[:, 0], ranks, top.indices, top.values
