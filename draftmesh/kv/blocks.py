"""Fills, publishes and empties block tables, and keeps a stock of spare blocks."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Protocol

from draftmesh.kv.table import BlockTable, Keys
from draftmesh.v1.common_pb2 import Lease, Transfer
from draftmesh.v1.kvcache_pb2 import Reuse

Acquired = tuple[list[int], int]  # the blocks, none if there is no room; how many are cached


class Preparing(Exception):
    """The blocks' pages are on their way."""


class Service(Protocol):
    """The KV-cache service. Calls apply in order, and block only if they return a result."""

    def lookup(self, keys: Sequence[bytes]) -> int: ...

    def acquire(
        self,
        count: int,
        keys: Sequence[bytes],
        traceparent: str = "",
        wait: bool = True,
        reuse: Reuse | None = None,
    ) -> Future[Acquired]:
        """Unless it may `wait` for the host to provide new pages, it can raise Preparing."""

    def stored(self, keys: Sequence[bytes]) -> int:
        """How many of the leading keys its tiers seem to have."""

    def probe(self, keys: Sequence[bytes]) -> Sequence[int]:
        """Each key's `Presence`."""

    def load(
        self, blocks: Sequence[int], keys: Sequence[bytes], traceparent: str = ""
    ) -> Future[int]:
        """Fills held blocks from its tiers, beside other calls. Gives how many it could."""

    def publish(self, blocks: Sequence[int], keys: Sequence[bytes], start: int) -> None: ...

    def release(self, blocks: Sequence[int]) -> None: ...

    def lend(self, keys: Sequence[bytes]) -> Lease: ...

    def end_lease(self, lease: Lease) -> None: ...

    def pull(
        self,
        lease: Lease,
        keys: Sequence[bytes],
        on_done: Callable[[Transfer], None],
        traceparent: str = "",
    ) -> Callable[[], object]:
        """Starts a transfer, and returns its cancel function. `on_done` may run on any thread."""


