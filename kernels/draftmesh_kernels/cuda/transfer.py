"""Copies to the device that do not wait for it."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def pinned(array: NDArray[Any]) -> Tensor:
    """torch does not reuse this memory until the copies that it queued from it have run."""
    source = torch.from_numpy(array)
    return torch.empty(source.shape, dtype=source.dtype, pin_memory=True).copy_(source)


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return pinned(array).to(device, non_blocking=True)
