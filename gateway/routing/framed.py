"""The gateway's end of a stream in frames; see `draftmesh.runtime.transport.frames`."""

import asyncio
from collections.abc import Callable
from typing import Generic, cast

from draftmesh.runtime.transport.frames import Unpacker, pack
from draftmesh.runtime.transport.inbox import Request, Response


class FramedStream(asyncio.Protocol, Generic[Request, Response]):
    """Relays from the event loop's callbacks, since waking a task would delay every round."""

    def __init__(
        self,
        parse: Callable[[bytes], Response],
        received: Callable[[Response], None],
        next_request: Callable[[], Request | None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended = self._loop.create_future()  # has the error, if `received` raised one
        self._unpacker = Unpacker(parse)
        self._received = received
        self._next_request = next_request
        self._transport: asyncio.Transport | None = None
        self._due = self._full = False

    def write_soon(self) -> None:
        """What else comes in this turn of the event loop joins the same message."""
        if not self._due:
            self._due = True
            self._loop.call_soon(self._write)

    def hang_up(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(None)

    def data_received(self, data: bytes) -> None:
        try:
            for response in self._unpacker.feed(data):
                self._received(response)
        except Exception as error:
            self.ended.set_exception(error)
            self.hang_up()

    def pause_writing(self) -> None:
        self._full = True

    def resume_writing(self) -> None:
        self._full = False
        self.write_soon()

    def _write(self) -> None:
        self._due, transport = False, self._transport
        if transport is None or transport.is_closing() or self._full:
            return
        if (request := self._next_request()) is not None:
            transport.write(pack(request))
