"""One HTTP connection: uvicorn's protocol, with limits on what a client can make it do."""

import re
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so they close it
_MAX_PIPELINED_BYTES = 1 << 20
# Parsing takes time by the line, and a body in chunks of one byte has two lines for each.
_LINES_A_TURN = re.compile(rb"(?:[^\n]*+\n){256}")


class Connection(H11Protocol):
    """h11, since httptools drops the body of a request that offers HTTP/2, as Java's do."""

    def __init__(self, header_seconds: float, **settings: Any) -> None:
        super().__init__(**settings)
        self._header_seconds = header_seconds
        self._unparsed = bytearray()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._close_if_idle(self._header_seconds)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._answering() and len(self.conn.trailing_data[0]) > _MAX_PIPELINED_BYTES:
            self.cycle.keep_alive = False  # the client sends the dropped requests again
            return
        behind = bool(self._unparsed)
        self._unparsed += data
        if behind:
            self.transport.pause_reading()
        else:
            self._parse_some()

    def handle_events(self) -> None:
        super().handle_events()
        if self._answering():
            # uvicorn stops reading at a pipelined request, and would miss that the client left.
            self.flow.resume_reading()

    def _answering(self) -> bool:
        return bool(self.cycle) and not self.cycle.more_body and not self.cycle.response_complete

    def _parse_some(self) -> None:
        if self.transport.is_closing():
            return
        lines = _LINES_A_TURN.match(self._unparsed)
        end = lines.end() if lines else len(self._unparsed)
        super().data_received(bytes(self._unparsed[:end]))
        del self._unparsed[:end]
        if self._unparsed:
            self.loop.call_soon(self._parse_some)
        elif not self.flow.read_paused and not self.transport.is_closing():
            self.transport.resume_reading()

    def _close_if_idle(self, delay: float) -> None:
        """uvicorn would wait for ever for a request's headers."""
        cycle, idle = self.cycle, self.cycle is None or self.cycle.response_complete

        def check() -> None:
            if idle and self.cycle is cycle:
                self.transport.close()
            else:
                self._close_if_idle(KEEP_ALIVE_SECONDS)

        self._timer = self.loop.call_later(delay, check)
