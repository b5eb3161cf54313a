"""An answer as a row of blocks (reasoning, text, calls), which is how agents' APIs give it."""

from abc import abstractmethod
from collections.abc import Container, Iterable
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
    complete a malformed call's JSON and run it. Only one that cannot turn out malformed streams.
    """

    shows_cut_calls: bool  # those that were held back

    def __init__(self, streams: bool, unfailing_tools: Container[str]) -> None:
        self.streams = streams
        self._unsent: list[bytes] = []
        self._kind: Kind | None = None  # of the open block
        self._pieces: list[str] = []  # its text so far
        self._call: list[ToolCall] = []  # the open call's pieces
        self._streamed_tools = unfailing_tools if streams else ()

    @abstractmethod
    def _begin(self, kind: Kind) -> None: ...

    @abstractmethod
    def _delta(self, kind: Kind, text: str) -> None: ...

    @abstractmethod
    def _end(self, kind: Kind, text: str, cut: bool) -> None: ...

    @abstractmethod
    def _begin_call(self, call: ToolCall) -> None: ...

    @abstractmethod
    def _call_delta(self, name: str, arguments: str) -> None: ...

    @abstractmethod
    def _end_call(self, call: ToolCall, cut: bool) -> None: ...

    @abstractmethod
    def _finish(self, last: GenerateResponse) -> None: ...

    @abstractmethod
    def body(self) -> bytes:
        """The unstreamed reply, for the responses added so far."""

    def add(self, response: GenerateResponse) -> None:
        # The open call's rest comes first: it may be withdrawn, and any other output releases it.
        for piece in response.tool_calls:
            if not piece.id:
                self._add_to_call(piece)
        self._write("reasoning", response.reasoning)
        text, written = response.text, 0
        for piece in response.tool_calls:
            if piece.id:
                self._write("text", text[written : piece.text_offset])
                written = piece.text_offset
                self._release_call()
                self._add_to_call(piece)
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

    def _abandon(self) -> None:
        """Ends what is open, as cut."""
        if self._call and self._call[0].name in self._streamed_tools:
            self._release_call(cut_short=True)
        self._call = []
        self._close(cut=True)

    def _add_to_call(self, piece: ToolCall) -> None:
        self._call.append(piece)
        if (name := self._call[0].name) in self._streamed_tools:
            if piece.id:
                self._close()
                self._begin_call(piece)
            if piece.arguments:
                self._call_delta(name, piece.arguments)
            if piece.withdrawn:
                self._release_call(cut_short=True)
        elif piece.withdrawn:
            self._call = []

    def _release_call(self, cut_short: bool = False) -> None:
        if not (pieces := self._call):
            return
        self._call, arguments = [], "".join(piece.arguments for piece in pieces)
        call = ToolCall(id=pieces[0].id, name=pieces[0].name, arguments=arguments)
        cut = cut_short and not _is_json(arguments)
        if call.name not in self._streamed_tools:
            self._close()
            if cut and not self.shows_cut_calls:
                return
            self._begin_call(call)
            self._call_delta(call.name, arguments)
        self._end_call(call, cut)
