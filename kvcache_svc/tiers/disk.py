"""A Store in a folder: a file a block, named by its key and dated by its last use.

A file is a header (magic, version, XXH3-128 of the key and the data) and then the data. Nothing is
synced, since the checksum shows what a power cut has torn.
"""

import errno
import fcntl
import itertools
import logging
import os
import re
import stat
import struct
import threading
import time
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path

import numpy as np
from xxhash import xxh3_128

from draftmesh.errors import DraftmeshError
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


def _on_disk(file_bytes: int) -> int:
    return -(-file_bytes // _PAGE_BYTES) * _PAGE_BYTES


def _claim(directory: str) -> Path:
    """The first numbered folder that no live service has. It is locked until the process ends."""
    private = Path(directory, f"draftmesh-kv-{os.getuid()}")
    private.mkdir(0o700, parents=True, exist_ok=True)
    found = private.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise OSError(errno.EPERM, f"{private.name} there is a link, or another user's")
    private.chmod(0o700)  # Kubernetes opens a volume's files to its fsGroup at each mount
    for number in itertools.count():
        (folder := private / str(number)).mkdir(0o700, exist_ok=True)
        fd = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            os.close(fd)
    return folder


class DiskStore:
    name = "disk"

    def __init__(self, directory: str, capacity_bytes: int) -> None:
        self.used_bytes = 0
        self._capacity = capacity_bytes
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()  # for those two; never held during I/O
        self._warned = -float("inf")
        try:
            self.folder = _claim(directory)
            (self.folder / _PARTIAL).unlink(missing_ok=True)
            self._scan()
        except OSError as error:
            raise DraftmeshError(
                f"cannot keep blocks in {directory} ({error.strerror}); "
                "choose another --kv-disk-dir"
            ) from None
        self._make_room(0)

    def __contains__(self, key: bytes) -> bool:
        return key in self._sizes

    def get(self, key: bytes, size_bytes: int) -> Bytes | None:
        try:
            whole = np.empty(_HEADER.size + size_bytes, np.uint8)
            with self._path(key).open("rb") as file:
                complete = file.readinto(whole.data) == len(whole)
            data = whole[_HEADER.size :]
            if complete and whole[: _HEADER.size].tobytes() == _header(key, data):
                return data
            reason = "it is damaged, or of another version"
        except OSError as error:
            reason = str(error.strerror)
        if key in self:  # else it was evicted meanwhile
            self._warn("a block in %s is computed again: %s", reason)
            self._remove(key)
        return None

    def put(self, key: bytes, data: Bytes) -> bool:
        if (size := _on_disk(_HEADER.size + len(data))) > self._capacity:
            self._warn("a block was not saved in %s: %s", "it is larger than --kv-disk-bytes")
            return False
        self._make_room(size)
        while True:
            try:
                self._write(key, data)
                break
            except OSError as error:
                self._warn("cannot write a block in %s: %s", error.strerror)
                # On a full disk, newer blocks take the place of older ones.
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._evict():
                    return False
        self._add(key, size)
        return self.touch(key)

    def touch(self, key: bytes) -> bool:
        try:
            with self._lock:
                self._sizes.move_to_end(key)
            now = time.time_ns()  # the kernel's own stamps are too coarse to keep the order
            os.utime(self._path(key), ns=(now, now))
        except KeyError:
            return False
        except OSError:
            self._remove(key)
            return False
        return True

    def _path(self, key: bytes) -> Path:
        return self.folder / f"{key.hex()}.kv"

    def _scan(self) -> None:
        found = [
            (entry.stat(), bytes.fromhex(match[1]))
            for entry in os.scandir(self.folder)
            if (match := _NAME.fullmatch(entry.name)) and entry.is_file(follow_symlinks=False)
        ]
        for status, key in sorted(found, key=lambda each: each[0].st_mtime_ns):
            self._add(key, _on_disk(status.st_size))

    def _write(self, key: bytes, data: Bytes) -> None:
        partial = self.folder / _PARTIAL
        try:
            fd = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            with os.fdopen(fd, "wb") as file:
                file.writelines([_header(key, data), data.data])
            partial.rename(self._path(key))
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        while self.used_bytes + size > self._capacity:
            self._evict()

    def _evict(self) -> bool:
        with self._lock:
            oldest = next(iter(self._sizes), None)
        if oldest is not None:
            self._remove(oldest)
        return oldest is not None

    def _add(self, key: bytes, size: int) -> None:
        with self._lock:
            self.used_bytes += size - self._sizes.get(key, 0)
            self._sizes[key] = size

    def _remove(self, key: bytes) -> None:
        with suppress(OSError):
            self._path(key).unlink()
        with self._lock:
            self.used_bytes -= self._sizes.pop(key, 0)

    def _warn(self, message: str, reason: object) -> None:
        if time.monotonic() > self._warned + _WARNING_SECONDS:
            self._warned = time.monotonic()
            log.warning(message, self.folder, reason)
