"""min-p, top-k and top-p. Each comes down to a least logit, so equal logits share one fate."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_LIKELY_NUCLEUS = 256  # tokens to try before the whole vocabulary is sorted


class Filter(NamedTuple):
    """Applied in this order. The defaults keep every token."""

    temperature: float  # above 0
    min_p: float = 0
    top_k: int = 0  # below the size of the vocabulary
    top_p: float = 1


def dropped(logits: Tensor, settings: Filter, asynchronous: bool) -> Tensor:
    """Which of each row's tokens it drops. If `asynchronous`, it reads no result on the way."""
    # Probabilities, as a share of the likeliest token's.
    weights = (logits - logits.amax(1, keepdim=True)).double().div_(settings.temperature).exp_()
    least = torch.full_like(weights[:, :1], settings.min_p)
    if settings.top_k:
        least = least.maximum(weights.topk(settings.top_k).values[:, -1:])
    if settings.top_p < 1:
        kept = weights * (weights >= least) if settings.min_p or settings.top_k else weights
        mass = settings.top_p * kept.sum(1, keepdim=True)
        least = least.maximum(_nucleus_edge(kept, mass, asynchronous))
    return weights < least


def _nucleus_edge(weights: Tensor, mass: Tensor, asynchronous: bool) -> Tensor:
    """The least weight among the fewest tokens that have `mass` together."""

    def among(count: int, rows: slice) -> Tensor:
        likeliest = weights[rows].topk(min(count, weights.shape[1])).values
        short = (likeliest.cumsum(1) < mass[rows]).sum(1, keepdim=True)
        return functional.pad(likeliest, (0, 1)).gather(1, short)

    if asynchronous:
        return among(weights.shape[1], slice(None))
    edges = among(_LIKELY_NUCLEUS, slice(None))
    for row in (edges.numpy() == 0).nonzero()[0]:
        edges[row] = among(weights.shape[1], slice(row, row + 1))
    return edges
