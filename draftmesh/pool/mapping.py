"""A rank's slices of a pool as a tensor, with no copy."""

import mmap
from pathlib import Path

import torch

from draftmesh.pool.attachment import Slice


def map_slice(description: Slice) -> torch.Tensor:
    """uint8 `[total_blocks, slice_bytes]`. In host memory the rows are a whole block apart."""
    with Path(description.path).open("r+b") as file:
        memory = mmap.mmap(file.fileno(), description.total_blocks * description.block_bytes)
    blocks = torch.frombuffer(memory, dtype=torch.uint8).view(description.total_blocks, -1)
    return blocks[:, description.offset : description.offset + description.slice_bytes]
