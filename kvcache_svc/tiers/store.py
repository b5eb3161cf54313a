from typing import Protocol

from kvcache_svc.memory import Bytes


class Store(Protocol):
    """A bounded map from keys to blocks, which may lose any of them.

    It never raises, and never gives other bytes than were put under that key. One thread puts and
    touches, and any may read.
    """

    name: str  # for metrics
    used_bytes: int

    def __contains__(self, key: bytes) -> bool:
        """Admission waits for this, so it must do no I/O. It may be wrong either way."""

    def get(self, key: bytes, size_bytes: int) -> Bytes | None: ...

    def put(self, key: bytes, data: Bytes) -> bool:
        """False if it could not be kept. The store may go on using `data`."""

    def touch(self, key: bytes) -> bool:
        """Makes a block the last to be evicted. False if it is not here."""
