"""What this host, or the container on it, lets a process use."""

import ctypes
import math
import os
import platform
import resource
import shutil
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from draftmesh.errors import DraftmeshError

_CGROUP = Path("/sys/fs/cgroup")
_MANY_FILES = 65_536
MAX_SOCKET_PATH_BYTES = 107 if sys.platform == "linux" else 103


def _numbers(*files: Path) -> list[int]:
    """The integers in some cgroup files; none where one is missing or says "max"."""
    try:
        return [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []


def cores(cgroup: Path = _CGROUP) -> int:
    """Physical cores, within the affinity mask and the cgroup's quota (v2 or v1)."""
    count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform == "linux":
        count = min(count, len(os.sched_getaffinity(0)))
    quota = _numbers(cgroup / "cpu.max") or _numbers(
        cgroup / "cpu/cpu.cfs_quota_us", cgroup / "cpu/cpu.cfs_period_us"
    )
    if quota and quota[0] > 0:
        count = min(count, math.ceil(quota[0] / quota[1]))
    return count


def free_memory_bytes(cgroup: Path = _CGROUP, taken_bytes: int = 0) -> int:
    """`taken_bytes` are in use, and count as free."""
    # A cgroup's usage counts its page cache, which can be reclaimed, so only its limit is used.
    limit = _numbers(cgroup / "memory.max") or _numbers(cgroup / "memory/memory.limit_in_bytes")
    return min([int(psutil.virtual_memory().available) + taken_bytes, *limit])


def allow_many_files() -> None:
    """The usual soft limit, 1,024, is less than a full queue's connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS has a lower limit than it says
        wanted = _MANY_FILES if hard == resource.RLIM_INFINITY else min(hard, _MANY_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def keep_freed_memory(largest_bytes: int = 8 << 20) -> None:
    """Stops glibc from returning buffers up to this size, only to fault their pages in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8  # from malloc.h
        for setting, value in (
            (trim_threshold, 4 * largest_bytes),
            (mmap_threshold, largest_bytes),
            (arena_max, 4),
        ):
            ctypes.CDLL(None).mallopt(setting, value)


def return_freed_memory() -> None:
    """glibc keeps freed buffers that lie among live ones, however large they are."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def default_shm_dir() -> str:
    return "/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir()


def free_shm_bytes(directory: str) -> int:
    if not os.access(directory, os.W_OK) or not Path(directory).is_dir():
        raise DraftmeshError(f"{directory} is not a writable folder; choose another with --shm-dir")
    return shutil.disk_usage(directory).free


def require_shm(directory: str, size_bytes: int) -> None:
    free = free_shm_bytes(directory)
    if size_bytes > free:
        raise DraftmeshError(
            f"the KV cache needs {format_bytes(size_bytes)} of shared memory and {directory} has "
            f"{format_bytes(free)}; enlarge it (docker run --shm-size), or lower "
            "--kv-cache-memory-bytes"
        )


def cannot_listen(address: str) -> DraftmeshError:
    return DraftmeshError(
        f"cannot listen on {address}: it is in use or not this host's; choose another address"
    )


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address[:2], family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise DraftmeshError(
            f"cannot listen on {host}, port {port} ({reason}); choose another {flag} or --host"
        ) from None


def address_towards(master: str) -> str:
    """This host's address on the route to --master-addr."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # sends nothing
            return str(probe.getsockname()[0])
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DraftmeshError(f"cannot reach --master-addr {master} ({reason})") from None


def own_address(master: str) -> str:
    """The address of --master-addr, which must be this host's."""
    try:
        with listen(master, 0, "") as probe:
            return str(probe.getsockname()[0])
    except DraftmeshError:
        raise DraftmeshError(
            f"--master-addr {master} is not this host, as it must be for --node-rank 0"
        ) from None


def interface_of(address: str) -> str:
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise DraftmeshError(f"no network interface has {address}; give another --master-addr")


def format_bytes(count: int) -> str:
    for unit, name in ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} bytes"
