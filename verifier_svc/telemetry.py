import time
from collections.abc import Callable
from functools import cache

import prometheus_client as prometheus

from draftmesh.drafting.tree import Tree
from draftmesh.runtime.telemetry import metrics
from draftmesh.v1.common_pb2 import Timings
from draftmesh.v1.verifier_pb2 import Update
from verifier_svc.scheduler import Chunk, Scheduler
from verifier_svc.sequence import Sequence

_MAX_SOURCES = 16  # caps label cardinality, since drafters choose the names
_sources: set[str] = set()
_DRAFTED = metrics.counter("draftmesh_drafted_tokens_total", "Nodes checked.", "source", "depth")
_ACCEPTED = metrics.counter("draftmesh_accepted_tokens_total", "Nodes right.", "source", "depth")
_SAVED = metrics.counter("draftmesh_draft_saved_seconds_total", "By accepted tokens.", "source")
_SPENT = metrics.counter(
    "draftmesh_draft_spent_seconds_total",
    "On waits, passes and rows, and on right guesses that it displaced.",
    "source",
)
_ROWS = metrics.histogram(
    "draftmesh_step_rows", "Tokens in a pass.", buckets=[2**power for power in range(13)]
)
LATE_DRAFTS = metrics.counter("draftmesh_late_drafts_total", "Asked for, and not there in time.")


def watch_sequences(counts: Callable[[], dict[str, int]]) -> None:
    metrics.watch(
        "draftmesh_sequences",
        "Answers, or texts to pool, on this verifier.",
        ["state"],
        lambda: {(state,): count for state, count in counts().items()},
    )


def watch(schedulers: list[Scheduler]) -> None:
    watch_sequences(
        lambda: {
            state: sum(len(getattr(each, state)) for each in schedulers)
            for state in ("waiting", "running")
        }
    )
    metrics.watch(
        "draftmesh_preemptions_total",
        "For lack of blocks.",
        [],
        lambda: {(): sum(each.preempted for each in schedulers)},
    )


class Stopwatch:
    """Shares out the time since it was made among the stages of `timings`."""

    def __init__(self) -> None:
        self.timings, self._last = Timings(), time.monotonic_ns()

    def lap(self, stage: str) -> int:
        """Adds the time since the last lap to that field, and returns the present time.

        `head_ns` is all local drafting.
        """
        before, self._last = self._last, time.monotonic_ns()
        setattr(self.timings, stage, getattr(self.timings, stage) + self._last - before)
        return self._last


def _label(source: str) -> str:
    if len(_sources) < _MAX_SOURCES:
        _sources.add(source)
    return source if source in _sources else "other"


@cache
def _drafted(label: str, depth: int) -> prometheus.Counter:
    _accepted(label, depth)  # creates the series, so that a rate of 0 shows
    return _DRAFTED.labels(label, depth)


@cache
def _saved_and_spent(label: str) -> tuple[prometheus.Counter, prometheus.Counter]:
    return _SAVED.labels(label), _SPENT.labels(label)


@cache
def _accepted(label: str, depth: int) -> prometheus.Counter:
    return _ACCEPTED.labels(label, depth)


def record_offer(name: str, tree: Tree, new: list[int], saved_ns: float, spent_ns: float) -> None:
    """Shares the gain among the nodes' sources by accepted nodes, and the cost by all."""
    sources = tree.sources or [name]
    hits = [sources[node] for node in tree.path(new)] or sources
    for source in set(sources):
        saved, spent = _saved_and_spent(_label(source))
        if saved_ns:
            saved.inc(saved_ns / 1e9 * hits.count(source) / len(hits))
        spent.inc(max(0, spent_ns) / 1e9 * sources.count(source) / len(sources))


def record_step(chunks: list[Chunk], updates: dict[Sequence, Update], start: int) -> None:
    end = time.monotonic_ns()
    _ROWS.observe(sum(chunk.rows for chunk in chunks))
    for chunk in chunks:
        sequence, tree, trace = chunk.sequence, chunk.tree, chunk.sequence.trace
        update = updates.get(sequence)
        accepted = update.accepted_sources if update and tree else ()
        for source, depth in zip(tree.sources, tree.depths(), strict=True):
            _drafted(_label(source), depth).inc()
        for depth, source in enumerate(accepted, 1):
            _accepted(_label(source), depth).inc()
        if sequence.started_ns == start:
            metrics.REQUEST_STAGES.labels("queue").observe((start - sequence.queued_ns) / 1e9)
            trace.span("queue", sequence.queued_ns, start, cached_tokens=chunk.start)
        if chunk.samples_first:
            metrics.REQUEST_STAGES.labels("prefill").observe((end - sequence.started_ns) / 1e9)
        if not trace:
            continue
        counts = {"drafted": len(tree), "accepted": len(accepted)}
        if chunk.start < sequence.opening_length or chunk.end - chunk.start > 1:
            counts |= {"position": chunk.start, "tokens": chunk.end - chunk.start}
            trace.span("prefill", start, end, **counts)
        else:
            trace.round("verify", start, end, **counts)


def record_batch(rows: int, queued_ns: list[int], start: int) -> None:
    """Of a verifier that pools. `queued_ns` is when each text came."""
    end = time.monotonic_ns()
    _ROWS.observe(rows)
    for queued in queued_ns:
        metrics.REQUEST_STAGES.labels("queue").observe((start - queued) / 1e9)
        metrics.REQUEST_STAGES.labels("prefill").observe((end - start) / 1e9)
