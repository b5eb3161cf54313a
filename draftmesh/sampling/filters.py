"""min-p, top-k and top-p. Each comes down to a least logit, so equal logits share one fate."""

import torch
from torch import Tensor
from torch.nn import functional

from draftmesh.v1.common_pb2 import Sampling

_LIKELY_NUCLEUS = 256  # tokens to try before the whole vocabulary is sorted


def apply_filters(logits: Tensor, sampling: Sampling) -> Tensor:
    """To one row or to several. It waits for no device."""
    top_p = sampling.top_p if sampling.HasField("top_p") else 1
    top_k = sampling.top_k if 0 < sampling.top_k < logits.shape[-1] else None
    if not sampling.temperature or not (sampling.min_p or top_k or top_p < 1):
        return logits
    # Probabilities, as a share of the likeliest token's.
    weights = ((logits - logits.amax(-1, keepdim=True)).double() / sampling.temperature).exp()
    least = torch.full_like(weights[..., :1], sampling.min_p)
    if top_k:
        least = least.maximum(weights.topk(top_k).values[..., -1:])
    if top_p < 1:
        kept = weights * (weights >= least)
        least = least.maximum(_nucleus_edge(kept, top_p * kept.sum(-1, keepdim=True)))
    return logits.masked_fill(weights < least, -torch.inf)


def _nucleus_edge(weights: Tensor, mass: Tensor) -> Tensor:
    """The least weight among the fewest tokens that have `mass` together."""

    def among(count: int) -> Tensor:
        likeliest = weights.topk(min(count, weights.shape[-1])).values
        short = (likeliest.cumsum(-1) < mass).sum(-1, keepdim=True)
        return functional.pad(likeliest, (0, 1)).gather(-1, short)

    if weights.is_cpu and weights.dim() == 1 and (edge := among(_LIKELY_NUCLEUS)) > 0:
        return edge
    return among(weights.shape[-1])
