"""A request's metrics, top span and log line."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Mapping
from typing import Self

from draftmesh.runtime.telemetry import metrics, traces
from draftmesh.runtime.telemetry.logs import about
from gateway.answer import UsageCounter
from gateway.errors import RequestError

log = logging.getLogger(__name__)

CHAT, COMPLETION, TOKENIZE, STORE = "chat", "text_completion", "tokenize", "stored_response"
EMBEDDINGS, RERANK = "embeddings", "rerank"
_LABELS = ("gen_ai_operation_name", "gen_ai_request_model", "gen_ai_provider_name")
_FIRST_TOKEN = metrics.histogram(
    "gen_ai_server_time_to_first_token_seconds", "From a request's arrival.", *_LABELS
)
_PER_TOKEN = metrics.histogram(
    "gen_ai_server_time_per_output_token_seconds",
    "A request's mean, after its first token.",
    *_LABELS,
    buckets=metrics.SECONDS,
)
_DURATION = metrics.histogram(
    "gen_ai_server_request_duration_seconds",
    "From a request's arrival to its end.",
    *_LABELS,
    "error_type",
    buckets=[0.01 * 2**power for power in range(17)],
)
OUTCOMES = metrics.counters(
    "draftmesh_requests_total",
    "Ended requests.",
    "outcome",
    "ok cancelled invalid_argument unauthenticated resource_exhausted deadline_exceeded "
    "unavailable internal",
)
_HANDOFFS = metrics.counters(
    "draftmesh_handoffs_total",
    "Answers sent to a prefill node.",
    "outcome",
    "done failed corrupt late no_room no_prefill_node",
)
_HELP = {
    "prompt_tokens": "In requests that started.",
    "cached_tokens": "Prompt tokens that the target's cache had.",
    "generated_tokens": "In answers.",
    "steps": "Passes that gave an answer a token, summed over answers.",
    "failovers": "Times that an answer went on after its verifier was lost.",
}
# Plain numbers, since two grow with every message.
_TOTALS: dict[str, dict[tuple[str, ...], int]] = {name: {(): 0} for name in _HELP}
for _name, _help in _HELP.items():
    metrics.watch(f"draftmesh_{_name}_total", _help, [], _TOTALS[_name].copy)


def _outcome(error: BaseException | None) -> str:
    if isinstance(error, RequestError):
        return error.code.name.lower()
    if isinstance(error, asyncio.CancelledError):
        return "cancelled"
    return "internal" if error else "ok"


def request_id(headers: Mapping[str, str]) -> str:
    """The caller's, if it is plain enough for a log line and a header; otherwise a new one."""
    given = headers.get("x-request-id", "")
    return given if re.fullmatch(r"[\w.:/+@-]{1,128}", given, re.A) else secrets.token_hex(12)


class Call:
    """One request at a frontend, as a context manager."""

    def __init__(
        self, operation: str, model: str, headers: Mapping[str, str], id_: str, tenant: str
    ) -> None:
        self.id = id_
        self.tenant = tenant  # a secret, as the key is
        self.counter = UsageCounter()
        self._labels = (operation, model, "draftmesh")
        self._started = time.monotonic_ns()
        self._first_token = 0
        self._counted = dict.fromkeys(_TOTALS, 0)
        self._span, self.traceparent = traces.start_request(f"{operation} {model}", headers)

    def set_operation(self, operation: str) -> None:
        """For a frontend that knows it only once the request is parsed."""
        self._label(operation, self._labels[1])

    def set_model(self, model: str) -> None:
        """Until the request is parsed, it counts as the default model's."""
        self._label(self._labels[0], model)

    def tokenized(self, started: int) -> None:
        metrics.REQUEST_STAGES.labels("tokenize").observe((time.monotonic_ns() - started) / 1e9)
        traces.Trace(self.traceparent).span("tokenize", started)

    def progressed(self) -> None:
        counter = self.counter
        if counter.tokens and not self._first_token:
            self._first_token = time.monotonic_ns()
            _FIRST_TOKEN.labels(*self._labels).observe((self._first_token - self._started) / 1e9)
        self._count(generated_tokens=counter.tokens, steps=counter.steps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        now, outcome, counter = time.monotonic_ns(), _outcome(error), self.counter
        seconds, error_type = (now - self._started) / 1e9, outcome if error else ""
        OUTCOMES[outcome].inc()
        if self._labels[0] in (CHAT, COMPLETION, EMBEDDINGS, RERANK):
            _DURATION.labels(*self._labels, error_type).observe(seconds)
        if not error and counter.tokens > counter.answers:
            each = (now - self._first_token) / 1e9 / (counter.tokens / counter.answers - 1)
            _PER_TOKEN.labels(*self._labels).observe(each)
        for name, count in counter.routed.handoffs.outcomes.items():
            _HANDOFFS.get(name, _HANDOFFS["failed"]).inc(count)
        self._count(
            prompt_tokens=counter.prompt_tokens,
            cached_tokens=counter.routed.cached_tokens,
            failovers=counter.routed.failovers,
        )
        # An error's message may quote the request, so only its kind is kept.
        fields = {"outcome": outcome, "seconds": round(seconds, 3)} | self._counted
        level = logging.WARNING if outcome == "internal" else logging.INFO
        log.log(level, "request", extra=about(self.id, self.traceparent, **fields))
        if self._span:
            self._end_span(error_type)

    def _label(self, operation: str, model: str) -> None:
        self._labels = (operation, model, self._labels[2])
        if self._span:
            self._span.update_name(f"{operation} {model}")

    def _count(self, **totals: int) -> None:
        for name, total in totals.items():
            _TOTALS[name][()] += total - self._counted[name]
            self._counted[name] = total

    def _end_span(self, error_type: str) -> None:
        from opentelemetry.trace import StatusCode

        assert self._span
        (operation, model, provider), counter = self._labels, self.counter
        self._span.set_attributes(
            {
                "gen_ai.provider.name": provider,
                "gen_ai.operation.name": operation,
                "gen_ai.request.model": model,
                "gen_ai.request.choice.count": counter.answers,
                "gen_ai.response.finish_reasons": counter.finish_reasons,
                "gen_ai.usage.input_tokens": counter.prompt_tokens,
                "gen_ai.usage.output_tokens": counter.tokens,
                "gen_ai.usage.cache_read.input_tokens": counter.routed.cached_tokens,
                "draftmesh.request_id": self.id,
                "draftmesh.cached_tokens": counter.routed.cached_tokens,
                "draftmesh.drafted": counter.drafted.total(),
                "draftmesh.accepted": counter.accepted.total(),
                "draftmesh.steps": counter.steps,
                "draftmesh.failovers": counter.routed.failovers,
            }
        )
        if error_type:
            self._span.set_attribute("error.type", error_type)
            self._span.set_status(StatusCode.ERROR)
        self._span.end()
