"""One pool's state: its memory, its writer, its blocks and their leases."""

import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from draftmesh.runtime.host import format_bytes
from kvcache_svc.blocks import Blocks
from kvcache_svc.leases import Leases
from kvcache_svc.memory import BlockLayout, Memory
from kvcache_svc.shared_memory import PoolFile

MAX_BLOCKS = 2**31 - 1
_HANDOVER_SECONDS = 5
_QUICK_BYTES = 16 << 20  # a host provides so many new pages in well under a step


class Pool:
    """The allocator sets `memory` and `devices`, once. Use mutable state only in `locked()`."""

    def __init__(self, file: PoolFile, size_bytes: int | None, lease_seconds: float) -> None:
        self.file, self.name = file, file.path.name
        self.size_bytes = size_bytes  # as asked for; None for auto
        self.memory: Memory[Any] | None = None
        self.devices: tuple[str, ...] = ()
        self.changed = threading.Condition()
        self.writer: int | None = None
        self.connected = False  # the writer's Attach call is open
        self.incoming: set[bytes] = set()  # keys whose blocks a transfer is writing
        self.queried = self.hits = 0  # prefix-cache lookups and hits, in blocks
        self._lease_seconds = lease_seconds
        self._preparer, self._prepared_bytes = threading.Thread(), 0
        self._divide(BlockLayout(0), Blocks(0, lambda first, count: None))

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self.changed:
            self.leases.expire()
            yield

    @property
    def allocated(self) -> Memory[Any]:
        if self.memory is None:
            raise ValueError("the pool has no memory yet")
        return self.memory

    def attach(self) -> int:
        """Returns the new writer's id."""
        if not self.file.has_writer():
            raise ValueError("lock the pool's file before attaching")
        if not self.changed.wait_for(
            lambda: not self.connected and not self.incoming, _HANDOVER_SECONDS
        ):
            raise ValueError("the pool already has a writer; give each worker a pool of its own")
        self.detach()
        self.writer, self.connected = secrets.randbits(64), True
        return self.writer

    def set_layout(self, layout: BlockLayout) -> None:
        """Divides the memory into blocks. The cache survives if the layout is unchanged."""
        memory, size = self.allocated, layout.block_bytes
        if layout.devices != self.devices:
            raise ValueError(
                f"the pool is on {', '.join(self.devices) or 'the host'}; "
                "restart the KV-cache service to move it"
            )
        if size > memory.size_bytes:
            raise ValueError(
                f"the pool has {format_bytes(memory.size_bytes)}, too little "
                f"for one block of {format_bytes(size)}; make it larger"
            )
        if layout != self.layout:
            total = min(memory.size_bytes // size, MAX_BLOCKS)
            self._divide(
                layout,
                Blocks(total, lambda first, count: memory.reserve(first * size, count * size)),
            )

    def prepare(self, count: int, keys: Sequence[bytes]) -> bool:
        """Whether to acquire these would be quick. If not, gets their pages in the background."""
        size = self.layout.block_bytes
        start = max(self._prepared_bytes, self.blocks.untouched_after(0, ()) * size)
        end = self.blocks.untouched_after(count, keys) * size
        if self._preparer.is_alive():
            return False
        if self.devices or end - start <= _QUICK_BYTES:
            return True
        self._prepared_bytes = end
        self._preparer = threading.Thread(
            target=self.file.preallocate, args=(end, start), daemon=True
        )
        self._preparer.start()
        return False

    def detach(self) -> None:
        """Only for a writer that has lost the file's lock: a frozen one may wake and write."""
        self.blocks.drop(self.writer)
        self.writer = None

    def _divide(self, layout: BlockLayout, blocks: Blocks) -> None:
        self.layout, self.blocks = layout, blocks
        self.leases = Leases(blocks, self._lease_seconds, time.monotonic)
