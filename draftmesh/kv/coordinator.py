"""Fills, publishes and empties block tables, with a manager for each group of layers."""

from collections.abc import Callable, Iterable
from itertools import islice

from draftmesh.kv.groups import Groups
from draftmesh.kv.hits import find_hit
from draftmesh.kv.managers import Hit, Manager
from draftmesh.kv.managers.attention import FullManager, WindowManager
from draftmesh.kv.managers.recurrent import RecurrentManager
from draftmesh.kv.service import Acquired, Service
from draftmesh.kv.spares import Spares
from draftmesh.kv.table import BlockTable, Keys, Window
from draftmesh.v1.common_pb2 import Lease, Transfer
from draftmesh.v1.kvcache_pb2 import Reuse


class Coordinator:
    """Shares one pool among the groups. For one thread. `reusable` caps a prefix hit, in tokens."""

    def __init__(
        self,
        service: Service,
        fingerprint: str,
        groups: Groups,
        on_loaded: Callable[[], None] = lambda: None,
    ) -> None:
        self._service, self._groups, self._block_size = service, groups, groups.block_size
        self._on_loaded = on_loaded  # runs on any thread
        self._keys = Keys(fingerprint, groups.block_size)
        self._spares = Spares(service)
        windows = (WindowManager(groups, number) for number in range(len(groups.windows)))
        self._attention = [FullManager(groups), *windows]
        self._managers: list[Manager] = [*self._attention]
        self._recurrent = None
        if groups.snapshot_blocks:
            self._recurrent = RecurrentManager(groups, service, self._spares, self._keys)
            self._managers.append(self._recurrent)

    def set_fingerprint(self, fingerprint: str) -> None:
        """For new weights, while no sequence is open. The old ones' blocks are never hit again."""
        self._keys.block_fingerprint = fingerprint

    def lookup(self, table: BlockTable, reusable: int) -> int:
        """How many tokens are cached, in the pool or in a tier."""
        chain = self._keys.before(table, reusable)
        hit = find_hit(self._service, self._managers, chain, table.uses_tiers)
        return hit.boundary * self._block_size

    def prefix_in_flight(
        self, table: BlockTable, reusable: int, computing: Iterable[BlockTable]
    ) -> bool:
        """Whether another sequence is about to publish a prefix that this one could reuse."""
        for other in computing:
            if self._keys.match(table, reusable, other, other.published + 1) and (
                not self._recurrent
                or self._recurrent.snapshot_at_fork(other, self._keys.before(table, reusable))
            ):
                return True
        return False

    def admit(self, table: BlockTable, reusable: int, wait: bool = True) -> bool:
        """Gives an empty table blocks for all its tokens, cached as far as possible, or none.

        Compute nothing for it until `finish_load` is true. `wait` is as in `Service.acquire`.
        """
        attempt = (table, self._groups.blocks_for(len(table.tokens)))
        if attempt in self._spares.refused:
            return False
        chain = self._keys.before(table, reusable)
        hit, blocks = self._acquire_hit(table, chain, wait)
        if not blocks:
            self._spares.refused.add(attempt)
            return False
        table.computed, table.published = hit.boundary * self._block_size, hit.boundary
        table.windows = [Window(0, []) for _ in self._groups.windows]
        by_key = dict(zip(hit.cached + hit.stored, blocks, strict=False))
        for manager in self._managers:
            manager.admit(table, hit, [by_key[k] for k in manager.hit_keys(chain, hit.boundary)])
        self._extend(table, self._lacking(table, len(table.tokens)), blocks[len(by_key) :])
        if hit.stored:
            # Until the load ends, others cannot find the whole hit: see `prefix_in_flight`.
            table.published = min(len(set(hit.cached).intersection(chain)), hit.boundary - 1)
            table.loading = blocks[len(hit.cached) : len(by_key)], hit.stored
            table.load = self._service.load(*table.loading, table.request.traceparent)
            table.load.add_done_callback(lambda _: self._on_loaded())
        return True

    def finish_load(self, table: BlockTable, wait: bool = False) -> bool:
        """Publishes what the tiers have given. False while the table is still loading.

        If a block is missing, this releases the table and is false too. Admit it again, and it
        hits as much as has come.
        """
        if table.load and (wait or table.load.done()):
            (blocks, keys), loaded, table.load = table.loading, table.load.result(), None
            self._service.publish(blocks[:loaded], keys[:loaded], table.published)
            if loaded < len(keys):
                table.uses_tiers = False
                self.release(table)
                return False
            table.published = table.computed // self._block_size
        return not table.load

    def grow(self, table: BlockTable, slots: int) -> bool:
        """Extends the table to `slots` tokens, all or nothing. Waits only if spares run out."""
        if slots > table.num_slots:
            lacking = self._lacking(table, slots)
            blocks = self._spares.take(table, sum(lacking))
            if len(blocks) < sum(lacking):
                return False
            self._extend(table, lacking, blocks)
        return True

    def plan_snapshots(self, table: BlockTable, end: int) -> None:
        """Fills `table.due`, for a step that may commit up to `end` tokens."""
        if self._recurrent:
            self._recurrent.plan_snapshots(table, end)

    def commit(self, table: BlockTable, computed: int) -> None:
        """Marks the first `computed` slots as final, and publishes the full blocks among them."""
        same_block = computed // self._block_size == table.computed // self._block_size
        table.computed = computed
        if same_block and not table.restore:
            return
        if not table.request.cache_nonce:  # with a nonce, no other request can hit these blocks
            self._publish(table)
        # The pool evicts the last of these first, and a snapshot is worth more than an old window.
        managers = reversed(self._managers)
        self._release([block for manager in managers for block in manager.commit(table)])

    def trim(self, table: BlockTable) -> bool:
        """Gives back the blocks of drafts and snapshots. False if there are none."""
        surplus = [block for manager in self._managers for block in manager.trim(table)]
        self._count_slots(table)
        return self._release(surplus)

    def release(self, table: BlockTable) -> None:
        if not table.blocks:
            return
        blocks = [block for manager in self._managers for block in manager.release(table)]
        table.num_slots = table.computed = table.published = 0
        load, table.load = table.load, None
        if load:  # the service is still writing them
            load.add_done_callback(lambda _: self._release(blocks))
        else:
            self._release(blocks)

    def keep_spare(self, count: int) -> None:
        """Gets a block for each group of `count` sequences ahead of need, in the background."""
        self._spares.restock(count * len(self._attention))

    def release_spares(self) -> None:
        """Call when no step can run. Allocations that have failed are then tried again."""
        self._reclaim()
        self._spares.refused.clear()

    def lend(self, table: BlockTable) -> Lease:
        self._publish(table)
        return self._service.lend(self._hit_keys(table, table.computed))

    def end_lease(self, lease: Lease) -> None:
        self._service.end_lease(lease)
        self._spares.refused.clear()

    def pull(
        self, table: BlockTable, reusable: int, on_done: Callable[[Transfer], None]
    ) -> Callable[[], object]:
        """Copies the request's leased blocks into this pool's cache. See `Service.pull`."""

        def done(transfer: Transfer) -> None:
            self._spares.refused.clear()
            on_done(transfer)

        request, keys = table.request, self._hit_keys(table, reusable)
        return self._service.pull(request.lease, keys, done, request.traceparent)

    def _acquire_hit(
        self, table: BlockTable, chain: list[bytes], wait: bool
    ) -> tuple[Hit, list[int]]:
        """The longest hit, and the table's blocks: the hit's cached and stored, then empty ones."""
        length = len(table.tokens)
        if len(self._managers) == 1 and not self._service.has_tiers:
            # The hit is the chain's cached start, which the service finds with no lookup before.
            blocks, cached = self._acquire(table, self._groups.blocks_for(length), chain, wait)
            return Hit(cached, cached, chain[:cached], []), blocks
        while True:
            hit = find_hit(self._service, self._managers, chain, table.uses_tiers)
            computed = hit.boundary * self._block_size
            ends = (manager.wanted_end(table, computed, length) for manager in self._attention)
            count = len(hit.cached) + len(hit.stored) + sum(end - hit.boundary for end in ends)
            in_pool = len(set(hit.cached).intersection(chain))
            reuse = Reuse(queried_blocks=len(chain), cached_blocks=in_pool)
            blocks, cached = self._acquire(table, count, hit.cached, wait, reuse)
            if not blocks or cached == len(hit.cached):
                return hit, blocks
            self._service.release(blocks)  # a transfer has evicted part of the hit meanwhile

    def _acquire(
        self,
        table: BlockTable,
        count: int,
        keys: list[bytes],
        wait: bool,
        reuse: Reuse | None = None,
    ) -> Acquired:
        traceparent = table.request.traceparent
        blocks, cached = self._service.acquire(count, keys, traceparent, wait, reuse).result()
        if not blocks and self._reclaim():
            return self._service.acquire(count, keys, traceparent, reuse=reuse).result()
        return blocks, cached

    def _reclaim(self) -> bool:
        """Gives back all snapshots and spare blocks. False if there are none."""
        snapshots = self._recurrent.trim_all() if self._recurrent else []
        return self._release(snapshots) | self._spares.release()

    def _lacking(self, table: BlockTable, slots: int) -> list[int]:
        """How many more blocks each attention group needs."""
        return [
            max(0, manager.wanted_end(table, table.computed, slots) - manager.end(table))
            for manager in self._attention
        ]

    def _extend(self, table: BlockTable, counts: list[int], blocks: list[int]) -> None:
        remaining = iter(blocks)
        for manager, count in zip(self._attention, counts, strict=True):
            manager.held(table)[1].extend(islice(remaining, count))
        self._count_slots(table)

    def _count_slots(self, table: BlockTable) -> None:
        """In a long prompt the windows have the fewest, since they grow a chunk at a time."""
        table.num_slots = min(manager.end(table) for manager in self._attention) * self._block_size

    def _hit_keys(self, table: BlockTable, position: int) -> list[bytes]:
        """Every group's keys for a hit up to the last boundary before `position`."""
        chain = self._keys.before(table, position)
        return [key for manager in self._managers for key in manager.hit_keys(chain, len(chain))]

    def _publish(self, table: BlockTable) -> None:
        if (boundary := table.computed // self._block_size) > table.published:
            self._keys.up_to(table, boundary)
            keys: dict[int, bytes] = {}
            for manager in self._attention:
                keys |= manager.unpublished(table, boundary)
            self._service.publish(list(keys), list(keys.values()), table.published)
            table.published = boundary

    def _release(self, blocks: list[int]) -> bool:
        if blocks:
            self._service.release(blocks)
            self._spares.refused.clear()
        return bool(blocks)
