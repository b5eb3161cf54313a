"""Bounds the memory of bodies in transit: being received, waiting to be parsed, or unread."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from gateway.errors import Overloaded
from gateway.tenants import EVERYONE

MAX_BYTES = 256 << 20
Charge = Callable[[int], None]  # notes that an upload holds this many more bytes


class Uploads:
    """Past the limit, the tenant that holds the most loses its largest. Small ones get through."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        # By tenant, and by the timeout that can interrupt each.
        self._sizes = defaultdict[str, Counter[asyncio.Timeout]](Counter)
        self._total = 0

    @asynccontextmanager
    async def holding(self, tenant: str = EVERYONE) -> AsyncIterator[Charge]:
        """Raises Overloaded, wherever the block is waiting, if its upload is dropped."""
        sizes = self._sizes[tenant]

        def charge(size: int) -> None:
            if upload in sizes:
                sizes[upload] += size
                self._total += size
            while self._total > self._max_bytes:
                heaviest = max(self._sizes.values(), key=Counter.total)
                [(largest, _)] = heaviest.most_common(1)
                self._total -= heaviest.pop(largest)
                largest.reschedule(0)

        try:
            async with asyncio.timeout(None) as upload:
                sizes[upload] = 0
                try:
                    yield charge
                finally:
                    self._total -= sizes.pop(upload, 0)
        except TimeoutError:
            raise Overloaded("too many large requests are in transit; try again") from None
