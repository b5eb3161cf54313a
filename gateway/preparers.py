"""Processes that parse, render and tokenize requests, so that the gateway's own only streams.

A thread would not do: parsing JSON and collecting its garbage hold the GIL for seconds.
"""

import asyncio
import gc
import logging
import os
import queue
import signal
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Generic, NoReturn, TypeVar

from draftmesh.runtime import process
from draftmesh.runtime.limits import OutOfRange
from gateway.errors import InvalidRequest, RequestError

log = logging.getLogger(__name__)

State = TypeVar("State")
Result = TypeVar("Result")
Task = Callable[[State, bytes], Result]

# Large requests wait in a queue of their own. That bounds their memory, and others pass them.
_LARGE_BYTES = 512 << 10
_SMALL_AT_ONCE, _LARGE_AT_ONCE = 8, 2
_MAX_CPU_SECONDS = 60  # for one task; a backstop, as the limits refuse a costly request sooner


class Preparers(Generic[State]):
    """Create it before any server starts: each preparer is a copy of the process as it is then."""

    def __init__(self, state: State) -> None:
        self._small = ThreadPoolExecutor(_SMALL_AT_ONCE)
        self._large = ThreadPoolExecutor(_LARGE_AT_ONCE)
        self._idle: queue.LifoQueue[Connection] = queue.LifoQueue()
        self._fork_server, theirs = socket.socketpair()
        if not os.fork():
            self._fork_server.close()
            _serve_forks(theirs, state)
        theirs.close()

    async def run(self, task: Task[State, Result], data: bytes, tenant: str = "") -> Result:
        """Calls `task(state, data)` in a preparer. The task and its result must pickle."""
        threads = self._large if len(data) > _LARGE_BYTES else self._small
        return await asyncio.get_running_loop().run_in_executor(threads, self._call, task, data)

    def close(self) -> None:
        self._fork_server.close()
        while not self._idle.empty():
            self._idle.get().close()

    def _call(self, task: Task[State, Result], data: bytes) -> Result:
        preparer = self._take()
        try:
            preparer.send(task)
            preparer.send_bytes(data)
            outcome: Result | RequestError = preparer.recv()
        except (EOFError, OSError):
            raise RequestError("the process that prepared this request died; try again") from None
        if len(data) > _LARGE_BYTES:
            preparer.close()  # it exits, which gives its memory back
        else:
            self._idle.put(preparer)
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    def _take(self) -> Connection:
        with suppress(queue.Empty):
            while (idle := self._idle.get_nowait()).poll():  # only its death leaves one readable
                idle.close()
            return idle
        ours, theirs = Pipe()
        with theirs:
            try:
                socket.send_fds(self._fork_server, [b"."], [theirs.fileno()])
            except BrokenPipeError:
                process.abort("the gateway's fork server has died, so no request can be prepared")
        return ours


def _serve_forks(gateway: socket.socket, state: State) -> NoReturn:
    """Forks a preparer for each connection that it is sent, until the gateway exits."""
    try:
        for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
            signal.signal(ignored, signal.SIG_IGN)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive a fork
        gc.freeze()  # or a collection would write to, and so copy, the pages that they all share
        gc.set_threshold(100_000)  # parsing makes many objects and no cycles
        while descriptors := socket.recv_fds(gateway, 1, 1)[1]:
            with Connection(descriptors[0]) as connection:
                if not os.fork():
                    gateway.close()
                    _serve_tasks(connection, state)
    finally:
        os._exit(0)


def _serve_tasks(gateway: Connection, state: State) -> NoReturn:
    """Ends with EOFError when the gateway closes the connection."""
    while True:
        task, data = gateway.recv(), gateway.recv_bytes()
        signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_SECONDS)  # SIGPROF ends the process
        try:
            gateway.send(task(state, data))
        except BrokenPipeError:  # the gateway has exited
            raise
        except RequestError as error:
            gateway.send(error)
        except OutOfRange as error:
            gateway.send(InvalidRequest(str(error), error.field))
        except Exception:
            log.exception("a request could not be prepared")
            gateway.send(RequestError("the request could not be prepared; see the gateway's log"))
