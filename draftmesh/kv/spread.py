"""One pool whose blocks have a part on each of several hosts.

Each host's KV-cache service manages its parts as an ordinary pool, with its own ids, cache, tiers
and transfers. A block's id here packs those ids into one integer, so no table maps them.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from draftmesh.kv.service import Acquired, Service
from draftmesh.v1.common_pb2 import Lease, Transfer
from draftmesh.v1.kvcache_pb2 import Reuse

_ID_BITS = 32


def ids_on(part: int, blocks: Sequence[int]) -> list[int]:
    """The ids that the blocks have in that host's pool."""
    shift, mask = _ID_BITS * part, (1 << _ID_BITS) - 1
    return [block >> shift & mask for block in blocks]


def _packed(ids: Sequence[int]) -> int:
    return sum(each << _ID_BITS * part for part, each in enumerate(ids))


class SpreadService:
    """A Service. A block counts as cached or stored only if every host has its part."""

    def __init__(self, parts: Sequence[Service]) -> None:
        self.has_tiers = all(service.has_tiers for service in parts)
        self._parts = list(enumerate(parts))
        self._agreeing = ThreadPoolExecutor(1)
        self._loading = ThreadPoolExecutor()

    def lookup(self, keys: Sequence[bytes]) -> list[int]:
        each = (service.lookup(self._keys(part, keys)) for part, service in self._parts)
        return [min(presences) for presences in zip(*each, strict=True)]

    def acquire(
        self,
        count: int,
        keys: Sequence[bytes],
        traceparent: str = "",
        wait: bool = True,
        reuse: Reuse | None = None,
    ) -> Future[Acquired]:
        """It always waits: hosts that were ready would have to give their blocks back."""

        def ask(keys: Sequence[bytes]) -> list[Future[Acquired]]:
            return [
                s.acquire(count, self._keys(part, keys), traceparent, reuse=reuse)
                for part, s in self._parts
            ]

        def agree(asked: list[Future[Acquired]]) -> Acquired:
            ids, hits = zip(*(each.result() for each in asked), strict=True)
            if all(ids) and min(hits) == max(hits):
                return [_packed(each) for each in zip(*ids, strict=True)], hits[0]
            for part, service in self._parts:
                service.release(ids[part])
            # A block must be writable on every host or on none, so take the shortest hit.
            return agree(ask(keys[: min(hits)])) if all(ids) else ([], 0)

        return self._agreeing.submit(agree, ask(keys))

    def load(
        self, blocks: Sequence[int], keys: Sequence[bytes], traceparent: str = ""
    ) -> Future[int]:
        loads = [
            service.load(ids_on(part, blocks), self._keys(part, keys), traceparent)
            for part, service in self._parts
        ]
        return self._loading.submit(lambda: min(load.result() for load in loads))

    def publish(self, blocks: Sequence[int], keys: Sequence[bytes], start: int) -> None:
        for part, service in self._parts:
            service.publish(ids_on(part, blocks), self._keys(part, keys), start)

    def release(self, blocks: Sequence[int]) -> None:
        for part, service in self._parts:
            service.release(ids_on(part, blocks))

    def lend(self, keys: Sequence[bytes]) -> Lease:
        return Lease(parts=[service.lend(self._keys(part, keys)) for part, service in self._parts])

    def end_lease(self, lease: Lease) -> None:
        for part, service in self._parts:
            service.end_lease(lease.parts[part])

    def pull(
        self,
        lease: Lease,
        keys: Sequence[bytes],
        on_done: Callable[[Transfer], None],
        traceparent: str = "",
    ) -> Callable[[], object]:
        """Each host pulls from its counterpart. The worst outcome is the transfer's."""
        if len(lease.parts) != len(self._parts):
            on_done(Transfer(outcome="failed"))
            return lambda: None
        transfers: list[Transfer] = []
        lock = threading.Lock()

        def collect(transfer: Transfer) -> None:
            with lock:
                transfers.append(transfer)
                if len(transfers) == len(self._parts):
                    on_done(max(transfers, key=lambda t: (t.outcome != "done", t.moved_blocks)))

        cancels = [
            service.pull(lease.parts[part], self._keys(part, keys), collect, traceparent)
            for part, service in self._parts
        ]
        return lambda: [cancel() for cancel in cancels]

    def _keys(self, part: int, keys: Sequence[bytes]) -> list[bytes]:
        """They name the part too, or a host could load another's from a disk that both mount."""
        suffix = bytes([part, len(self._parts)])
        return [key + suffix for key in keys]