class WorkerPool:
    """A worker's block manager, for one thread. `reusable` caps a prefix-cache hit, in tokens."""

    def __init__(
        self,
        service: Service,
        fingerprint: str,
        block_size: int,
        on_loaded: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_loaded = on_loaded  # runs on any thread
        self.block_size = block_size
        self._service = service
        self._keys = Keys(fingerprint, block_size)
        self._spare: list[int] = []
        self._ordered: Future[Acquired] | None = None
        # Allocations that failed for lack of blocks. They are not retried until some are freed.
        self._refused: set[tuple[BlockTable, int]] = set()

    def lookup(self, table: BlockTable, reusable: int) -> int:
        """How many tokens are cached, in the pool or in a tier."""
        keys = self._keys_before(table, reusable)
        cached = self._service.lookup(keys)
        return (cached + self._service.stored(keys[cached:])) * self.block_size

    def prefix_in_flight(
        self, table: BlockTable, reusable: int, computing: Iterable[BlockTable]
    ) -> bool:
        """Whether another sequence is about to publish a block that this one could reuse."""
        return any(self._share(table, reusable, other, other.published + 1) for other in computing)

    def admit(self, table: BlockTable, reusable: int, wait: bool = True) -> bool:
        """Gives an empty table blocks for all its tokens, cached as far as possible, or none.

        Compute nothing for it until `settle` says so. `wait` is as in `Service.acquire`.
        """
        count = self._blocks_for(len(table.tokens))
        if (table, count) in self._refused:
            return False
        keys = self._keys_before(table, reusable)
        blocks, cached = self._acquire(table, count, keys, wait)
        table.blocks, table.published, table.computed = blocks, cached, cached * self.block_size
        if not blocks:
            self._refused.add((table, count))
        elif stored := self._service.stored(keys[cached:]):
            wanted = slice(cached, cached + stored)
            self._load(table, blocks[wanted], keys[wanted])
        return bool(blocks)

    def settle(self, table: BlockTable, wait: bool = False) -> bool:
        """Counts what a tier has given as computed. False while it is still loading."""
        if table.load and (wait or table.load.done()):
            loaded, table.load = table.load.result(), None
            self.commit(table, table.computed + loaded * self.block_size)
        return not table.load

    def grow(self, table: BlockTable, slots: int) -> bool:
        """Extends the table to `slots` tokens, all or nothing. Waits only if spares run out."""
        blocks = self._take(table, self._blocks_for(slots) - len(table.blocks))
        table.blocks += blocks or []
        return blocks is not None

    def slots(self, table: BlockTable) -> int:
        """How many leading slots a pass may use."""
        return len(table.blocks) * self.block_size

    def plan_snapshots(self, table: BlockTable, reach: int) -> None:
        """For recurrent layers: fills `table.due`, for a step that may commit up to `reach`."""

    def commit(self, table: BlockTable, computed: int) -> None:
        """Marks the first `computed` slots as final, and publishes the full blocks among them."""
        table.computed = computed
        if not table.request.cache_nonce:  # with a nonce, no other request can hit these blocks
            self._publish(table)

    def trim(self, table: BlockTable) -> bool:
        """Gives back the blocks that only guesses have used. False if there are none."""
        needed = self._blocks_for(len(table.tokens))
        table.blocks, surplus = table.blocks[:needed], table.blocks[needed:]
        return self._release(surplus)

    def release(self, table: BlockTable) -> None:
        blocks, load = table.blocks, table.load
        table.blocks, table.computed, table.published, table.load = [], 0, 0, None
        if load:  # the service is still writing them
            load.add_done_callback(lambda _: self._release(blocks))
        else:
            self._release(blocks)

    def keep_spare(self, count: int) -> None:
        """Gets blocks ahead of need, in the background."""
        if self._ordered and self._ordered.done():
            self._collect()
        if count > len(self._spare) and not self._ordered:
            self._ordered = self._service.acquire(count - len(self._spare), ())

    def rest(self) -> None:
        """Call when no step can run: returns the spare blocks, and forgets failed allocations."""
        self._return_spares()
        self._refused.clear()

    def lend(self, table: BlockTable) -> Lease:
        self._publish(table)
        return self._service.lend(self._hit_keys(table, table.computed))

    def end_lease(self, lease: Lease) -> None:
        self._service.end_lease(lease)
        self._refused.clear()

    def pull(
        self, table: BlockTable, reusable: int, on_done: Callable[[Transfer], None]
    ) -> Callable[[], object]:
        """Copies the request's leased blocks into this pool's cache. See `Service.pull`."""

        def done(transfer: Transfer) -> None:
            self._refused.clear()
            on_done(transfer)

        request, keys = table.request, self._hit_keys(table, reusable)
        return self._service.pull(request.lease, keys, done, request.traceparent)

    def _share(self, table: BlockTable, reusable: int, other: BlockTable, count: int) -> bool:
        """Whether the table could reuse the other's first `count` blocks."""
        return (
            count * self.block_size <= min(reusable, len(other.tokens))
            and self._keys.up_to(other, count)[count - 1]
            == self._keys.up_to(table, count)[count - 1]
        )

    def _acquire(
        self,
        table: BlockTable,
        count: int,
        keys: Sequence[bytes],
        wait: bool,
        reuse: Reuse | None = None,
    ) -> Acquired:
        traceparent = table.request.traceparent
        blocks, cached = self._service.acquire(count, keys, traceparent, wait, reuse).result()
        if not blocks and self._return_spares():
            return self._service.acquire(count, keys, traceparent, reuse=reuse).result()
        return blocks, cached

    def _take(self, table: BlockTable, count: int) -> list[int] | None:
        """Spare blocks, or None if there are too few even after asking for more."""
        if count > len(self._spare):
            self._collect()
        if count > len(self._spare) and (table, count) not in self._refused:
            self._ordered = self._service.acquire(count - len(self._spare), ())
            self._collect()
        if count > len(self._spare):
            self._refused.add((table, count))
            return None
        return [self._spare.pop() for _ in range(count)]

    def _load(self, table: BlockTable, blocks: Sequence[int], keys: Sequence[bytes]) -> None:
        table.load = self._service.load(blocks, keys, table.request.traceparent)
        table.load.add_done_callback(lambda _: self._on_loaded())

    def _hit_keys(self, table: BlockTable, position: int) -> list[bytes]:
        """Of all that a hit up to the last boundary before there needs."""
        return self._keys_before(table, position)

    def _blocks_for(self, slots: int) -> int:
        return -(-slots // self.block_size)

    def _keys_before(self, table: BlockTable, position: int) -> list[bytes]:
        count = position // self.block_size
        return self._keys.up_to(table, count)[:count]

    def _publish(self, table: BlockTable) -> None:
        new = slice(table.published, table.computed // self.block_size)
        if new.stop > new.start:
            keys = self._keys.up_to(table, new.stop)[new]
            self._service.publish(table.blocks[new], keys, new.start)
            table.published = new.stop

    def _collect(self) -> None:
        if self._ordered:
            self._spare += self._ordered.result()[0]
            self._ordered = None

    def _return_spares(self) -> bool:
        self._collect()
        spare, self._spare = self._spare, []
        if spare:
            self._service.release(spare)
        return bool(spare)

    def _release(self, blocks: list[int]) -> bool:
        if blocks:
            self._service.release(blocks)
            self._refused.clear()
        return bool(blocks)
