"""Indexing that does not wait for a device, as indexing by a list would.

Each of torch's calls takes tens of microseconds after a pass has emptied the caches, so those that
would change nothing are left out.
"""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from draftmesh_kernels import _cpu
from draftmesh_kernels.tape import call


def indices(values: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.long).to(device, non_blocking=True)


def take(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    return tensor.index_select(0, indices(rows, tensor.device))


def rows_of(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """As `take`, for rows that ascend. Consecutive ones are not copied."""
    if len(rows) == tensor.shape[0]:
        return tensor
    if rows and rows[-1] - rows[0] == len(rows) - 1:
        return torch.narrow(tensor, 0, rows[0], len(rows))
    return take(tensor, rows)


def split_rows(tensor: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    return (tensor,) if len(sizes) == 1 else torch.split_with_sizes(tensor, [*sizes])


def look_up(table: Tensor, rows: Sequence[int]) -> Tensor:
    """As `take`, from a contiguous float32 matrix."""
    if not table.is_cpu:
        return take(table, rows)
    return call(_cpu.look_up, table, rows, torch.empty(len(rows), table.shape[1]))


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Through pinned memory, as a large copy from any other waits. The CPU shares the array's."""
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)
