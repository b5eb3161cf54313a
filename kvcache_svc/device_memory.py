"""A pool on GPUs: an allocation for each slice, since a CUDA IPC handle covers a whole one."""

import ctypes
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.cuda import Device
from draftmesh.runtime.host import format_bytes
from kvcache_svc.memory import Bytes
from kvcache_svc.pieces import PIECE_BYTES

PAGE_BYTES = 2 << 20  # the driver packs smaller allocations together, and would share them all


@dataclass(frozen=True)
class DeviceSpan:
    device: Device
    addresses: range

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, part: slice) -> "DeviceSpan":
        return DeviceSpan(self.device, self.addresses[part])


class DeviceMemory:
    def __init__(self, devices: Sequence[Device], size_bytes: int) -> None:
        self.devices, self.size_bytes = devices, size_bytes
        self.handles: Sequence[bytes] = ()
        self._bases: list[int] = []
        self._staging_lock = threading.Lock()

    @classmethod
    def allocate(
        cls, devices: Sequence[Device], size_bytes: int, undo: ExitStack
    ) -> "DeviceMemory":
        """`undo` frees it, which is safe only while no one else has its handles."""
        memory = cls(devices, size_bytes)
        each = -(-size_bytes // len(devices) // PAGE_BYTES) * PAGE_BYTES
        for device in devices:
            try:
                memory._bases.append(base := device.allocate(each))
            except DraftmeshError as error:
                raise DraftmeshError(
                    f"the KV cache needs {format_bytes(each)} of {device.uuid}, which has "
                    f"{format_bytes(device.memory_bytes()[0])} free ({error}); make it smaller"
                ) from None
            undo.callback(device.free, base)
            device.clear(base, each)  # kernels may read unwritten slots, and 0 * NaN is NaN
            memory.handles = [*memory.handles, device.export(base)]
        return memory

    def open_peer(
        self, handles: Sequence[bytes], size_bytes: int, namespaces: str
    ) -> "DeviceMemory":
        """Another process's pool, as these devices see it. It is closed with its last user."""
        peer = DeviceMemory(self.devices, size_bytes)
        for device, handle in zip(self.devices, handles, strict=True):
            peer._bases.append(base := device.open(handle, namespaces))
            weakref.finalize(peer, _close, device, base)
        return peer

    def reserve(self, offset: int, size_bytes: int) -> None:
        """Device memory is backed from the start."""

    def spans(self, block: int, block_bytes: int) -> list[DeviceSpan]:
        size = block_bytes // len(self.devices)
        return [
            DeviceSpan(device, range(base + block * size, base + (block + 1) * size))
            for device, base in zip(self.devices, self._bases, strict=True)
        ]

    def copy(self, targets: Sequence[DeviceSpan], sources: Sequence[DeviceSpan]) -> None:
        self._copy(
            (target.device, target.addresses.start, source.addresses.start, len(target))
            for target, source in zip(targets, sources, strict=True)
        )

    @contextmanager
    def gathered(self, spans: Sequence[DeviceSpan]) -> Iterator[Bytes]:
        with self._staging_lock:
            self._copy(
                (span.device, staged, span.addresses.start, len(span))
                for span, staged in self._staged(spans)
            )
            yield self._staging[: sum(map(len, spans))]

    def scatter(self, spans: Sequence[DeviceSpan], data: Bytes) -> None:
        with self._staging_lock:
            self._staging[: len(data)] = data
            self._copy(
                (span.device, span.addresses.start, staged, len(span))
                for span, staged in self._staged(spans)
            )

    @cached_property
    def _staging(self) -> Bytes:
        address = self.devices[0].allocate_pinned(PIECE_BYTES)
        return np.ctypeslib.as_array((ctypes.c_uint8 * PIECE_BYTES).from_address(address))

    def _staged(self, spans: Sequence[DeviceSpan]) -> Iterator[tuple[DeviceSpan, int]]:
        address = self._staging.ctypes.data
        for span in spans:
            yield span, address
            address += len(span)

    def _copy(self, copies: Iterable[tuple[Device, int, int, int]]) -> None:
        """Starts them on all devices before it waits for any."""
        with ExitStack() as stack:
            start = {device: stack.enter_context(device.copying()) for device in set(self.devices)}
            for device, target, source, size_bytes in copies:
                start[device](target, source, size_bytes)


def _close(device: Device, base: int) -> None:
    with suppress(DraftmeshError):  # its exporter may have died
        device.close(base)
