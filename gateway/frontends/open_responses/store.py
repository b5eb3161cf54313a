"""The responses that a gateway remembers: those that are running, and the most recently used."""

import asyncio
import re
import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gateway.errors import ClientGone
from gateway.routing.peers import GATEWAY_ID

_ENTRY_BYTES = 512  # Python's own, for each response


def new_id() -> str:
    return f"resp_{GATEWAY_ID}{secrets.token_hex(16)}"


def gateway_of(id_: str) -> str:
    """Empty if no gateway could have made that id."""
    match = re.fullmatch(r"resp_([0-9a-f]{8})[0-9a-f]{32}", id_)
    return match[1] if match else ""


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so that items need no index of their own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def response_of(item: str) -> str:
    return f"resp_{item.partition('_')[2].rpartition('_')[0]}"


@dataclass(frozen=True)
class Stored:
    """It has its whole conversation, so it outlives the responses that it continues."""

    body: bytes  # the response, as JSON
    conversation: bytes  # a GenerateRequest with the messages that it answers
    cache_salt: str = ""

    @property
    def size(self) -> int:
        return len(self.body) + len(self.conversation) + len(self.cache_salt) + _ENTRY_BYTES


@dataclass(frozen=True)
class Running:
    snapshot: Callable[[], Stored]
    cancelling: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    async def cancellation(self) -> None:
        await self.cancelling.wait()
        raise ClientGone("the response was cancelled")


class Store:
    """One tenant's responses."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._running: dict[str, Running] = {}
        self._ended: OrderedDict[str, Stored] = OrderedDict()  # least recently used first

    @contextmanager
    def running(self, id_: str, snapshot: Callable[[], Stored], keep: bool) -> Iterator[Running]:
        """A response can be read and cancelled during the block, and read later if it is kept."""
        running = Running(snapshot)
        if keep:
            self._running[id_] = running
        try:
            yield running
        finally:
            if self._running.pop(id_, None):  # unless it was deleted
                self._add(id_, snapshot())
            running.ended.set()

    def get(self, id_: str) -> Stored | None:
        if running := self._running.get(id_):
            return running.snapshot()
        if id_ in self._ended:
            self._ended.move_to_end(id_)
        return self._ended.get(id_)

    async def cancel(self, id_: str) -> Stored | None:
        """A response that has ended stays as it is."""
        if running := self._running.get(id_):
            running.cancelling.set()
            await running.ended.wait()
            return running.snapshot()
        return self.get(id_)

    def delete(self, id_: str) -> bool:
        if running := self._running.pop(id_, None):
            running.cancelling.set()
        if stored := self._ended.pop(id_, None):
            self._bytes -= stored.size
        return bool(running or stored)

    def _add(self, id_: str, stored: Stored) -> None:
        if stored.size > self._max_bytes:
            return
        self._ended[id_] = stored
        self._bytes += stored.size
        while self._bytes > self._max_bytes:
            self.delete(next(iter(self._ended)))
