"""Who gets in at the frontends, and how long a client may keep the gateway waiting."""

import asyncio
import gc
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

from draftmesh.config.options import GatewayOptions
from gateway.errors import Overloaded, slow_client
from gateway.routing import Relay
from gateway.telemetry import Call
from gateway.tenants import Tenants
from gateway.uploads import Charge, Uploads

Result = TypeVar("Result")
_MAX_KEPT_BYTES = 256 << 20  # by all running requests
_SMALL_BYTES = 128 << 10  # a request that keeps less is bounded by the queue alone
_MAX_GARBAGE_BYTES = 32 << 20


class _Shares:
    """How much of something the open calls hold."""

    def __init__(self, tenants: int) -> None:
        self.total = 0
        self._tenants = tenants
        self._by_call = Counter[Call]()
        self._by_tenant = Counter[str]()

    def load(self, tenant: str) -> int:
        """Stays below a limit while the total does, or the tenant is below its equal share.

        So one tenant can use the whole limit, and all together about twice as much.
        """
        return min(self.total, self._by_tenant[tenant] * self._tenants)

    def add(self, call: Call, amount: int) -> None:
        self.total += amount
        self._by_call[call] += amount
        self._by_tenant[call.tenant] += amount

    def release(self, call: Call) -> int:
        amount = self._by_call.pop(call, 0)
        self.total -= amount
        self._by_tenant[call.tenant] -= amount
        return amount


class AdmissionControl:
    def __init__(self, options: GatewayOptions, relay: Relay) -> None:
        self.tenants = Tenants(options.api_key, options.share_cache_between_keys)
        self.uploads = Uploads()
        self.client_seconds = options.client_timeout
        self._model = options.served_model_name or options.model
        self._relay = relay
        self._requests = _Shares(self.tenants.count)
        self._answers = _Shares(self.tenants.count)
        self._kept_bytes = _Shares(self.tenants.count)
        self._garbage_bytes = 0

    @property
    def open_requests(self) -> int:
        return self._requests.total

    @contextmanager
    def call(self, operation: str, headers: Mapping[str, str], id_: str) -> Iterator[Call]:
        """Spans a request, from its headers to its reply's last byte."""
        with Call(operation, self._model, headers, id_, self.tenants.identify(headers)) as call:
            try:
                yield call
            finally:
                self._requests.release(call)
                self._answers.release(call)
                self._discard(self._kept_bytes.release(call))

    @asynccontextmanager
    async def receiving(
        self, call: Call, read: Callable[[Charge], Awaitable[bytes]]
    ) -> AsyncIterator[bytes]:
        """Reads a request, and counts its memory while the block runs.

        It gets its place in the queue only once it is whole, so stalled uploads keep no one out.
        """
        self._relay.require_room(self._requests.load(call.tenant))
        async with self.uploads.holding(call.tenant) as charge:
            data = await self.wait_for_client(read(charge))
            self._discard(len(data))
            self._relay.require_room(self._requests.load(call.tenant))
            self._requests.add(call, 1)
            yield data

    def start(self, call: Call, answers: int, kept_bytes: int) -> None:
        """Lets a prepared request run, if there is room for it in the queue and in memory."""
        self._relay.require_room(min(self._relay.load, self._answers.load(call.tenant)))
        if kept_bytes > _SMALL_BYTES and self._kept_bytes.load(call.tenant) >= _MAX_KEPT_BYTES:
            raise Overloaded("too many large requests are running; try again")
        self._answers.add(call, answers)
        self._kept_bytes.add(call, kept_bytes)

    async def transfer(self, tenant: str, move: Callable[[Charge], Awaitable[Result]]) -> Result:
        """Reads or writes a body in bounded time and memory. It takes no place in the queue."""
        async with self.uploads.holding(tenant) as charge:
            return await self.wait_for_client(move(charge))

    async def wait_for_client(self, transfer: Awaitable[Result]) -> Result:
        try:
            async with asyncio.timeout(self.client_seconds):
                return await transfer
        except TimeoutError:
            raise slow_client(self.client_seconds) from None

    def _discard(self, size: int) -> None:
        """A traceback can keep a request in a cycle, and Python collects by count, not by size."""
        self._garbage_bytes += size
        if self._garbage_bytes > _MAX_GARBAGE_BYTES:
            self._garbage_bytes = 0
            asyncio.get_running_loop().call_soon(gc.collect)
