"""Takes GGUF's blocks apart."""

from collections.abc import Callable

import torch
from torch import Tensor

from draftmesh_kernels.formats import BitField, Tensors

# Each takes uint8 `[outputs, blocks, bytes]`, and gives tensors that are `[outputs, blocks, n]`.
Split = Callable[[Tensor], Tensors]


def fields_of(blocks: Tensor, **sizes: int) -> Tensors:
    """A block's fields in their order, by their bytes. Scales and offsets are float16."""
    pieces = zip(sizes, torch.split(blocks, list(sizes.values()), 2), strict=True)
    return {
        name: piece.view(torch.float16) if name in ("scales", "offsets") else piece
        for name, piece in pieces
    }


def bits_of(data: Tensor, width: int, run: int) -> Tensor:
    return BitField("", width, run).unpack(data.flatten(1)).view(*data.shape[:2], -1)
