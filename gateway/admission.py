"""Who gets in at the frontends, and how long a client may keep the gateway waiting."""

import asyncio
import hmac
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from hashlib import sha256
from typing import Any, TypeVar

from draftmesh.runtime.options import GatewayOptions
from gateway.errors import SlowClient, Unauthenticated
from gateway.routing import Relay
from gateway.telemetry import OUTCOMES, Call

Result = TypeVar("Result")
Timed = Callable[[Awaitable[Any]], Awaitable[Any]]


def _digest(key: str) -> bytes:
    """So that a comparison's time does not tell a key's length either."""
    return sha256(key.encode(errors="replace")).digest()


class AdmissionControl:
    def __init__(self, options: GatewayOptions, relay: Relay) -> None:
        self.open_requests = 0
        self.needs_key = bool(options.api_key)
        self._client_seconds = options.client_timeout
        self._keys = [_digest(key) for key in options.api_key]
        self._model = options.served_model_name or options.model
        self._relay = relay

    def check_key(self, authorization: str) -> None:
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip())
        matches = sum(hmac.compare_digest(given, known) for known in self._keys)
        if self.needs_key and not (matches and scheme.lower() == "bearer"):
            OUTCOMES["unauthenticated"].inc()
            raise Unauthenticated(
                "the API key is missing or wrong; send `authorization: Bearer KEY`"
            )

    @contextmanager
    def admit(self, operation: str, headers: Mapping[str, str]) -> Iterator[Call]:
        """Holds a request's place in the queue, from before it is read to its last byte."""
        with Call(operation, self._model, headers) as call:
            self._relay.require_room(self.open_requests)
            self.open_requests += 1
            try:
                yield call
            finally:
                self.open_requests -= 1

    @asynccontextmanager
    async def waiting_for_client(self) -> AsyncIterator[Timed]:
        """Gives a wrapper for reads and writes. They share a timer, since one each is too dear."""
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
