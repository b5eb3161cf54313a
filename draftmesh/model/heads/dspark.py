"""What DSpark adds to DFlash: a Markov head, which biases a depth's logits by the token before."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftmesh.model.checkpoint.dflash import MarkovSpec
from draftmesh.model.weights.loader import Loader


class Markov:
    """Every rank has the whole of it, so that a tree's nodes need no call to the other ranks."""

    def __init__(self, spec: MarkovSpec, load: Loader, draft_tokens: Tensor | None) -> None:
        """`draft_tokens` has the target's id of each output, if the head has its own vocabulary."""
        self._embeddings, self._output = (
            load.for_tokens().linear(load.projection(each)).matrix
            for each in (spec.embeddings, spec.output)
        )
        self._known = spec.embeddings.outputs  # the two may pad their vocabularies differently
        self._draft_tokens = draft_tokens

    def by_depth(self, states: Tensor, logits: Tensor) -> Sequence[Tensor]:
        return logits.unbind()

    def logits(self, depths: Sequence[Tensor], previous: Sequence[int]) -> Tensor:
        embedded = self._embeddings.embed([min(token, self._known - 1) for token in previous])
        logits, bias = torch.stack([*depths]), self._output.linear(embedded)
        if self._draft_tokens is not None:
            return logits.index_add_(1, self._draft_tokens, bias)
        logits[:, : self._known] += bias[:, : logits.shape[1]]
        return logits
