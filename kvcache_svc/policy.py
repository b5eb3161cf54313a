from collections.abc import Iterable
from itertools import islice

from kvcache_svc.tables import Index, Line


class ReusePolicy:
    """The prefix cache's index and eviction order: the least recently used leaf goes first.

    A sequence holds a whole prefix and releases it last block first, so an idle block always
    precedes its parent in the LRU list, and no radix tree is needed.
    """

    def __init__(self) -> None:
        self.cached = Index()
        self.idle = Line()  # cached, and held by no one
        self.twins: dict[bytes, set[int]] = {}  # held blocks whose key leads to another block

    def match(self, keys: Iterable[bytes]) -> list[int]:
        return self.cached.leading(keys)

    def publish(self, block: int, key: bytes) -> None:
        """Of two blocks with one key, the first stays. The other takes over if that is evicted."""
        if self.cached.setdefault(key, block) != block:
            self.twins.setdefault(key, set()).add(block)

    def use(self, blocks: Iterable[int]) -> None:
        self.idle.remove(blocks)

    def release(self, block: int, key: bytes) -> bool:
        """Call when a block's last holder releases it. False if it duplicates a cached block."""
        if (kept := self.cached[key]) != block:
            self._forget_twin(block, key)
        if kept == block or self.idle.remove([kept]):
            self.idle.append(kept, key)
        return kept == block

    def evict(self, count: int) -> list[int]:
        keys = self.idle.remove(list(islice(self.idle, count)))
        blocks = self.cached.pop_all(keys)
        for key in filter(self.twins.__contains__, keys):
            self._forget_twin(self.cached.setdefault(key, min(self.twins[key])), key)
        return blocks

    def _forget_twin(self, block: int, key: bytes) -> None:
        self.twins[key].remove(block)
        if not self.twins[key]:
            del self.twins[key]
