"""Splits an answer into reasoning, text and tool calls, the same however it arrives in pieces."""

import re
from abc import ABC, abstractmethod

from draftmesh.v1.gateway_pb2 import GenerateResponse
from gateway.chat_formats.calls import Calls
from gateway.chat_formats.cursor import SPACE, Cursor, IsSpelt, Malformed, Reading
from gateway.chat_formats.markup import Markup, Thinking

_LINE_BREAKS = re.compile("\n*")
_BETWEEN_CALLS = re.compile(f"[{SPACE},;]*")
_LOOK_BACK = 64  # characters


class Parser(ABC):
    """Whatever looks like a call but is none, or calls an unknown tool, stays text.

    A call streams as soon as its name is known. If it then turns out malformed, it is withdrawn.
    """

    def __init__(self, markup: Markup, is_spelt: IsSpelt | None = None) -> None:
        self.is_reasoning = markup.thinking is Thinking.BEGUN
        self.done = False  # the one call that was allowed is complete
        self._markup = markup
        self._cursor = Cursor(is_spelt)
        self._calls = Calls(markup.tools)
        self._at_limit = False
        self._reading = self._answer()

    @property
    def called(self) -> bool:
        """Whether there are calls, and all of them are whole."""
        return 0 < self._calls.finished == self._calls.begun

    def is_header(self, piece: str) -> bool:
        """Whether this next piece only frames a message, so that stop strings must skip it."""
        return False

    def add(self, piece: str, out: GenerateResponse) -> None:
        """Adds to `out` all that is now certain."""
        self._calls.out = out
        self._cursor.text += piece
        next(self._reading, None)

    def finish(self, piece: str, out: GenerateResponse, at_limit: bool = False) -> None:
        """A call that the token limit cuts stays unfinished, as it does in OpenAI's API."""
        self._cursor.ended, self._at_limit = True, at_limit
        self.add(piece, out)

    @abstractmethod
    def _answer(self) -> Reading[None]: ...

    def _give_up_call(self, start: int) -> bool:
        """After Malformed. True if the token limit cut the call, which then stays unfinished.

        Otherwise the call is withdrawn, and its text is read again from `start`.
        """
        is_cut = self._calls.is_open and self._at_limit
        if self._calls.is_open and not is_cut:
            self._calls.withdraw()
        self._cursor.at = len(self._cursor.text) if is_cut else start
        return is_cut

    def _put_text(self, text: str) -> None:
        self._calls.out.text += text

    def _put_reasoning(self, text: str) -> None:
        self._calls.out.reasoning += text


class ChatParser(Parser):
    """For an answer that has its reasoning between tags, and then text and calls."""

    @property
    def _openings(self) -> list[str]:
        return self._markup.calls.opening_markers if self._markup.calls else []

    def _answer(self) -> Reading[None]:
        cursor, tags = self._cursor, self._markup.tags
        markers = self._openings
        if self._markup.thinking is not Thinking.NEVER:
            if (yield from cursor.accept(tags.begin)) or self.is_reasoning:
                yield from self._reasoning()
            if tags.answer_begin and (yield from cursor.accept(tags.answer_begin)):
                markers = [*markers, tags.answer_end]
        yield from self._read_calls()
        while not self.done and (marker := (yield from cursor.until(markers, self._put_text))):
            if marker == tags.answer_end:
                yield from cursor.through(marker)
            elif not (yield from self._read_calls()):
                self._put_text((yield from cursor.through(marker)))

    def _reasoning(self) -> Reading[None]:
        cursor, end = self._cursor, self._markup.tags.end
        self.is_reasoning = True
        yield from cursor.run(_LINE_BREAKS)
        while marker := (yield from cursor.until([end, *self._openings], self._put_reasoning)):
            if marker == end:
                yield from cursor.through(end)
                self.is_reasoning = False
                yield from cursor.run(_LINE_BREAKS)
                return
            self.is_reasoning = False
            if (yield from self._sees_call_in_unclosed_reasoning()):
                return
            self.is_reasoning = True
            self._put_reasoning((yield from cursor.through(marker)))

    def _sees_call_in_unclosed_reasoning(self) -> Reading[bool]:
        """Models forget to close their reasoning before a call. But they also draft calls there,
        so only the end of the answer can tell."""
        cursor, start = self._cursor, self._cursor.at
        try:
            yield from self._read_opening()
            yield from self._read_call(Calls(self._markup.tools))
            closed = yield from cursor.until([self._markup.tags.end], lambda skipped: None)
            return not (closed or self._at_limit)
        except Malformed:
            return False
        finally:
            cursor.at = start

    def _read_calls(self) -> Reading[bool]:
        """Reads the calls that come next. If none does, it reads nothing and returns False."""
        cursor, calls, chat_format = self._cursor, self._calls, self._markup.calls
        if chat_format is None:
            return False
        start = unread = cursor.at
        try:
            yield from self._read_opening()
            while True:
                yield from self._read_call(calls)
                if not self._markup.parallel_calls:
                    self.done = True
                    return True
                yield from cursor.accept(chat_format.call_end)
                yield from cursor.run(_BETWEEN_CALLS)
                if chat_format.calls_end and (yield from cursor.accept(chat_format.calls_end)):
                    yield from cursor.skip_space()
                    return True
                unread = cursor.at
                yield from cursor.expect(chat_format.call_begin)
        except Malformed:
            return self._give_up_call(unread) or unread > start

    def _read_opening(self) -> Reading[None]:
        assert self._markup.calls
        cursor = self._cursor
        before = cursor.text[max(0, cursor.at - _LOOK_BACK) : cursor.at]
        for opening in self._markup.calls.openings_after(before):
            if (yield from cursor.accept(opening)):
                return
        raise Malformed

    def _read_call(self, calls: Calls) -> Reading[None]:
        assert self._markup.calls
        yield from self._markup.calls.read_call(self._cursor, calls)
        calls.finish()
