"""The CUDA driver, through cuda-python. It is imported on first use, and needs no torch."""

import ctypes
import importlib
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from uuid import UUID

from draftmesh.errors import DraftmeshError

HANDLE_BYTES = 64


@cache
def _driver() -> Any:
    try:
        driver = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise DraftmeshError(
            "cuda-python is not installed; pip install '.[cuda]' in a clone, or use --device cpu"
        ) from None
    try:
        [status] = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise DraftmeshError(
            "there is no NVIDIA driver (libcuda.so.1); install one, start the container with "
            "--gpus, or use --device cpu"
        ) from None
    if int(status):
        raise DraftmeshError(
            f"the NVIDIA driver finds no usable GPU ({status.name}); check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, or use --device cpu"
        )
    return driver


def _call(name: str, *arguments: object) -> list[Any]:
    status, *outputs = getattr(_driver(), name)(*arguments)
    if int(status):
        raise DraftmeshError(f"{name} failed with {status.name}")
    return list(outputs)


def device_count() -> int:
    """0 without cuda-python, a driver or a GPU."""
    with suppress(DraftmeshError):
        return int(_call("cuDeviceGetCount")[0])
    return 0


def require_devices(count: int) -> None:
    [found] = _call("cuDeviceGetCount")
    if found < count:
        raise DraftmeshError(
            f"this needs {count} GPUs and sees {found}; check CUDA_VISIBLE_DEVICES, or use fewer"
        )


@cache
def device(ordinal: int) -> "Device":
    require_devices(ordinal + 1)
    return Device(ordinal)


def find_device(uuid: str) -> "Device":
    """Ordinals follow CUDA_VISIBLE_DEVICES, so processes name a device to each other by UUID."""
    require_devices(1)
    for ordinal in range(device_count()):
        if device(ordinal).uuid == uuid:
            return device(ordinal)
    raise DraftmeshError(
        f"{uuid} is not visible; give a worker and its KV-cache service the same GPUs"
    )


def namespaces() -> str:
    """This process's PID and IPC namespaces."""
    with suppress(OSError):
        return " ".join(str(Path("/proc/self/ns", kind).readlink()) for kind in ("pid", "ipc"))
    return ""


class Device:
    """For any thread. It works in the primary context, as torch does. Addresses are ints."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        [self._device] = _call("cuDeviceGet", ordinal)
        self.uuid = f"GPU-{UUID(bytes=_call('cuDeviceGetUuid', self._device)[0].bytes)}"

    def memory_bytes(self) -> tuple[int, int]:
        """Free and total device memory."""
        free, total = self._call("cuMemGetInfo")
        return free, total

    def allocate(self, size_bytes: int) -> int:
        return int(self._call("cuMemAlloc", size_bytes)[0])

    def clear(self, address: int, size_bytes: int) -> None:
        self._call("cuMemsetD8Async", address, 0, size_bytes, self._stream)
        self.record(self._stream)()

    def free(self, address: int) -> None:
        self._call("cuMemFree", address)

    def allocate_pinned(self, size_bytes: int) -> int:
        """Host memory that every device can copy to and from. It lasts as long as the process."""
        return int(self._call("cuMemHostAlloc", size_bytes, _driver().CU_MEMHOSTALLOC_PORTABLE)[0])

    def export(self, address: int) -> bytes:
        """A handle for a whole allocation, which other processes can open while this one lives."""
        with self._explaining_ipc(namespaces()):
            [handle] = self._call("cuIpcGetMemHandle", address)
        return ctypes.string_at(handle.getPtr(), HANDLE_BYTES)  # not every release has `reserved`

    def open(self, handle: bytes, exporter_namespaces: str) -> int:
        if len(handle) != HANDLE_BYTES:
            raise DraftmeshError(f"a CUDA IPC handle has {HANDLE_BYTES} bytes, not {len(handle)}")
        struct = _driver().CUipcMemHandle()
        ctypes.memmove(struct.getPtr(), handle, HANDLE_BYTES)
        flags = _driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        with self._explaining_ipc(exporter_namespaces):
            return int(self._call("cuIpcOpenMemHandle", struct, int(flags))[0])

    def close(self, address: int) -> None:
        self._call("cuIpcCloseMemHandle", address)

    def record(self, stream: int) -> Callable[[], None]:
        """Records an event on the stream. Returns a function, for one call, that waits for it."""
        flags = _driver().CUevent_flags
        [event] = self._call(
            "cuEventCreate", int(flags.CU_EVENT_BLOCKING_SYNC) | int(flags.CU_EVENT_DISABLE_TIMING)
        )
        self._call("cuEventRecord", event, stream)

        def wait() -> None:
            self._call("cuEventSynchronize", event)
            self._call("cuEventDestroy", event)

        return wait

    @contextmanager
    def copying(self) -> Iterator[Callable[[int, int, int], object]]:
        """Yields `copy(target, source, size_bytes)`. Leaving the block waits for the copies."""
        stream = self._stream
        try:
            yield lambda *arguments: self._call("cuMemcpyAsync", *arguments, stream)
        finally:
            self.record(stream)()

    @cached_property
    def _context(self) -> object:
        """Made on first use, since it takes hundreds of megabytes of the device."""
        return _call("cuDevicePrimaryCtxRetain", self._device)[0]

    @cached_property
    def _stream(self) -> int:
        flags = _driver().CUstream_flags.CU_STREAM_NON_BLOCKING
        return int(self._call("cuStreamCreate", int(flags))[0])

    def _call(self, name: str, *arguments: object) -> list[Any]:
        _call("cuCtxPushCurrent", self._context)
        try:
            return _call(name, *arguments)
        finally:
            _call("cuCtxPopCurrent")

    @contextmanager
    def _explaining_ipc(self, exporter_namespaces: str) -> Iterator[None]:
        try:
            yield
        except DraftmeshError as error:
            if exporter_namespaces != namespaces():
                cause = (
                    "the processes are in different PID or IPC namespaces; share them (docker run "
                    "--pid and --ipc; in a pod, shareProcessNamespace)"
                )
            elif "microsoft" in platform.release().lower():
                cause = "WSL supports it only in part; update the driver, or run on Linux"
            elif b"MIG" in _call("cuDeviceGetName", 256, self._device)[0].partition(b"\0")[0]:
                cause = "it does not cross MIG instances; give both processes the same one"
            else:
                cause = (
                    "the KV-cache service may have ended, or its pool is on a GPU that this one "
                    "cannot reach"
                )
            raise DraftmeshError(f"CUDA IPC fails on {self.uuid} ({error}): {cause}") from None
