"""Where one rank's part of every block is. Any process can map it with `mapping.map_slice`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HostSlice:
    total_blocks: int
    slice_bytes: int
    path: str
    block_bytes: int
    offset: int  # within a block


@dataclass(frozen=True)
class DeviceSlice:
    total_blocks: int
    slice_bytes: int
    device_uuid: str
    handle: bytes
    namespaces: str  # the service's


Slice = HostSlice | DeviceSlice
