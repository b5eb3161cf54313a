"""Who gets in at the frontends, and how long a client may keep the gateway waiting."""

import asyncio
import hmac
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from hashlib import sha256
from typing import Any, TypeVar

from draftmesh.config.options import GatewayOptions
from gateway.errors import SlowClient, Unauthenticated
from gateway.routing import Relay
from gateway.telemetry import OUTCOMES, Call
from gateway.uploads import Charge, Uploads

Result = TypeVar("Result")
Timed = Callable[[Awaitable[Any]], Awaitable[Any]]


def _digest(key: str) -> bytes:
    """Keys are compared as digests, so that the time taken does not tell their length."""
    return sha256(key.encode(errors="replace")).digest()


class AdmissionControl:
    def __init__(self, options: GatewayOptions, relay: Relay) -> None:
        self.needs_key = bool(options.api_key)
        self._client_seconds = options.client_timeout
        self._keys = [_digest(key) for key in options.api_key]
        self._model = options.served_model_name or options.model
        self._relay = relay
        self._admitted: set[Call] = set()
        self._uploads = Uploads()

    @property
    def open_requests(self) -> int:
        return len(self._admitted)

    def check_key(self, headers: Mapping[str, str]) -> int:
        """Returns which of the server's keys the request has; 0 if the server has none."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        matches = [
            number
            for digest in (_digest(key.strip()) for key in given)
            for number, known in enumerate(self._keys)
            if hmac.compare_digest(digest, known)
        ]
        if self.needs_key and not matches:
            OUTCOMES["unauthenticated"].inc()
            raise Unauthenticated(
                "the API key is missing or wrong; send `authorization: Bearer KEY`"
            )
        return matches[0] if matches else 0

    @contextmanager
    def call(self, operation: str, headers: Mapping[str, str], id_: str) -> Iterator[Call]:
        """Spans a request, from its headers to its reply's last byte."""
        with Call(operation, self._model, headers, id_) as call:
            try:
                yield call
            finally:
                self._admitted.discard(call)

    @asynccontextmanager
    async def receiving(
        self, call: Call, read: Callable[[Charge], Awaitable[bytes]]
    ) -> AsyncIterator[bytes]:
        """Reads a request, and counts its memory while the block runs.

        It gets its place in the queue only once it is whole, so stalled uploads keep no one out.
        """
        self._relay.require_room(self.open_requests)
        async with self._uploads.holding() as charge:
            async with self.waiting_for_client() as timed:
                data = await timed(read(charge))
            self._relay.require_room(self.open_requests)
            self._admitted.add(call)
            yield data

    async def read_unqueued(self, read: Callable[[Charge], Awaitable[bytes]]) -> bytes:
        """Reads a request that takes no place in the queue."""
        async with self._uploads.holding() as charge, self.waiting_for_client() as timed:
            data: bytes = await timed(read(charge))
            return data

    @asynccontextmanager
    async def waiting_for_client(self) -> AsyncIterator[Timed]:
        """Gives a wrapper for reads and writes. They share a timer, which is cheaper."""
        loop, seconds, since = asyncio.get_running_loop(), self._client_seconds, math.inf

        async def timed(transfer: Awaitable[Result]) -> Result:
            nonlocal since
            since = loop.time()
            result, since = await transfer, math.inf
            return result

        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if loop.time() >= since + seconds:
                limit.reschedule(0)
            else:
                timer = loop.call_at(min(since, loop.time()) + seconds, check)

        timer = loop.call_later(seconds, check)
        try:
            async with asyncio.timeout(None) as limit:
                yield timed
        except TimeoutError:
            problem = f"the client held up the request for {seconds:g} s (--client-timeout)"
            raise SlowClient(problem) from None
        finally:
            timer.cancel()
