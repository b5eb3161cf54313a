"""A pool in a worker's own memory. It has no prefix cache, no tiers and no transfers."""

from collections.abc import Sequence
from concurrent.futures import Future

from draftmesh.kv.service import Acquired
from draftmesh.v1.kvcache_pb2 import PRESENCE_UNSPECIFIED, Reuse


class PrivateBlocks:
    """The part of `Service` that a table needs from its admission to its release."""

    has_tiers = False

    def __init__(self, total: int) -> None:
        self.free = list(reversed(range(total)))  # a stack, so that few pages are ever touched

    def lookup(self, keys: Sequence[bytes]) -> list[int]:
        return [PRESENCE_UNSPECIFIED] * len(keys)

    def acquire(
        self,
        count: int,
        keys: Sequence[bytes],
        traceparent: str = "",
        wait: bool = True,
        reuse: Reuse | None = None,
    ) -> Future[Acquired]:
        acquired: Future[Acquired] = Future()
        blocks = [self.free.pop() for _ in range(count)] if count <= len(self.free) else []
        acquired.set_result((blocks, 0))
        return acquired

    def publish(self, blocks: Sequence[int], keys: Sequence[bytes], start: int) -> None:
        pass

    def release(self, blocks: Sequence[int]) -> None:
        self.free += reversed(blocks)
