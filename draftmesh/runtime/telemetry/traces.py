"""Spans. Rounds are batched, so a request's context travels in its `Open`, not in a header."""

import re
import time
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

MAX_ROUND_SPANS = 8  # for each answer in each service; one more sums the rest
_TRACEPARENT = re.compile(r"[\da-f]{2}-([\da-f]{32})-[\da-f]{16}-([\da-f]{2})", re.A)
tracer: "Tracer | None" = None  # set by `export.start`; while None, the SDK is not even imported


def trace_id(traceparent: str) -> str:
    match = _TRACEPARENT.fullmatch(traceparent)
    return match[1] if match else ""


def _context(headers: Mapping[str, str]) -> Any:
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract(headers)


def start_request(name: str, headers: Mapping[str, str]) -> tuple["Span | None", str]:
    """A request's top span, under the caller's if there is one, and its traceparent."""
    if tracer is None:
        given = headers.get("traceparent", "")
        return None, given if trace_id(given) else ""
    from opentelemetry.trace import SpanKind

    span = tracer.start_span(name, _context(headers), SpanKind.SERVER)
    ids = span.get_span_context()
    return span, f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"


class Trace:
    """One service's spans for one answer; false if none are kept. Times are `monotonic_ns()`."""

    def __init__(self, traceparent: str) -> None:
        match = tracer and _TRACEPARENT.fullmatch(traceparent)
        sampled = match and int(match[2], 16) & 1
        self._parent = _context({"traceparent": traceparent}) if sampled else None
        self._rounds = 0
        self._rest: tuple[str, int, int] | None = None  # the summed rounds' name, start and end
        self._sums: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return self._parent is not None

    def span(self, name: str, start: int, end: int | None = None, **facts: int | str) -> None:
        if tracer and self:
            offset = time.time_ns() - time.monotonic_ns()
            attributes = {f"draftmesh.{fact}": value for fact, value in facts.items()}
            span = tracer.start_span(
                name, self._parent, attributes=attributes, start_time=start + offset
            )
            span.end(end and end + offset)

    def round(self, name: str, start: int, end: int, **counts: int) -> None:
        self._rounds += 1
        if self._rounds <= MAX_ROUND_SPANS:
            self.span(name, start, end, **counts)
        elif self:
            self._rest = (name, self._rest[1] if self._rest else start, end)
            self._sums.update(counts, rounds=1, busy_ns=end - start)

    def close(self) -> None:
        if self._rest:
            name, start, end = self._rest
            self.span(name, start, end, **self._sums)
