"""All tenants' stored responses, on whichever gateway made them. An id names its gateway."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import Literal

import msgspec

from gateway.errors import ContextLengthExceeded
from gateway.frontends.open_responses.store import Store, Stored, gateway_of
from gateway.routing.peers import GATEWAY_ID, Peers

Action = Literal["read", "cancel", "delete"]
_MAX_NAMED_BYTES = 32 << 20  # of the responses that one request names, as for a body
_QUESTIONS_A_TENANT = 4  # at a time, which bounds the memory of the replies


@dataclass(frozen=True)
class _Question:
    scope: str
    action: Action
    ids: list[str]
    continued: str | None  # only of this one is the conversation needed


def _scope(tenant: str) -> str:
    """Stands for the tenant outside this process, which its own name must not leave."""
    return sha256(f"stored responses of {tenant}".encode()).hexdigest()


class Stores:
    def __init__(self, share_bytes: int, peers: Peers) -> None:
        self._own = defaultdict[str, Store](partial(Store, share_bytes))
        self._turns = defaultdict[str, asyncio.Semaphore](
            partial(asyncio.Semaphore, _QUESTIONS_A_TENANT)
        )
        self._peers, peers.answer = peers, self._answer_peer

    def own(self, tenant: str) -> Store:
        return self._own[_scope(tenant)]

    async def apply(self, tenant: str, action: Action, id_: str) -> Stored | None:
        """Gives the response as it is afterwards, or as it was if it is deleted."""
        return (
            await self._ask(gateway_of(id_), _Question(_scope(tenant), action, [id_], None))
        ).get(id_)

    async def look_up(
        self, tenant: str, ids: Iterable[str], continued: str | None
    ) -> dict[str, Stored]:
        """Stops at a gateway that has none of its ids, for the preparer to name the first."""
        by_gateway, found = defaultdict[str, list[str]](list), dict[str, Stored]()
        for id_ in ids:
            by_gateway[gateway_of(id_)].append(id_)
        for gateway, own in by_gateway.items():
            if not (
                more := await self._ask(gateway, _Question(_scope(tenant), "read", own, continued))
            ):
                break
            found |= more
            if sum(each.size for each in found.values()) > _MAX_NAMED_BYTES:
                limit = f"{_MAX_NAMED_BYTES >> 20} MiB"
                raise ContextLengthExceeded(
                    f"input: the stored responses that it names take over {limit}", "input"
                )
        return found

    async def _ask(self, gateway: str, question: _Question) -> dict[str, Stored]:
        if gateway in (GATEWAY_ID, ""):
            return await self._answer(question)
        async with self._turns[question.scope]:
            reply = await self._peers.ask(gateway, msgspec.msgpack.encode(question))
        return msgspec.msgpack.decode(reply, type=dict[str, Stored]) if reply else {}

    async def _answer_peer(self, question: bytes) -> bytes:
        found = await self._answer(msgspec.msgpack.decode(question, type=_Question))
        return msgspec.msgpack.encode(found)

    async def _answer(self, question: _Question) -> dict[str, Stored]:
        """Those that are missing are left out, and so are all after the one that is too many."""
        store, found, size = self._own.get(question.scope) or Store(0), {}, 0
        for id_ in question.ids:
            stored = await store.cancel(id_) if question.action == "cancel" else store.get(id_)
            if question.action == "delete":
                store.delete(id_)
            if stored:
                whole = id_ == question.continued
                found[id_] = stored if whole else replace(stored, conversation=b"")
                if (size := size + found[id_].size) > _MAX_NAMED_BYTES:
                    break
        return found
