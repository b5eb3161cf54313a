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
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from draftmesh.errors import DraftmeshError, report

# The status of a process that has printed its reason, so that its supervisor adds nothing.
REPORTED = 2
exit_hooks: list[Callable[[], None]] = []  # called by `finish`, in place of atexit
_INTERRUPTED = 130
_watcher: threading.Thread | None = None
_importing = False
_must_complete = False
_ending: int | None = None  # the exit status, once a signal or `finish` has chosen it


def run(command: Callable[[], None]) -> NoReturn:
    """Runs the process's main function, and ends the process however that ends."""
    try:
        exit_on_signals()
        exit_when_a_thread_dies()
        command()
        finish(0)
    except SystemExit as stop:
        finish(int(stop.code or 0))
    except KeyboardInterrupt:  # `chat` and asyncio put Python's own handler back
        finish(_INTERRUPTED)
    except BaseException:
        if _ending is None:  # or else it comes of the code that the signal cut short
            traceback.print_exc()
        finish(1 if _ending is None else _ending)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Keeps the collector away from modules, which are many objects and stay for good.

    A signal ends the process at once here, since an extension that is loading cannot be unwound.
    """
    global _importing
    _importing = True
    gc.disable()
    try:
        yield
    finally:
        _importing = False
        gc.freeze()
        gc.enable()


def ending_signals() -> list[signal.Signals]:
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as nohup leaves it
        signals.append(signal.SIGHUP)
    return signals


def exit_on_signals() -> None:
    """Makes SIGINT, SIGTERM and SIGHUP unwind the main thread, once, so that cleanup runs whole."""

    def unwind(number: int, frame: object) -> None:
        global _ending
        if _ending is None:  # not SIG_IGN, with which Python reports a signal that is pending
            _ending = 128 + number if number == signal.SIGINT or _must_complete else 0
            (finish if _importing else sys.exit)(_ending)

    def swallowed(error: "sys.UnraisableHookArgs") -> None:
        if _ending is not None and error.exc_type is SystemExit:  # the signal met a finalizer
            finish(_ending)
        sys.__unraisablehook__(error)

    sys.unraisablehook = swallowed
    for number in ending_signals():
        signal.signal(number, unwind)


def fail_on_signals() -> None:
    """SIGTERM is how a server ends. For a command with an end, status 0 would say it got there."""
    global _must_complete
    _must_complete = True


def exit_when_a_thread_dies() -> None:
    """Without one of its threads a service would look healthy, and so never be restarted."""

    def died(death: threading.ExceptHookArgs) -> None:
        if _ending is not None:
            return
        error, name = death.exc_value, threading.current_thread().name
        try:
            if not isinstance(error, DraftmeshError | OSError):  # a bug
                traceback.print_exception(error)
        finally:
            abort(f"stopping, as the thread {name} has died of {death.exc_type.__name__}: {error}")

    threading.excepthook = died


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
    with contextlib.suppress(OSError):
        report(error)
    finish(REPORTED)


def finish(status: int) -> NoReturn:
    """Skips the interpreter's teardown, which is slow with torch and waits for gRPC's threads."""
    global _ending
    _ending = status
    try:
        for hook in exit_hooks:
            hook()
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
