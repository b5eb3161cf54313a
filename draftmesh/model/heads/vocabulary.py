import torch
from torch import Tensor

from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint.heads import HeadConfig
from draftmesh.model.decoder import Decoder, scaled_logits
from draftmesh.model.layers.ends import TokenMatrix
from draftmesh.model.weights.loader import Loader


class DraftVocabulary:
    """A head's own output layer, which may have only some of the target's tokens."""

    def __init__(self, config: HeadConfig, load: Loader, target: Decoder) -> None:
        self._vocab_size = target.config.vocab_size
        self._block, self._kernels = config.block, load.kernels
        stored = (*load.weights.shape("lm_head.weight"), config.block.vocab_size)[0]
        tokens = torch.arange(config.draft_vocab_size or stored)
        self._output = TokenMatrix(load, "lm_head", len(tokens), config.block.hidden_size)
        if "d2t" in load.weights or len(tokens) != self._vocab_size:
            tokens += load.weights.integers("d2t", len(tokens))  # it holds differences
        if tokens.min() < 0 or tokens.max() >= self._vocab_size:
            raise DraftmeshError(
                "the head names tokens that the model lacks; use a head made for this model"
            )
        self.tokens = tokens.to(load.kernels.device)

    def logits(self, normed: Tensor) -> Tensor:
        """Over the target's vocabulary."""
        logits = normed.new_full((len(normed), self._vocab_size), -torch.inf)
        own = scaled_logits(self._kernels, self._output.logits(normed), self._block)
        return logits.index_copy_(1, self.tokens, own)
