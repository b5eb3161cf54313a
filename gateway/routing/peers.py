"""Questions to the other gateways, by way of a verifier that both use. See PeerMessage."""

import asyncio
import itertools
import random
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from draftmesh.v1.verifier_pb2 import PeerMessage
from gateway.errors import Unavailable

GATEWAY_ID = secrets.token_hex(4)  # this process's
_TRIES = 3  # with other verifiers, since a new one may not have met the other gateway yet
_TIMEOUT_SECONDS = 10
_RECONNECT_SECONDS = 1  # within which all gateways reach a verifier that has started

Send = Callable[[PeerMessage], None]  # to a verifier


class Peers:
    def __init__(self) -> None:
        self.answer: Callable[[bytes], Awaitable[bytes]] | None = None  # another's question
        self._routes: dict[Send, dict[int, asyncio.Future[PeerMessage]]] = {}  # awaited replies
        self._settled: dict[Send, float] = {}  # from when a verifier knows every gateway
        self._numbers = itertools.count()
        self._answering: set[asyncio.Task[None]] = set()

    async def ask(self, gateway_id: str, question: bytes) -> bytes | None:
        """None if no verifier knows that gateway. It may get the question more than once."""
        routes: Sequence[Send] = random.sample([*self._routes], min(_TRIES, len(self._routes)))
        unknown_to, settled = 0, self._settled.copy()
        for send in routes:
            with suppress(TimeoutError, ConnectionError):
                reply = await self._ask_through(send, gateway_id, question)
                if reply.undeliverable and (left := settled[send] - time.monotonic()) > 0:
                    await asyncio.sleep(left)
                    reply = await self._ask_through(send, gateway_id, question)
                if not reply.undeliverable:
                    return reply.body
                unknown_to += 1
        if routes and unknown_to == len(routes):
            return None
        raise Unavailable("the gateway that has that response cannot be reached; try again")

    def connected(self, send: Send) -> None:
        self._routes[send], self._settled[send] = {}, time.monotonic() + _RECONNECT_SECONDS

    def lost(self, send: Send) -> None:
        self._settled.pop(send, None)
        for reply in self._routes.pop(send, {}).values():
            if not reply.done():
                reply.set_exception(ConnectionError())

    def received(self, send: Send, message: PeerMessage) -> None:
        if not message.is_reply:
            self._answering.add(task := asyncio.create_task(self._reply(send, message)))
            task.add_done_callback(self._answering.discard)
        elif (reply := self._routes[send].get(message.number)) and not reply.done():
            reply.set_result(message)

    async def _ask_through(self, send: Send, gateway_id: str, question: bytes) -> PeerMessage:
        if (awaited := self._routes.get(send)) is None:
            raise ConnectionError
        awaited[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        send(PeerMessage(sender=GATEWAY_ID, receiver=gateway_id, number=number, body=question))
        try:
            return await asyncio.wait_for(awaited[number], _TIMEOUT_SECONDS)
        finally:
            del awaited[number]

    async def _reply(self, send: Send, question: PeerMessage) -> None:
        if self.answer:
            body = await self.answer(question.body)
            send(
                PeerMessage(
                    receiver=question.sender, number=question.number, is_reply=True, body=body
                )
            )
