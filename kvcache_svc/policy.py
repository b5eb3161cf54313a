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

    def match(self, keys: Iterable[bytes]) -> list[int]:
        return self.cached.leading(keys)

    def publish(self, block: int, key: bytes) -> None:
        """Of two blocks with one key, the first stays."""
        self.cached.setdefault(key, block)

    def use(self, blocks: Iterable[int]) -> None:
        self.idle.remove(blocks)

    def rest(self, block: int, key: bytes) -> bool:
        """Call when a block's last holder releases it. False if it duplicates a cached block."""
        kept = self.cached.setdefault(key, block)
        if kept == block or self.idle.remove([kept]):
            self.idle.append(kept, key)
        return kept == block

    def evict(self, count: int) -> list[int]:
        return self.cached.pop_all(self.idle.remove(list(islice(self.idle, count))))
