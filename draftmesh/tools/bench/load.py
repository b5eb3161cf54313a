"""Decides when each request is sent."""

import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

Result = TypeVar("Result")


def arrivals(count: int, rate: float | None, seed: int) -> list[float]:
    """Seconds from the start: a Poisson process, or all at once if there is no rate."""
    generator = random.Random(seed)
    gaps = [generator.expovariate(rate) if rate else 0.0 for _ in range(count - 1)]
    return list(itertools.accumulate(gaps, initial=0.0))


def drive(
    send: Callable[[int], Result], times: Sequence[float], concurrency: int
) -> Iterator[tuple[int, Result]]:
    """Calls `send(i)` at `times[i]`, or once a stream is free. Yields results as they come.

    The first failure is raised at once, and nothing more is sent.
    """
    threads = ThreadPoolExecutor(concurrency)
    ended: SimpleQueue[Future[tuple[int, Result]]] = SimpleQueue()
    started, sent, received = time.monotonic(), 0, 0
    try:
        while received < len(times):
            wait = started + times[sent] - time.monotonic() if sent < len(times) else None
            if sent - received == concurrency:
                wait = None
            if wait is not None and wait <= 0:
                threads.submit(lambda i: (i, send(i)), sent).add_done_callback(ended.put)
                sent += 1
                continue
            with suppress(Empty):
                yield ended.get(timeout=wait).result()
                received += 1
    finally:
        threads.shutdown(wait=False)
