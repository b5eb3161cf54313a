"""A Store in a folder: a file a block, named by its key and dated by its last use.

A file is a header (magic, version, XXH3-128 of the key and the data) and then the data. Nothing is
synced, since the checksum shows what a power cut has torn. Files are opened through the locked
folder's descriptor, so nothing is read from a folder that another user has put in its place.
"""

import errno
import itertools
import logging
import os
import re
import stat
import struct
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.folders import locked
from kvcache_svc.memory import Bytes

log = logging.getLogger(__name__)

VERSION = 1
_MAGIC = b"dmeshkv\n"
_HEADER = struct.Struct("<8sQ16s")
_NAME = re.compile(r"((?:[0-9a-f]{2})+)\.kv")
_PARTIAL = "partial"  # the file that is being written
_PAGE_BYTES = 4096  # what a file takes is a multiple of this
_WARNING_SECONDS = 60


def _header(key: bytes, data: Bytes) -> bytes:
    checksum = xxh3_128(key)
    checksum.update(data.data)
    return _HEADER.pack(_MAGIC, VERSION, checksum.digest())


def _file_name(key: bytes) -> str:
    return f"{key.hex()}.kv"


def _on_disk(file_bytes: int) -> int:
    return -(-file_bytes // _PAGE_BYTES) * _PAGE_BYTES


def _make_private(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise OSError(errno.EPERM, f"{folder.name} there is a link, or another user's")
    if stat.S_IMODE(found.st_mode) != 0o700:  # Kubernetes opens a volume to its fsGroup
        folder.chmod(0o700)


def _claim(parent: Path) -> tuple[Path, int]:
    """The first numbered folder that no live service has, and a descriptor that holds its lock."""
    _make_private(parent)
    numbers = itertools.count()
    while True:
        folder = parent / str(next(numbers))
        with suppress(FileExistsError):
            folder.mkdir(0o700)
        with suppress(BlockingIOError, NotADirectoryError), locked(folder) as fd:
            return folder, os.dup(fd)


class DiskStore:
    name = "disk"

    def __init__(self, directory: str, capacity_bytes: int) -> None:
        self.used_bytes = 0
        self._capacity = capacity_bytes
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()  # for those two; never held during I/O
        self._changed_ns: int | None = None  # the folder's mtime after our last change
        self._warned = -float("inf")
        try:
            self.folder, self._fd = _claim(Path(directory, f"draftmesh-kv-{os.getuid()}"))
            with self._changing():
                self._make_room(0)
        except OSError as error:
            raise DraftmeshError(
                f"cannot keep blocks in {directory} ({error.strerror}); "
                "choose another --kv-disk-dir"
            ) from None

    def __contains__(self, key: bytes) -> bool:
        return key in self._sizes

    def get(self, key: bytes, size_bytes: int) -> Bytes | None:
        try:
            whole = np.empty(_HEADER.size + size_bytes, np.uint8)
            with open(_file_name(key), "rb", opener=self._open) as file:
                complete = file.readinto(whole.data) == len(whole)
            data = whole[_HEADER.size :]
            if complete and whole[: _HEADER.size].tobytes() == _header(key, data):
                return data
            reason = "it is damaged, or of another version"
        except OSError as error:
            reason = str(error.strerror)
        if key in self:  # else it was evicted meanwhile
            self._warn("a block in %s is computed again: %s", reason)
            with suppress(OSError):
                self._remove(key)
        return None

    def put(self, key: bytes, data: Bytes) -> bool:
        if (size := _on_disk(_HEADER.size + len(data))) > self._capacity:
            self._warn("a block was not saved in %s: %s", "it is larger than --kv-disk-bytes")
            return False
        try:
            with self._changing():
                self._make_room(size)
                self._write(key, data)
        except OSError as error:
            self._warn("cannot write a block in %s: %s", error.strerror)
            return False
        with self._lock:
            self.used_bytes += size - self._sizes.get(key, 0)
            self._sizes[key] = size
        return self.touch(key)

    def touch(self, key: bytes) -> bool:
        try:
            with self._lock:
                self._sizes.move_to_end(key)
            now = time.time_ns()  # the kernel's own stamps are too coarse to keep the order
            os.utime(_file_name(key), ns=(now, now), dir_fd=self._fd)
        except (KeyError, OSError):
            return False
        return True

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """First makes up for whatever others have done to the folder since our last change."""
        _make_private(self.folder.parent)
        if not (self.folder.exists() and os.path.samestat(self.folder.lstat(), os.fstat(self._fd))):
            self.folder, fd = _claim(self.folder.parent)
            os.dup2(fd, self._fd, inheritable=False)  # readers may be using that number
            os.close(fd)
            self._changed_ns = None
        _make_private(self.folder)
        if os.fstat(self._fd).st_mtime_ns != self._changed_ns:
            self._scan()
        try:
            yield
        finally:
            self._changed_ns = os.fstat(self._fd).st_mtime_ns

    def _scan(self) -> None:
        self._unlink(_PARTIAL)
        found = [
            (entry.stat(), bytes.fromhex(match[1]))
            for entry in os.scandir(self._fd)
            if (match := _NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False)
        ]
        found.sort(key=lambda each: each[0].st_mtime_ns)
        sizes = OrderedDict((key, _on_disk(status.st_size)) for status, key in found)
        with self._lock:
            self._sizes, self.used_bytes = sizes, sum(sizes.values())

    def _write(self, key: bytes, data: Bytes) -> None:
        while True:
            try:
                with open(_PARTIAL, "xb", opener=self._open) as file:
                    file.writelines([_header(key, data), data.data])
                return os.rename(
                    _PARTIAL, _file_name(key), src_dir_fd=self._fd, dst_dir_fd=self._fd
                )
            except OSError as error:
                self._unlink(_PARTIAL)
                # On a full disk, newer blocks take the place of older ones.
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._evict():
                    raise
                self._warn("older blocks in %s make room: %s", error.strerror)

    def _make_room(self, size: int) -> None:
        while self.used_bytes + size > self._capacity:
            self._evict()

    def _evict(self) -> bool:
        with self._lock:
            oldest = next(iter(self._sizes), None)
        if oldest is not None:
            self._remove(oldest)
        return oldest is not None

    def _remove(self, key: bytes) -> None:
        """A file that cannot be deleted still counts toward the bound."""
        self._unlink(_file_name(key))
        with self._lock:
            self.used_bytes -= self._sizes.pop(key, 0)

    def _open(self, name: str, flags: int) -> int:
        return os.open(name, flags, 0o600, dir_fd=self._fd)

    def _unlink(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._fd)

    def _warn(self, message: str, reason: object) -> None:
        if time.monotonic() > self._warned + _WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning(message, self.folder, reason)
