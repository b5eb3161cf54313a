"""Who gets in at the frontends, and how long a client may keep the gateway waiting."""

import asyncio
import gc
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import TypeVar

from draftmesh.config.options import GatewayOptions
from gateway.errors import Overloaded, slow_client
from gateway.model_table import ModelTable, ServedModel
from gateway.routing import Relay
from gateway.telemetry import Call
from gateway.tenants import Tenants
from gateway.uploads import Charge, Uploads

Result = TypeVar("Result")
_MAX_KEPT_BYTES = 256 << 20  # by a model's running requests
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


class _Queue:
    """What the open calls hold of one model, so that its load keeps no one from another."""

    def __init__(self, relay: Relay, tenants: int) -> None:
        self.relay = relay
        self.requests = _Shares(tenants)
        self.answers = _Shares(tenants)
        self.kept_bytes = _Shares(tenants)

    def has_room(self, tenant: str) -> bool:
        return self.relay.has_room(self.requests.load(tenant))

    def release(self, call: Call) -> int:
        """Returns the bytes that the call kept."""
        self.requests.release(call)
        self.answers.release(call)
        return self.kept_bytes.release(call)


def _queue_full() -> Overloaded:
    return Overloaded("the queue is full (--max-num-queued-seqs); try again in a second")


class AdmissionControl:
    def __init__(self, options: GatewayOptions, table: ModelTable) -> None:
        keys = options.api_key and options.api_key + options.admin_key  # a trainer has one for all
        self.tenants = Tenants(keys, options.share_cache_between_keys)
        self.uploads = Uploads()
        self.client_seconds = options.client_timeout
        self._default_model = table.default.name
        self._queues = {model: _Queue(model.relay, self.tenants.count) for model in table}
        self._places: dict[Call, list[_Queue]] = {}  # the queues in which each has a place
        self._garbage_bytes = 0

    @property
    def open_requests(self) -> int:
        return len(self._places)

    @contextmanager
    def call(self, operation: str, headers: Mapping[str, str], id_: str) -> Iterator[Call]:
        """Spans a request, from its headers to its reply's last byte."""
        tenant = self.tenants.identify(headers)
        with Call(operation, self._default_model, headers, id_, tenant) as call:
            try:
                yield call
            finally:
                self._discard(sum(queue.release(call) for queue in self._places.pop(call, ())))

    @asynccontextmanager
    async def receiving(
        self, call: Call, read: Callable[[Charge], Awaitable[bytes]]
    ) -> AsyncIterator[bytes]:
        """Reads a request, and counts its memory while the block runs.

        It gets its place in the queue only once it is whole, so stalled uploads keep no one out.
        Until it has been parsed, it has one with every model that has room.
        """
        self._queues_with_room(call.tenant)
        async with self.uploads.holding(call.tenant) as charge:
            data = await self.wait_for_client(read(charge))
            self._discard(len(data))
            self._places[call] = self._queues_with_room(call.tenant)
            for queue in self._places[call]:
                queue.requests.add(call, 1)
            yield data

    def start(self, call: Call, model: ServedModel, answers: int, kept_bytes: int) -> None:
        """Lets a prepared request run, if its model has room for it in the queue and in memory."""
        call.set_model(model.name)
        queue, relay = self._queues[model], model.relay
        if queue not in self._places[call]:
            raise _queue_full()
        for other in self._places[call]:
            if other is not queue:
                other.release(call)
        if not relay.has_room(min(relay.load, queue.answers.load(call.tenant))):
            raise _queue_full()
        if kept_bytes > _SMALL_BYTES and queue.kept_bytes.load(call.tenant) >= _MAX_KEPT_BYTES:
            raise Overloaded("too many large requests are running; try again")
        queue.answers.add(call, answers)
        queue.kept_bytes.add(call, kept_bytes)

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

    def _queues_with_room(self, tenant: str) -> list[_Queue]:
        if queues := [queue for queue in self._queues.values() if queue.has_room(tenant)]:
            return queues
        raise _queue_full()

    def _discard(self, size: int) -> None:
        """A traceback can keep a request in a cycle, and Python collects by count, not by size."""
        self._garbage_bytes += size
        if self._garbage_bytes > _MAX_GARBAGE_BYTES:
            self._garbage_bytes = 0
            asyncio.get_running_loop().call_soon(gc.collect)
