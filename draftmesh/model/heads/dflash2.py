"""What DFlash 2 adds to DFlash: convolutions over a draft block's rows, and a selector.

DFlash guesses each depth on its own. The selector scores a depth's leading candidates again, by
how well each follows the token that the tree has before it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from draftmesh.model.checkpoint.dflash import ConvolutionSpec, SelectorSpec
from draftmesh.model.checkpoint.heads import HeadConfig
from draftmesh.model.layers.layer import Layer
from draftmesh.model.layers.passes import Segment
from draftmesh.model.spec import LinearSpec
from draftmesh.model.weights.loader import Loader, Projection
from draftmesh_kernels import Matrix


class _Convolutions:
    """One before a layer's attention or MLP, and one after it. Its input adjusts both."""

    def __init__(self, spec: ConvolutionSpec, load: Loader) -> None:
        self._kernels = load.kernels
        self._bases = load.vector(spec.base, 2, spec.taps, spec.deltas.inputs).flatten(1).unbind()
        self._deltas = load.linear(load.projection(spec.deltas))

    def __call__(
        self, block: Callable[[Tensor], Tensor], x: Tensor, places: Tensor, residual: Tensor
    ) -> Tensor:
        deltas, convolve = self._deltas(x), self._kernels.convolve_blocks
        before, after = self._kernels.split(deltas, [deltas.shape[1] // 2] * 2)
        y = block(convolve(x, places, self._bases[0], before, None))
        return convolve(y, places, self._bases[1], after, residual)


class ConvolvedLayer(Layer):
    def __init__(self, config: HeadConfig, number: int, load: Loader, input_norm: Tensor) -> None:
        assert config.dflash
        super().__init__(config.block, number, load, input_norm)
        specs = config.dflash.convolutions
        self._around_attention, self._around_mlp = (_Convolutions(spec, load) for spec in specs)

    def convolved(
        self, normed: Tensor, segments: list[Segment], residual: Tensor, places: Tensor
    ) -> Tensor:
        """`places` has each row's number within its draft block."""
        assert self._attention and self._mlp and self._before_mlp
        attend = partial(self._attention, residual=None, segments=segments)
        x = self._around_attention(attend, normed, places, residual)
        feed = partial(self._mlp, residual=None, adapters=None)
        return self._around_mlp(feed, self._before_mlp(x), places, x)


class Candidates(NamedTuple):
    """Of one depth."""

    tokens: Tensor  # [top_k]
    logits: Tensor  # [top_k]
    weights: Tensor  # [top_k, rank]; its product with a predecessor's code is added to the logit


class Selector:
    def __init__(self, spec: SelectorSpec, load: Loader, vocab_size: int) -> None:
        self._top_k, self._vocab_size = spec.top_k, vocab_size
        self._known = spec.successors.outputs  # the target's vocabulary may be padded further
        self._predecessors = _codebook(spec.predecessors, load)
        self._successors = _codebook(spec.successors, load)
        self._projection = load.linear(load.projection(spec.projection))

    def by_depth(self, states: Tensor, logits: Tensor) -> list[Candidates]:
        leading, tokens = logits[:, : self._known].topk(self._top_k)
        codes = self._successors.embed(tokens.flatten().tolist()).view(*tokens.shape, -1)
        return list(map(Candidates, tokens, leading, codes * self._projection(states)[:, None]))

    def logits(self, depths: Sequence[Candidates], previous: Sequence[int]) -> Tensor:
        tokens, logits, weights = map(torch.stack, zip(*depths, strict=True))
        codes = self._predecessors.embed([min(token, self._known - 1) for token in previous])
        scores = logits + (weights * codes[:, None]).sum(2)
        whole = scores.new_full((len(scores), self._vocab_size), -torch.inf)
        return whole.scatter_(1, tokens, scores)


def _codebook(spec: LinearSpec, load: Loader) -> Matrix:
    """The published heads have it as a bare parameter, whose name lacks `.weight`."""
    if spec.name not in load.weights:
        return load.for_tokens().linear(load.projection(spec)).matrix
    bare = load.weights.read(spec.name, (spec.outputs, spec.inputs))
    return load.for_tokens().linear(Projection(bare)).matrix
