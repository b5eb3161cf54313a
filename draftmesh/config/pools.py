"""The flags of the KV cache's pools, transfers and tiers."""

from dataclasses import dataclass
from typing import Annotated, Literal

from draftmesh.config.flags import flag
from draftmesh.config.values import Folder, Seconds, Size, byte_size, spelt
from draftmesh.runtime.host import default_shm_dir


@dataclass(frozen=True)
class PoolSize:
    name: str
    size_bytes: int | None  # None for auto


def _pool_size(text: str) -> PoolSize:
    name, _, size = text.partition("=")
    if not name.isalnum():
        raise ValueError
    return PoolSize(name, None if size == "auto" else byte_size(size))


Pool = Annotated[PoolSize, spelt("NAME=SIZE", "NAME=SIZE, such as target=2GiB", _pool_size)]
Share = Annotated[float, spelt("SHARE", "a number above 0, and 1 at most", float, gt=0, le=1)]


@dataclass(frozen=True, kw_only=True)
class PoolFlags:
    gpu_memory_utilization: Share = flag(0.9, "how full each GPU is, with pools of size auto")
    shm_dir: Folder = flag(default_shm_dir(), "where the pools' files go")
    kv_transport: Literal["auto", "ipc", "grpc"] = flag(
        "auto", "how blocks come from a prefill node; auto maps its pool if it can"
    )
    kv_transfer_timeout: Seconds = flag(
        20, "how long a prompt's blocks may take to come from a prefill node or a disk"
    )
    kv_disk_dir: Folder | None = flag(None, "keep blocks here, past their eviction and a restart")
    kv_disk_bytes: Size = flag(16 << 30, "the most to keep in --kv-disk-dir")
    kv_host_bytes: Size = flag(4 << 30, "host memory between pools on GPUs and --kv-disk-dir")
