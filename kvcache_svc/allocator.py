"""Allocates a pool's memory when its first worker attaches, and sizes the `auto` pools."""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass

from draftmesh.errors import DraftmeshError
from draftmesh.runtime import cuda
from draftmesh.runtime.host import format_bytes, require_shm
from kvcache_svc.device_memory import PAGE_BYTES, DeviceMemory
from kvcache_svc.memory import BlockLayout
from kvcache_svc.pool import MAX_BLOCKS, Pool

log = logging.getLogger(__name__)

AUTO_ON_HOST = "only a pool on a GPU can be sized auto; give pool {0!r} a size, as --pool {0}=2GiB"


@dataclass
class _Waiter:
    block_bytes: int
    devices: list[cuda.Device]
    gone: threading.Event
    error: str = ""


class Allocator:
    """A pool keeps its memory for good: freeing what another process has open is undefined."""

    def __init__(self, pools: Iterable[Pool], utilization: float) -> None:
        self._auto = [pool for pool in pools if pool.size_bytes is None]
        self._utilization = utilization
        self._waiting: dict[Pool, _Waiter] = {}
        self._lock = threading.Lock()

    def provide(self, pool: Pool, layout: BlockLayout, gone: threading.Event) -> None:
        """Returns once the pool has memory, or `gone` is set. Call it outside the pool's lock."""
        with self._lock:
            try:
                devices = [cuda.find_device(uuid) for uuid in layout.devices]
            except DraftmeshError as error:
                raise DraftmeshError(f"in the KV-cache service, {error}") from None
            waiter = _Waiter(layout.block_bytes, devices, gone)
            if pool.memory or gone.is_set():
                return
            if pool.size_bytes is None:
                self._join(pool, waiter)
            elif devices:
                self._allocate({pool: (devices, pool.size_bytes)})
            else:
                require_shm(str(pool.file.path.parent.parent), pool.size_bytes)
                pool.memory = pool.file.map(pool.size_bytes)
        while not (pool.memory or waiter.error or gone.wait(0.02)):
            continue
        if waiter.error:
            raise DraftmeshError(waiter.error)

    def _join(self, pool: Pool, waiter: _Waiter) -> None:
        if not waiter.devices:
            raise DraftmeshError(AUTO_ON_HOST.format(pool.name))
        # Ignore dead workers: the memory that their weights freed is needed by their replacements.
        waiting = {p: w for p, w in self._waiting.items() if not w.gone.is_set()} | {pool: waiter}
        self._waiting = waiting
        if absent := [other.name for other in self._auto if other not in waiting]:
            log.info("pool %s is sized once a worker attaches to %s", pool.name, ", ".join(absent))
            return
        self._waiting = {}
        try:
            blocks = self._blocks_for(waiting.values())
            self._allocate({p: (w.devices, blocks * w.block_bytes) for p, w in waiting.items()})
        except DraftmeshError as error:
            for each in waiting.values():
                each.error = str(error)

    def _blocks_for(self, waiters: Iterable[_Waiter]) -> int:
        """The most blocks that all their pools can have, on the device with the least room."""
        slices: dict[cuda.Device, list[int]] = defaultdict(list)
        for waiter in waiters:
            for device in waiter.devices:
                slices[device].append(waiter.block_bytes // len(waiter.devices))
        blocks = MAX_BLOCKS
        for device, sizes in slices.items():
            free, total = device.memory_bytes()
            allowed, rounding = int(total * self._utilization), len(sizes) * PAGE_BYTES
            blocks = min(blocks, (allowed - (total - free) - rounding) // sum(sizes))
            if blocks < 1:
                raise DraftmeshError(
                    f"{device.uuid} has no room for the KV cache: {format_bytes(total - free)} of "
                    f"{format_bytes(total)} is in use, --gpu-memory-utilization "
                    f"{self._utilization} allows {format_bytes(allowed)}, and one block needs "
                    f"{format_bytes(sum(sizes) + rounding)}; raise it, or use a smaller model"
                )
        return blocks

    def _allocate(self, wanted: dict[Pool, tuple[list[cuda.Device], int]]) -> None:
        """All or none."""
        with ExitStack() as undo:
            made = {pool: DeviceMemory.allocate(*what, undo) for pool, what in wanted.items()}
            undo.pop_all()
        for pool, memory in made.items():
            pool.devices = tuple(device.uuid for device in memory.devices)
            pool.memory = memory
            log.info("pool %s has %s on GPUs", pool.name, format_bytes(memory.size_bytes))
