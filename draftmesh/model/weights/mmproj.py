"""Reads an `mmproj` file's tensors under their Hugging Face names."""

import torch
from torch import Tensor

from draftmesh.model.checkpoint.gguf.mmproj import Mmproj
from draftmesh.model.weights.gguf import GgufWeights
from draftmesh.model.weights.reader import ALL


class MmprojWeights(GgufWeights):
    def __init__(self, mmproj: Mmproj) -> None:
        mmproj.download()
        self.model, self._digests = str(mmproj.path), {}
        self._index = self._sources = mmproj.sources

    def read(self, name: str, shape: tuple[int, ...], *part: slice) -> Tensor:
        """A convolution over frames is stored as one for each frame."""
        self._require(name, shape)
        if len(pieces := self._sources[name].pieces) == 1:
            return super().read(name, shape, *part)
        return torch.stack([self._rows(each, ALL).float().view(each.shape) for each in pieces], 2)
