"""How a draftmesh process starts and ends."""

import contextlib
import gc
import os
import select
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from draftmesh.errors import report

# The status of a process that has printed its reason, so that its supervisor adds nothing.
REPORTED = 2
exit_hooks: list[Callable[[], None]] = []  # called by `finish`, in place of atexit
_watcher: threading.Thread | None = None


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keeps the collector away from modules, which are many objects and stay for good."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def exit_on_signals() -> None:
    """Makes SIGINT, SIGTERM and SIGHUP unwind the main thread, once, so that cleanup runs whole."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
        signals.append(signal.SIGHUP)

    def unwind(number: int, frame: object) -> NoReturn:
        for each in signals:
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(130 if number == signal.SIGINT else 0)

    for each in signals:
        signal.signal(each, unwind)


def catch_sigterm() -> Callable[[], float | None]:
    """Leaves the first SIGTERM to the caller, to drain. A second one, or SIGINT, ends at once.

    Returns a function that tells when it came, on the monotonic clock.
    """
    came = None

    def note(number: int, frame: object) -> None:
        nonlocal came
        came = time.monotonic()
        signal.signal(signal.SIGTERM, unwind)

    unwind = signal.signal(signal.SIGTERM, note)
    return lambda: came


def exit_with_supervisor(run_dir: str) -> None:
    """Exits when the parent writes to stdin. If the parent dies, also removes `run_dir`."""

    def watch() -> None:
        if not os.read(sys.stdin.fileno(), 1):
            while Path(run_dir).exists():  # a service that is starting may still add to it
                shutil.rmtree(run_dir, ignore_errors=True)
        finish(0)

    global _watcher
    _watcher = threading.Thread(target=watch, daemon=True)
    _watcher.start()


def abort(error: object) -> NoReturn:
    """Ends the process from any thread."""
    if _watcher and select.select([sys.stdin], [], [], 0)[0]:
        _watcher.join()  # the parent died: let the watcher clean up and exit
    report(error)
    finish(REPORTED)


def finish(status: int) -> NoReturn:
    """Skips the interpreter's teardown, which is slow with torch and waits for gRPC's threads."""
    for say in exit_hooks:
        say()
    with contextlib.suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)
