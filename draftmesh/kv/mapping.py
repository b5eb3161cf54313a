"""A rank's slices of a pool as a tensor, with no copy."""

import mmap
from pathlib import Path
from types import SimpleNamespace

import torch

from draftmesh.errors import DraftmeshError
from draftmesh.kv.slices import DeviceSlice, HostSlice, Slice
from draftmesh.runtime import cuda


def map_slice(description: Slice) -> torch.Tensor:
    """uint8 `[total_blocks, slice_bytes]`. In host memory the rows are a whole block apart."""
    if isinstance(description, HostSlice):
        return _map_file(description)
    return _map_device(description)


def current_stream(ordinal: int) -> int:
    """The stream on which the calling thread's torch operations run."""
    return torch.cuda.current_stream(ordinal).cuda_stream


def _map_file(description: HostSlice) -> torch.Tensor:
    with Path(description.path).open("r+b") as file:
        memory = mmap.mmap(file.fileno(), description.total_blocks * description.block_bytes)
    blocks = torch.frombuffer(memory, dtype=torch.uint8).view(description.total_blocks, -1)
    return blocks[:, description.offset : description.offset + description.slice_bytes]


def _map_device(description: DeviceSlice) -> torch.Tensor:
    """Mapped until the process ends: CUDA graphs keep the address, and not the tensor."""
    device = cuda.find_device(description.device_uuid)
    address = device.open(description.handle, description.namespaces)
    interface = {
        "shape": (description.total_blocks, description.slice_bytes),
        "typestr": "|u1",
        "data": (address, False),
        "version": 2,
    }
    tensor = torch.as_tensor(
        SimpleNamespace(__cuda_array_interface__=interface), device=f"cuda:{device.ordinal}"
    )
    if tensor.data_ptr() != address:
        raise DraftmeshError(f"torch copied the pool on {device.uuid} instead of mapping it")
    return tensor
