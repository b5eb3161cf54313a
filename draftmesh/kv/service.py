"""What a worker asks of the KV-cache service."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from draftmesh.v1.common_pb2 import Lease, Transfer
from draftmesh.v1.kvcache_pb2 import Reuse

Acquired = tuple[list[int], int]  # the blocks, none if there is no room; how many are cached


class Preparing(Exception):
    """Shared memory is still being allocated; try again next step."""


class Service(Protocol):
    """Calls apply in order, and block only if they return a result."""

    has_tiers: bool

    def lookup(self, keys: Sequence[bytes]) -> list[int]:
        """Each key's `Presence`: in the pool, in a tier, or nowhere."""

    def acquire(
        self,
        count: int,
        keys: Sequence[bytes],
        traceparent: str = "",
        wait: bool = True,
        reuse: Reuse | None = None,
    ) -> Future[Acquired]:
        """Unless it may `wait` for the host to provide new pages, it can raise Preparing."""

    def load(
        self, blocks: Sequence[int], keys: Sequence[bytes], traceparent: str = ""
    ) -> Future[int]:
        """Fills held blocks from the tiers, beside other calls. Gives how many it could."""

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
