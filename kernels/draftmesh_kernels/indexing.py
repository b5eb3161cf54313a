"""Indexing that does not wait for a device, as indexing by a list would."""

from collections.abc import Sequence

import torch
from torch import Tensor


def indices(values: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.long).to(device, non_blocking=True)


def take(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    return tensor.index_select(0, indices(rows, tensor.device))
