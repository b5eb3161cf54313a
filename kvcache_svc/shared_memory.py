import fcntl
import mmap
import os
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import numpy as np

from draftmesh.runtime.folders import locked, owned_folder
from draftmesh.runtime.host import free_shm_bytes
from draftmesh.v1.common_pb2 import PoolId
from kvcache_svc.blocks import Exhausted
from kvcache_svc.memory import Bytes

_PREFIX = "draftmesh-pools-"
_STEP_BYTES = 8 << 20


def _folder_id(epoch: int) -> str:
    return f"{epoch:016x}"


def pool_folder(directory: str, epoch: int) -> AbstractContextManager[Path]:
    free_shm_bytes(directory)  # refuses a folder that is not writable
    return owned_folder(directory, _PREFIX, _folder_id(epoch))


def is_served(path: Path) -> bool:
    """Whether a live service on this host has this pool's file. A killed one leaves it behind."""
    try:
        with locked(path.parent):
            return False
    except OSError as error:
        return isinstance(error, BlockingIOError) and path.exists()


class SharedMemory:
    """A mapping of a sparse file."""

    def __init__(self, fd: int, access: int) -> None:
        self._fd = fd
        self._data: Bytes = np.frombuffer(mmap.mmap(fd, 0, access=access), np.uint8)
        self.size_bytes = len(self._data)
        self.handles: Sequence[bytes] = []

    def reserve(self, offset: int, size_bytes: int) -> None:
        """Allocates the pages now, so a full file system is an error, not SIGBUS in a worker."""
        if sys.platform == "linux":
            try:
                os.posix_fallocate(self._fd, offset, size_bytes)
            except OSError as error:
                raise Exhausted(f"shared memory is full ({error.strerror})") from None

    def spans(self, block: int, block_bytes: int) -> list[Bytes]:
        return [self._data[block * block_bytes : (block + 1) * block_bytes]]

    def copy(self, targets: Sequence[Bytes], sources: Sequence[Bytes]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target[:] = source

    def gathered(self, spans: Sequence[Bytes]) -> AbstractContextManager[Bytes]:
        return nullcontext(spans[0] if len(spans) == 1 else np.concatenate(spans))

    def scatter(self, spans: Sequence[Bytes], data: Bytes) -> None:
        for span in spans:
            span[:], data = data[: len(span)], data[len(span) :]


class PoolFile:
    """Private to this user. A pool's writer locks it, and maps it unless the pool is on GPUs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)

    def map(self, size_bytes: int) -> SharedMemory:
        os.ftruncate(self._fd, size_bytes)
        return SharedMemory(self._fd, mmap.ACCESS_WRITE)

    def preallocate(self, size_bytes: int, start: int = 0) -> None:
        """In steps, since the kernel locks the file for each. `reserve` reports any failure."""
        if sys.platform == "linux":
            with suppress(OSError):
                for offset in range(start, size_bytes, _STEP_BYTES):
                    os.posix_fallocate(self._fd, offset, min(_STEP_BYTES, size_bytes - offset))

    def has_writer(self) -> bool:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self._fd, fcntl.LOCK_UN)
        return False


def map_neighbour(path: Path, pool: PoolId) -> SharedMemory:
    """For reading only. Raises unless the path is that pool's file, and this user's."""
    if path.parts[-2:] != (_PREFIX + _folder_id(pool.epoch), pool.name):
        raise FileNotFoundError(path)
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        if os.fstat(file.fileno()).st_uid != os.getuid():
            raise PermissionError(path)
        return SharedMemory(file.fileno(), mmap.ACCESS_READ)
