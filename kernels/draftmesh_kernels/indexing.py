"""Indexing that does not wait for a device, as indexing by a list would."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def indices(values: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.long).to(device, non_blocking=True)


def take(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    return tensor.index_select(0, indices(rows, tensor.device))


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Through pinned memory, as a large copy from any other waits. The CPU shares the array's."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
