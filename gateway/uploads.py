"""Bounds the memory of the requests that are being received, or that wait to be parsed."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from gateway.errors import Overloaded

MAX_BYTES = 256 << 20
Charge = Callable[[int], None]  # notes that an upload holds this many more bytes


class Uploads:
    """Past the limit the largest upload is dropped, so no client can keep small ones out."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._sizes: dict[asyncio.Timeout, int] = {}  # by the timeout that can interrupt each
        self._total = 0

    @asynccontextmanager
    async def holding(self) -> AsyncIterator[Charge]:
        """Raises Overloaded, wherever the block is waiting, if its upload is dropped."""

        def charge(size: int) -> None:
            if upload in self._sizes:
                self._sizes[upload] += size
                self._total += size
            while self._total > self._max_bytes:
                largest = max(self._sizes, key=self._sizes.__getitem__)
                self._total -= self._sizes.pop(largest)
                largest.reschedule(0)

        try:
            async with asyncio.timeout(None) as upload:
                self._sizes[upload] = 0
                try:
                    yield charge
                finally:
                    self._total -= self._sizes.pop(upload, 0)
        except TimeoutError:
            raise Overloaded("too many large requests are being received; try again") from None
