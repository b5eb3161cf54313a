"""Copies blocks between the pools and the stores.

An evicted block is overwritten at once, and a step must not wait for a disk. So blocks are saved in
the background from the time they are published, and one that is evicted sooner is lost.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import product

import numpy as np

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.telemetry import metrics
from kvcache_svc import pieces
from kvcache_svc.memory import Bytes
from kvcache_svc.pool import Pool
from kvcache_svc.tiers.store import Store

log = logging.getLogger(__name__)

_READERS = 4
_IDLE_SECONDS = 0.02
_BLOCKS = metrics.counter("draftmesh_tier_blocks_total", "Copies to and from.", "tier", "outcome")


class Copier:
    def __init__(
        self, pools: Iterable[Pool], host: Store | None, disk: Store | None, seconds: float
    ) -> None:
        """`host` is for pools on GPUs only. `seconds` limits a load, and the saving at a stop."""
        self._pools = list(pools)
        self._host, self._disk = host, disk
        self._seconds = seconds
        self._readers = ThreadPoolExecutor(_READERS)
        self._stopping = threading.Event()
        self._saver = threading.Thread(target=self._save_all, daemon=True)
        if host or disk:
            self._saver.start()

    def watch(self) -> None:
        """Registers the metrics."""
        tiers = {"host": self._host, "disk": self._disk}
        metrics.watch(
            "draftmesh_tier_bytes",
            "In use.",
            ["tier"],
            lambda: {(name,): store.used_bytes if store else 0 for name, store in tiers.items()},
        )
        for labels in product(tiers, ("saved", "unsaved", "loaded", "unreadable")):
            _BLOCKS.labels(*labels)

    def stores(self, pool: Pool) -> list[Store]:
        """The fastest first."""
        return [store for store in (self._host if pool.devices else None, self._disk) if store]

    def load(self, pool: Pool, writer: int, blocks: Sequence[int], keys: Sequence[bytes]) -> int:
        """Fills a writer's blocks, and returns how many of the leading ones it could."""
        size, loaded = pool.layout.block_bytes, 0
        for block, data in zip(blocks, self._read_ahead(pool, keys, size), strict=False):
            with pool.locked():
                if data is None or pool.writer != writer:
                    break
                pieces.write(pool.allocated, pool.allocated.spans(block, size), data)
            loaded += 1
        return loaded

    def finish(self) -> None:
        """Saves what is left, as far as time allows."""
        self._stopping.set()
        # If the saver dies, it is the thread that ends the service.
        if self._disk and threading.current_thread() is not self._saver:
            self._saver.join(self._seconds)

    def _read_ahead(self, pool: Pool, keys: Sequence[bytes], size: int) -> Iterator[Bytes | None]:
        """Other threads read into buffers of their own, so a read that hangs can be left behind."""
        deadline = time.monotonic() + self._seconds
        reads: deque[Future[Bytes | None]] = deque()
        try:
            for index in range(len(keys)):
                for key in keys[index + len(reads) : index + _READERS]:
                    reads.append(self._readers.submit(self._read, pool, key, size))
                yield reads[0].result(deadline - time.monotonic())
                reads.popleft()
        except TimeoutError:
            log.warning("loading blocks took longer than --kv-transfer-timeout")
        finally:
            for read in reads:
                read.cancel()

    def _read(self, pool: Pool, key: bytes, size: int) -> Bytes | None:
        for store in self.stores(pool):
            if key in store:
                data = store.get(key, size)
                _BLOCKS.labels(store.name, "unreadable" if data is None else "loaded").inc()
                if data is not None:
                    return data
        return None

    def _save_all(self) -> None:
        while True:
            last = self._stopping.is_set()
            if not sum(map(self._save_one, self._pools)):
                if last:
                    return
                self._stopping.wait(_IDLE_SECONDS)

    def _save_one(self, pool: Pool) -> bool:
        """False if the pool has nothing to save."""
        with pool.locked():
            ledger, size = pool.blocks, pool.layout.block_bytes
            if not (taken := ledger.unsaved.take()):
                return False
        block, key = taken
        if not (lacking := [store for store in self.stores(pool) if not store.touch(key)]):
            return True
        data, intact = np.empty(size, np.uint8), False
        with suppress(DraftmeshError):  # a failed GPU, which its worker reports
            pieces.read(pool.allocated, pool.allocated.spans(block, size), data)
            with pool.locked():
                intact = pool.blocks is ledger and ledger.unsaved.reading == block
        for store in lacking:
            saved = intact and store.put(key, data)
            _BLOCKS.labels(store.name, "saved" if saved else "unsaved").inc()
        return True
