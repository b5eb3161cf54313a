"""Who holds each block of a pool. Nothing else touches reference counts or the free list."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from kvcache_svc.policy import ReusePolicy
from kvcache_svc.unsaved import Unsaved


class Exhausted(Exception):
    pass


class Blocks:
    """A holder is the writer, a lease or a transfer. It can hold a cached block many times.

    `reserve(first, count)` backs blocks with memory before their first use, or raises Exhausted.
    """

    def __init__(self, total: int, reserve: Callable[[int, int], None]) -> None:
        self.total = total
        self.evicted = 0
        self.policy = ReusePolicy()
        self.unsaved = Unsaved()
        self._reserve = reserve
        self._untouched = 0  # this block and all after it have never been handed out
        self._empty: list[int] = []  # free and uncached; used first, so that few pages are touched
        self._references: Counter[int] = Counter()
        self._keys: dict[int, bytes] = {}  # of the held blocks that are published
        self._depths = array("l")  # a published block's index in its sequence
        self._held: dict[Hashable, Counter[int]] = defaultdict(Counter)

    @property
    def free(self) -> int:
        return self.total - len(self._references)

    def acquire(
        self, holder: Hashable, count: int, keys: Sequence[bytes] = ()
    ) -> tuple[list[int], int]:
        """Returns `count` blocks, and how many of the leading ones are cache hits for `keys`."""
        if count < len(keys):
            raise ValueError("count must be at least the number of keys")
        hits = self.policy.match(keys)
        needed = count - len(hits)
        idle_hits = len(set(hits).difference(self._references))
        if needed > self.free - idle_hits:
            raise Exhausted(f"{needed} blocks are needed and {self.free - idle_hits} are free")
        self._open_up(needed, idle_hits)

        self.policy.use(hits)
        self._keys.update(zip(hits, keys, strict=False))
        evictions = max(0, needed - len(self._empty))
        self.evicted += evictions
        blocks = hits + [self._empty.pop() for _ in range(needed - evictions)]
        blocks += self.policy.evict(evictions)
        self.unsaved.discard(blocks[len(hits) :])
        self._references.update(blocks)
        self._held[holder].update(blocks)
        return blocks, len(hits)

    def untouched_after(self, count: int, keys: Sequence[bytes]) -> int:
        """The first block that would still be unused, if `acquire` were called with these."""
        new = count - len(self.policy.match(keys)) - len(self._empty)
        return min(self.total, self._untouched + max(0, new))

    def require_writable(
        self, holder: Hashable, blocks: Sequence[int], keys: Sequence[bytes]
    ) -> None:
        held = self._held[holder]
        if not len(set(blocks)) == len(blocks) == len(keys) or not all(
            block in held and block not in self._keys for block in blocks
        ):
            raise ValueError("only held blocks can be published or loaded, once and with a key")

    def publish(
        self, holder: Hashable, blocks: Sequence[int], keys: Sequence[bytes], start: int
    ) -> None:
        self.require_writable(holder, blocks, keys)
        for depth, (block, key) in enumerate(zip(blocks, keys, strict=True), start):
            self._keys[block], self._depths[block] = key, depth
            self.policy.publish(block, key)
            self.unsaved.add(block, key)

    def release(self, holder: Hashable, blocks: Sequence[int]) -> None:
        held = self._held[holder]
        if any(held[block] < count for block, count in Counter(blocks).items()):
            raise ValueError("only held blocks can be released, each once")
        for block in reversed(blocks):
            held[block] -= 1
            if not held[block]:
                held.pop(block)
            self._references[block] -= 1
            if not self._references[block]:
                self._references.pop(block)
                key = self._keys.pop(block, None)
                if key is not None:  # so that the tiers too evict a leaf before its parent
                    self.unsaved.add(block, key)
                if key is None or not self.policy.release(block, key):
                    self._empty.append(block)

    def drop(self, holder: Hashable) -> None:
        """Releases all of a holder's blocks, deepest first."""
        self.release(holder, sorted(self._held[holder].elements(), key=self._depths.__getitem__))
        del self._held[holder]

    def audit(self) -> None:
        """Raises AssertionError unless each block is in exactly one state."""
        policy = self.policy
        states = [*self._empty, *policy.idle, *self._references]
        keys = {**policy.idle, **self._keys}
        checks = {
            "a block is lost, or in two states": sorted(states) == list(range(self._untouched)),
            "a reference has no holder": sum(self._held.values(), Counter()) == self._references,
            "an unpublished block is shared": all(
                count == 1 or block in self._keys for block, count in self._references.items()
            ),
            "a key leads to the wrong block": all(
                keys.get(block) == key for key, block in policy.cached.items()
            ),
            "a held block's key cannot be found": all(
                key in policy.cached for key in self._keys.values()
            ),
            "a twin is not held": all(
                self._keys.get(block) == key for key, its in policy.twins.items() for block in its
            ),
            "an idle block cannot be found": all(
                policy.cached.get(key) == block for block, key in policy.idle.items()
            ),
        }
        for problem, holds in checks.items():
            if not holds:
                raise AssertionError(problem)

    def _open_up(self, needed: int, idle_hits: int) -> None:
        """Adds untouched blocks to the empty ones, so that few need to be evicted."""
        count = min(needed - len(self._empty), self.total - self._untouched)
        if count <= 0:
            return
        try:
            self._reserve(self._untouched, count)
        except Exhausted:
            if needed > len(self._empty) + len(self.policy.idle) - idle_hits:
                raise
            return
        self._empty += reversed(range(self._untouched, self._untouched + count))
        self._depths.extend([0] * count)
        self._untouched += count
