"""Tells the operator how a start is going. These lines show at every --log-level."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("draftmesh.status")

_REPEAT_SECONDS = 5


@contextmanager
def reporting(first: str, describe: Callable[[], str]) -> Iterator[None]:
    """Logs `first`, and then what `describe` says every few seconds, also while nothing moves."""
    done, started = threading.Event(), time.monotonic()

    def repeat() -> None:
        while not done.wait(_REPEAT_SECONDS + (time.monotonic() - started) // 10):
            log.info("%s, after %.0f s", describe(), time.monotonic() - started)

    log.info("%s", first)
    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
