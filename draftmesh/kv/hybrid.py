"""The block manager of a model with windowed groups or recurrent layers."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from itertools import count, islice

from draftmesh.kv.blocks import Service, WorkerPool
from draftmesh.kv.groups import Groups
from draftmesh.kv.hits import Hit, find_hit, keys_beside, snapshot_keys, window_key
from draftmesh.kv.table import BlockTable, Window
from draftmesh.v1.kvcache_pb2 import Reuse

_MOST_SNAPSHOT_TO_PREFIX = 8  # in blocks; a shorter prefix is not worth a snapshot's room
_LEAST_INTERVAL = 16  # blocks between a prompt's snapshots; also twice a snapshot's own
# A chat template may end a prompt with this many tokens that the next turn's lacks, as `<think>`.
_OPENING_TOKENS = 4


def worker_pool(
    service: Service, fingerprint: str, groups: Groups, on_loaded: Callable[[], None] = lambda: None
) -> WorkerPool:
    if groups.windows or groups.snapshot_blocks:
        return HybridPool(service, fingerprint, groups, on_loaded)
    return WorkerPool(service, fingerprint, groups.block_size, on_loaded)


def _shared(first: list[bytes], second: list[bytes]) -> int:
    """How many keys two chains have in common. Once they differ, they always do."""
    both = range(min(len(first), len(second)))
    return bisect_left(both, True, key=lambda index: first[index] != second[index])


class HybridPool(WorkerPool):
    """All groups draw on the one pool. Boundaries count blocks, and positions count tokens.

    A snapshot is taken only if there is room, and is given up before any sequence waits.
    """

    def __init__(
        self, service: Service, fingerprint: str, groups: Groups, on_loaded: Callable[[], None]
    ) -> None:
        super().__init__(service, fingerprint, groups.block_size, on_loaded)
        self._groups = groups
        self._running: dict[int, BlockTable] = {}  # by their `state`

    def lookup(self, table: BlockTable, reusable: int) -> int:
        return self._find(table, reusable).boundary * self.block_size

    def prefix_in_flight(
        self, table: BlockTable, reusable: int, computing: Iterable[BlockTable]
    ) -> bool:
        """The other sequence then takes a snapshot where the two part."""
        for other in computing:
            # A hit that is loading counts as `published`, but cannot be found yet.
            if other.load and self._share(table, reusable, other, other.published):
                return True
            if super().prefix_in_flight(table, reusable, [other]):
                theirs = self._keys_before(other, len(other.tokens))
                shared = _shared(self._keys_before(table, reusable), theirs)
                other.stops |= self._worthwhile(other, [shared])
                if shared in other.stops or not self._groups.snapshot_blocks:
                    return True
        return False

    def admit(self, table: BlockTable, reusable: int, wait: bool = True) -> bool:
        """Its windowed groups get blocks for a window and a chunk."""
        attempt = (table, self._blocks_for(len(table.tokens)))
        if attempt in self._refused:
            return False
        while True:
            hit = self._find(table, reusable)
            keys, position = hit.cached + hit.stored, hit.boundary * self.block_size
            ends = self._ends(table, position, len(table.tokens))
            total = len(keys) + sum(end - hit.boundary for end in ends)
            in_pool = len(set(hit.cached).intersection(table.keys))
            reuse = Reuse(queried_blocks=reusable // self.block_size, cached_blocks=in_pool)
            blocks, cached = self._acquire(table, total, keys, wait, reuse)
            if not blocks:
                self._refused.add(attempt)
                return False
            if cached >= len(hit.cached):
                break
            self._service.release(blocks)  # a transfer has evicted part of the hit meanwhile
        self._fill(table, hit.boundary, dict(zip(keys, blocks, strict=False)))
        self._extend(table, ends, blocks[len(keys) :])
        table.state = next(state for state in count() if state not in self._running)
        table.stops, self._running[table.state] = self._stops(table, hit), table
        if cached < len(keys):
            table.loading = blocks[cached : len(keys)], keys[cached:]
            self._load(table, *table.loading)
        return True

    def settle(self, table: BlockTable, wait: bool = False) -> bool:
        """A part of a hit is of no use. If a tier fails, this releases the table: admit it anew."""
        if table.load and (wait or table.load.done()):
            (blocks, keys), loaded, table.load = table.loading, table.load.result(), None
            if loaded < len(keys):
                table.uses_tiers = False
                self.release(table)
                return False
            self._service.publish(blocks, keys, 0)
        return not table.load

    def grow(self, table: BlockTable, slots: int) -> bool:
        """In a long prompt, windowed groups grow only by what the next chunk needs."""
        ends = self._ends(table, table.computed, slots)
        lacking = sum(max(0, end - has) for end, has in zip(ends, self._had(table), strict=True))
        if (blocks := self._take(table, lacking)) is None:
            return False
        self._extend(table, ends, blocks)
        return True

    def slots(self, table: BlockTable) -> int:
        """The least of any group, since they do not always grow together."""
        return min(self._had(table)) * self.block_size

    def plan_snapshots(self, table: BlockTable, reach: int) -> None:
        """An answer may end anywhere, so each of its boundaries gets one, in place of the last."""
        size = self.block_size
        for boundary in range(table.computed // size + 1, reach // size + 1):
            in_answer = boundary * size >= len(table.tokens)
            wanted = boundary in table.stops or (in_answer and self._worthwhile(table, [boundary]))
            if (
                wanted
                and boundary * size not in table.due
                and (blocks := self._take(table, self._groups.snapshot_blocks))
            ):
                table.due[boundary * size] = blocks

    def commit(self, table: BlockTable, computed: int) -> None:
        """The snapshots that were due up to there are written, and the hit's has been read."""
        super().commit(table, computed)
        spent, table.restore = table.restore, []
        for position in sorted(position for position in table.due if position <= computed):
            if table.latest:
                self._spare += table.latest[1]
            table.latest = position // self.block_size, table.due.pop(position)
            if position // self.block_size in table.stops:
                spent += self._publish_latest(table)
        # Back to the last boundary, from which a hand-off or the next turn goes on.
        for group, window in enumerate(self._groups.windows):
            first = self._groups.window_before(computed // self.block_size, window).start
            slot, blocks = table.windows[group]
            if (behind := first - slot // self.block_size) > 0:
                spent += reversed(blocks[:behind])  # so that the oldest is evicted first
                table.windows[group] = Window(first * self.block_size, blocks[behind:])
        self._release(spent)

    def trim(self, table: BlockTable) -> bool:
        """Gives up its snapshots too."""
        surplus, needed = self._give_up_snapshots(table), self._blocks_for(len(table.tokens))
        for slot, blocks in table.windows:
            kept = needed - slot // self.block_size
            surplus += blocks[kept:]
            del blocks[kept:]
        return self._release(surplus) | super().trim(table)

    def release(self, table: BlockTable) -> None:
        if table.blocks:
            del self._running[table.state]
        windowed = [block for window in table.windows for block in window.blocks]
        table.blocks = table.blocks + windowed + table.restore + self._give_up_snapshots(table)
        table.windows, table.restore = [], []
        super().release(table)

    def keep_spare(self, count: int) -> None:
        super().keep_spare(count * (1 + len(self._groups.windows)))

    def _find(self, table: BlockTable, reusable: int) -> Hit:
        chain = self._keys_before(table, reusable)
        return find_hit(self._service, chain, self._groups, table.uses_tiers)

    def _fill(self, table: BlockTable, boundary: int, by_key: dict[bytes, int]) -> None:
        """Gives the table the blocks of its hit."""
        groups, chain = self._groups, table.keys[:boundary]
        table.blocks = [by_key[key] for key in chain]
        table.computed, table.published = boundary * self.block_size, boundary
        beside = (by_key[key] for key in keys_beside(chain, boundary, groups))
        table.windows = [
            Window(needed.start * self.block_size, list(islice(beside, len(needed))))
            for needed in (groups.window_before(boundary, window) for window in groups.windows)
        ]
        table.restore = list(beside)

    def _ends(self, table: BlockTable, computed: int, slots: int) -> list[int]:
        """The boundary up to which its blocks must reach, and then each windowed group's."""
        # From the start a group holds a whole window, so that an admitted prompt can be finished.
        reaches = (max(computed, window) + self._groups.chunk for window in self._groups.windows)
        ends = [slots, *(slots if reach >= len(table.tokens) else reach for reach in reaches)]
        return [self._blocks_for(end) for end in ends]

    def _had(self, table: BlockTable) -> list[int]:
        """The boundaries up to which they reach now."""
        windowed = (slot // self.block_size + len(blocks) for slot, blocks in table.windows)
        return [len(table.blocks), *windowed]

    def _extend(self, table: BlockTable, ends: list[int], new: list[int]) -> None:
        lists, rest = [table.blocks, *(window.blocks for window in table.windows)], iter(new)
        for blocks, end, has in zip(lists, ends, self._had(table), strict=True):
            blocks.extend(islice(rest, max(0, end - has)))

    def _stops(self, table: BlockTable, hit: Hit) -> set[int]:
        """A prompt's snapshots: at intervals, where it leaves a cached one, and at its end."""
        length, size = len(table.tokens), self.block_size
        interval = max(_LEAST_INTERVAL, 2 * self._groups.snapshot_blocks)
        ends = ((length - 1) // size, (length - _OPENING_TOKENS) // size)
        stops = self._worthwhile(table, [*range(0, length // size, interval), hit.known, *ends])
        return stops | {length // size} if table.request.hand_off else stops

    def _worthwhile(self, table: BlockTable, boundaries: Iterable[int]) -> set[int]:
        if table.request.cache_nonce:
            return set()
        blocks = self._groups.snapshot_blocks
        return {each for each in boundaries if 0 < blocks <= each * _MOST_SNAPSHOT_TO_PREFIX}

    def _publish_latest(self, table: BlockTable) -> list[int]:
        """Returns its blocks, for the caller to release."""
        if not table.latest:
            return []
        (boundary, blocks), table.latest = table.latest, None
        key = self._keys.up_to(table, boundary)[boundary - 1]
        self._service.publish(blocks, snapshot_keys(key, len(blocks)), boundary)
        return blocks

    def _give_up_snapshots(self, table: BlockTable) -> list[int]:
        unwritten, table.due = [block for blocks in table.due.values() for block in blocks], {}
        return self._publish_latest(table) + unwritten

    def _return_spares(self) -> bool:
        held = [block for each in self._running.values() for block in self._give_up_snapshots(each)]
        return self._release(held) | super()._return_spares()

    def _hit_keys(self, table: BlockTable, position: int) -> list[bytes]:
        chain = self._keys_before(table, position)
        return chain + keys_beside(chain, len(chain), self._groups)

    def _publish(self, table: BlockTable) -> None:
        start = table.published
        super()._publish(table)
        if table.windows and table.published > start:
            # With a nonce nothing was published before a hand-off, and older blocks are gone.
            new = [
                (blocks[index - slot // self.block_size], window_key(table.keys[index], group))
                for group, (slot, blocks) in enumerate(table.windows)
                for index in range(max(start, slot // self.block_size), table.published)
            ]
            self._service.publish([block for block, _ in new], [key for _, key in new], start)
