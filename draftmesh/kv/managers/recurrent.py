"""Recurrent layers. Their state is outside the pool; a hit needs a snapshot of it in blocks."""

from bisect import bisect_left
from itertools import count

from draftmesh.kv.groups import Groups
from draftmesh.kv.managers import Hit, Manager
from draftmesh.kv.service import Service
from draftmesh.kv.spares import Spares
from draftmesh.kv.table import BlockTable, Keys

_MAX_SNAPSHOT_TO_PREFIX = 8  # in blocks; a shorter prefix is not worth a snapshot's room
_MIN_INTERVAL = 16  # blocks between a prompt's snapshots; also twice a snapshot's own
# A chat template may end a prompt with this many tokens that the next turn's lacks, as `<think>`.
_OPENING_TOKENS = 4


class RecurrentManager(Manager):
    """A snapshot is taken only if there is room, and is given up before any sequence waits."""

    def __init__(self, groups: Groups, service: Service, spares: Spares, keys: Keys) -> None:
        self._block_size, self._snapshot_blocks = groups.block_size, groups.snapshot_blocks
        self._service, self._spares, self._keys = service, spares, keys
        self._running: dict[int, BlockTable] = {}  # by their `state`

    def key(self, chain_key: bytes, number: int = 0) -> bytes:
        return b"%ss%d" % (chain_key, number)

    def hit_keys(self, chain: list[bytes], boundary: int) -> list[bytes]:
        numbers = range(self._snapshot_blocks if boundary else 0)
        return [self.key(chain[boundary - 1], number) for number in numbers]

    def admit(self, table: BlockTable, hit: Hit, blocks: list[int]) -> None:
        """Plans snapshots at intervals, where the prompt leaves a cached one, and at its end."""
        table.state = next(state for state in count() if state not in self._running)
        self._running[table.state], table.restore = table, blocks
        length, size = len(table.tokens), self._block_size
        intervals = range(0, length // size, max(_MIN_INTERVAL, 2 * self._snapshot_blocks))
        ends = ((length - 1) // size, (length - _OPENING_TOKENS) // size)
        table.stops = {b for b in (*intervals, hit.matched, *ends) if self._worthwhile(table, b)}
        if table.request.hand_off:
            table.stops.add(length // size)

    def snapshot_at_fork(self, table: BlockTable, chain: list[bytes]) -> bool:
        """Plans a snapshot where another prompt's chain leaves the table's. False if none comes."""
        own = self._keys.before(table, len(table.tokens))
        # Once two chains differ, they always do.
        fork = bisect_left(range(min(len(own), len(chain))), True, key=lambda n: own[n] != chain[n])
        if self._worthwhile(table, fork):
            table.stops.add(fork)
        return fork in table.stops

    def plan_snapshots(self, table: BlockTable, end: int) -> None:
        """An answer may end anywhere, so each of its boundaries gets one, in place of the last."""
        size = self._block_size
        for boundary in range(table.computed // size + 1, end // size + 1):
            in_answer = boundary * size >= len(table.tokens)
            wanted = boundary in table.stops or (in_answer and self._worthwhile(table, boundary))
            if (
                wanted
                and boundary * size not in table.due
                and (blocks := self._spares.take(table, self._snapshot_blocks))
            ):
                table.due[boundary * size] = blocks

    def commit(self, table: BlockTable) -> list[int]:
        """By now the worker has read the hit's snapshot, and written those that were due."""
        unneeded, table.restore = table.restore, []
        for position in sorted(position for position in table.due if position <= table.computed):
            if table.latest:
                self._spares.blocks += table.latest[1]
            table.latest = position // self._block_size, table.due.pop(position)
            if position // self._block_size in table.stops:
                unneeded += self._publish_latest(table)
        return unneeded

    def trim(self, table: BlockTable) -> list[int]:
        unwritten, table.due = [block for blocks in table.due.values() for block in blocks], {}
        return self._publish_latest(table) + unwritten

    def trim_all(self) -> list[int]:
        return [block for table in self._running.values() for block in self.trim(table)]

    def release(self, table: BlockTable) -> list[int]:
        del self._running[table.state]
        unread, table.restore = table.restore, []
        return unread + self.trim(table)

    def _worthwhile(self, table: BlockTable, boundary: int) -> bool:
        long_enough = self._snapshot_blocks <= boundary * _MAX_SNAPSHOT_TO_PREFIX
        return long_enough and not table.request.cache_nonce

    def _publish_latest(self, table: BlockTable) -> list[int]:
        """Removes the table's last snapshot, and returns its blocks."""
        if not table.latest:
            return []
        (boundary, blocks), table.latest = table.latest, None
        keys = self.hit_keys(self._keys.up_to(table, boundary), boundary)
        self._service.publish(blocks, keys, boundary)
        return blocks
