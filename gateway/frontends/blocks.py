"""An answer as a row of blocks (reasoning, text, calls), which is how agents' APIs give it."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Literal

from pydantic_core import from_json, to_json

from draftmesh.v1.common_pb2 import FinishReason
from draftmesh.v1.gateway_pb2 import GenerateResponse, ToolCall
from gateway.frontends.bodies import Json
from gateway.frontends.exchange import Writer

Kind = Literal["reasoning", "text"]


def named_event(name: str, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), data)


def with_raw(content: Json, name: str, value: bytes) -> bytes:
    """Serializes `content` with one more field, whose value is JSON already."""
    return b'%b,"%b":%b}' % (to_json(content)[:-1], name.encode(), value)


def _is_json(text: str) -> bool:
    try:
        from_json(text)
    except ValueError:
        return False
    return True


class BlockWriter(Writer):
    """The blocks do not depend on how the answer was cut into responses.

    A call is held back until it ends. These APIs cannot take one back, and their clients would
    complete a malformed call's JSON and run it.
    """

    def __init__(self, streams: bool) -> None:
        self.streams = streams
        self._unsent: list[bytes] = []
        self._kind: Kind | None = None  # of the open block
        self._pieces: list[str] = []  # its text so far
        self._held: list[ToolCall] = []  # the pieces of a call

    @abstractmethod
    def _begin(self, kind: Kind) -> None: ...

    @abstractmethod
    def _delta(self, kind: Kind, text: str) -> None: ...

    @abstractmethod
    def _end(self, kind: Kind, text: str, cut: bool) -> None: ...

    @abstractmethod
    def _call(self, call: ToolCall, cut: bool) -> None: ...

    @abstractmethod
    def _finish(self, last: GenerateResponse) -> None: ...

    @abstractmethod
    def body(self) -> bytes:
        """The unstreamed reply, for the responses added so far."""

    def add(self, response: GenerateResponse) -> None:
        # The held call's rest comes first: it may be withdrawn, and any other output releases it.
        for piece in response.tool_calls:
            if not piece.id:
                self._hold(piece)
        self._write("reasoning", response.reasoning)
        text, written = response.text, 0
        for piece in response.tool_calls:
            if piece.id:
                self._write("text", text[written : piece.text_offset])
                written = piece.text_offset
                self._release_call()
                self._hold(piece)
        self._write("text", text[written:])
        if response.finish_reason:
            at_limit = response.finish_reason == FinishReason.FINISH_REASON_LENGTH
            self._release_call(at_limit)
            self._close(at_limit)
            self._finish(response)

    def events(self, response: GenerateResponse) -> bytes:
        self.add(response)
        return self._take_events()

    def whole(self, responses: list[GenerateResponse]) -> Iterable[bytes]:
        for response in responses:
            self.add(response)
        yield self.body()

    def _take_events(self) -> bytes:
        events, self._unsent = self._unsent, []
        return b"".join(events)

    def _write(self, kind: Kind, text: str) -> None:
        if not text:
            return
        self._release_call()
        if kind != self._kind:
            self._close()
            self._kind = kind
            self._begin(kind)
        self._pieces.append(text)
        self._delta(kind, text)

    def _close(self, cut: bool = False) -> None:
        if self._kind:
            self._end(self._kind, "".join(self._pieces), cut)
        self._kind, self._pieces = None, []

    def _hold(self, piece: ToolCall) -> None:
        self._held.append(piece)
        if piece.withdrawn:
            self._held.clear()

    def _release_call(self, at_limit: bool = False) -> None:
        if held := self._held:
            self._held, arguments = [], "".join(piece.arguments for piece in held)
            self._close()
            call = ToolCall(id=held[0].id, name=held[0].name, arguments=arguments)
            self._call(call, cut=at_limit and not _is_json(arguments))
