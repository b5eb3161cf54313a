"""Counts what a request has many of, before any work is done on it, and bounds its rendering."""

import signal
from collections.abc import Callable, Sized
from typing import NoReturn

from draftmesh.runtime.limits import MAX_BAD_WORDS
from draftmesh.v1.common_pb2 import Open
from draftmesh.v1.gateway_pb2 import GenerateRequest, TokenizeRequest
from gateway.errors import InvalidRequest, OutOfTime, invalid, too_long

MAX_MESSAGES, MAX_TOOLS, MAX_TOOL_CALLS = 16_384, 1024, 16_384
MAX_ANSWERS = 2048
MAX_PREDICTED_TOKENS = 1 << 20  # for all answers together, since a drafter indexes each one's
_MAX_CHOICES, _MAX_SCHEMA_VALUES = 1 << 17, 1 << 18
_MAX_OPEN_BYTES, _MAX_REQUEST_BYTES = 8 << 20, 256 << 20
_MAX_PROMPT_LOGPROBS = 1 << 22
_MAX_RENDER_SECONDS = 0.8  # of CPU. A chat is rendered twice, and a refusal is due within 2 s.
_LEAST_SECONDS_LEFT = 1  # of CPU: more than a quick preparer has


def _at_most(field: str, items: Sized, limit: int) -> None:
    if len(items) > limit:
        raise invalid(field, f"must be {limit} at most")


def check_conversation(request: GenerateRequest | TokenizeRequest, max_characters: int) -> None:
    """`max_characters` is the limit of a prompt's text."""
    _at_most("messages", request.messages, MAX_MESSAGES)
    _at_most("tools", request.tools, MAX_TOOLS)
    if sum(len(message.tool_calls) for message in request.messages) > MAX_TOOL_CALLS:
        raise invalid("tool_calls", f"must be {MAX_TOOL_CALLS} at most, in all messages together")
    json_texts = [call.arguments for message in request.messages for call in message.tool_calls]
    json_texts += [tool.parameters for tool in request.tools]
    if sum(map(len, json_texts)) > max_characters:
        raise too_long(f"its tools and calls have over {max_characters} characters")
    schemas = "".join(tool.parameters for tool in request.tools)
    if sum(map(schemas.count, "[{,")) > _MAX_SCHEMA_VALUES:
        raise invalid("tools", f"their schemas must have {_MAX_SCHEMA_VALUES} values at most")


def check_request(request: GenerateRequest, max_characters: int) -> None:
    check_conversation(request, max_characters)
    _at_most("allowed_tools", request.allowed_tools, MAX_TOOLS)
    _at_most("bad_words", request.bad_words, MAX_BAD_WORDS)
    _at_most("choice", request.structured_output.choice, _MAX_CHOICES)
    if len(request.prompt_token_ids) > max_characters:
        raise too_long(f"it has over {max_characters} tokens")


def require_slow_preparer() -> None:
    """Call before a step that must not be repeated, as all is if a quick preparer times out."""
    if 0 < signal.getitimer(signal.ITIMER_PROF)[0] < _LEAST_SECONDS_LEFT:
        raise OutOfTime("the request takes too long to prepare")


class _Interrupted(BaseException):
    """Not an Exception, since Jinja and ChatTemplate catch those."""


def _interrupt(*_: object) -> NoReturn:
    raise _Interrupted


def render_in_time(render: Callable[[], str]) -> str:
    """A template is code, so no count bounds its time. Call this on the main thread."""
    signal.signal(signal.SIGVTALRM, _interrupt)
    try:
        try:
            # The timer repeats, since an exception is lost if it is raised in a finalizer.
            signal.setitimer(signal.ITIMER_VIRTUAL, _MAX_RENDER_SECONDS, _MAX_RENDER_SECONDS)
            return render()
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except _Interrupted:
        problem = f"the chat template takes over {_MAX_RENDER_SECONDS} s to render it"
        raise too_long(problem, "send fewer messages or tools") from None


class Totals:
    """What all of a request's answers together take, on their way to the workers and back."""

    def __init__(self) -> None:
        self._bytes = self._prompt_logprobs = 0

    def add(self, opening: Open) -> None:
        sampling, size = opening.sampling, opening.ByteSize()
        self._bytes += size * sampling.n
        pixel_bytes = sum(tile.ByteSize() for tile in opening.tiles)  # these have their own limit
        if size - pixel_bytes > _MAX_OPEN_BYTES or self._bytes > _MAX_REQUEST_BYTES:
            raise InvalidRequest(
                f"prompt, schema and other settings may take {_MAX_OPEN_BYTES >> 20} MiB an "
                f"answer, and {_MAX_REQUEST_BYTES >> 20} MiB for all n with their images; "
                "make them smaller"
            )
        if sampling.HasField("prompt_logprobs"):
            each = len(opening.prompt_token_ids) * (1 + sampling.prompt_logprobs)
            self._prompt_logprobs += each * sampling.n
        if self._prompt_logprobs > _MAX_PROMPT_LOGPROBS:
            raise invalid(
                "prompt_logprobs",
                f"all answers together may have {_MAX_PROMPT_LOGPROBS}; lower it or n",
            )
