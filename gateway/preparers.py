"""Processes that parse, render and tokenize requests, so that the gateway's own only streams.

A thread would not do: parsing JSON and collecting its garbage hold the GIL for seconds. Nor would
ProcessPoolExecutor, which would fork a process that has gRPC's threads, or load everything again.
"""

import asyncio
import gc
import logging
import os
import pickle
import queue
import signal
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from socketserver import ForkingMixIn, UnixStreamServer
from typing import Any, Generic, NoReturn, TypeVar
from weakref import WeakValueDictionary

from draftmesh.runtime import host, process
from draftmesh.runtime.limits import OutOfRange
from gateway.errors import InvalidRequest, OutOfTime, Overloaded, RequestError

log = logging.getLogger(__name__)

State = TypeVar("State")
Result = TypeVar("Result")
Task = Callable[[State, bytes], Result]
_Outcome = tuple[Result | RequestError, float]  # with the CPU seconds that it took

_SMALL_BYTES, _LARGE_BYTES = 32 << 10, 512 << 10
# Of CPU, for one task. The last is a backstop, as the limits refuse a costly request sooner.
_QUICK_SECONDS, _MAX_SECONDS = 0.05, 60
_MAX_WASTED_SECONDS = 0.2  # of CPU for each of a tenant's places, while one of its requests waits


class _Share(asyncio.Semaphore):
    """A tenant's places in one queue."""

    wasted_seconds = 0.0  # of CPU, on requests that were refused

    def leave(self, done: asyncio.Future[_Outcome[Any]]) -> None:
        self.release()
        if not done.exception():
            outcome, seconds = done.result()
            self.wasted_seconds += seconds if isinstance(outcome, RequestError) else 0


class _Queue:
    """It has one place more than a tenant may take, so one tenant never holds up another."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._threads = ThreadPoolExecutor(places + 1)
        self._shares: WeakValueDictionary[str, _Share] = WeakValueDictionary()

    async def run(self, tenant: str, call: Callable[[], _Outcome[Result]]) -> Result:
        share = self._shares.setdefault(tenant, _Share(self._places))
        max_wasted = share.wasted_seconds + _MAX_WASTED_SECONDS * self._places
        await share.acquire()
        # Or the last of many such requests would wait for all the others, only to be refused.
        if share.wasted_seconds > max_wasted:
            share.release()
            raise Overloaded("it waited behind requests that were too costly to prepare; try again")
        running = asyncio.wrap_future(self._threads.submit(call))
        running.add_done_callback(share.leave)
        outcome, _ = await asyncio.shield(running)  # the place is in use if the client leaves
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome


class Preparers(Generic[State]):
    """Create it before any server starts: each preparer is a copy of the process as it is then."""

    def __init__(self, state: State) -> None:
        self._quick, self._slow = _Queue(8), _Queue(min(8, max(2, host.cores())))
        self._large = _Queue(2)  # which bounds their memory
        self._idle: queue.LifoQueue[Connection] = queue.LifoQueue()
        self._fork_server, theirs = socket.socketpair()
        if not os.fork():
            self._fork_server.close()
            _serve_forks(theirs, state)
        theirs.close()

    async def run(self, task: Task[State, Result], data: bytes, tenant: str = "") -> Result:
        """Calls `task(state, data)` in a preparer, perhaps twice. It and its result must pickle."""
        return (await self.run_sized(task, data, tenant))[0]

    async def run_sized(
        self, task: Task[State, Result], data: bytes, tenant: str
    ) -> tuple[Result, int]:
        """As `run`, with the bytes of the pickled result."""
        call = partial(self._call, task, data)
        if len(data) <= _SMALL_BYTES:
            with suppress(OutOfTime):  # size does not tell cost, so a slow one starts again
                return await self._quick.run(tenant, partial(call, _QUICK_SECONDS))
        waiting = self._large if len(data) > _LARGE_BYTES else self._slow
        return await waiting.run(tenant, partial(call, _MAX_SECONDS))

    def _call(
        self, task: Task[State, Result], data: bytes, max_seconds: float
    ) -> _Outcome[tuple[Result, int]]:
        preparer = self._take()
        try:
            preparer.send((task, max_seconds))
            preparer.send_bytes(data)
            outcome, seconds = pickle.loads(pickled := preparer.recv_bytes())
        except (EOFError, OSError):
            return OutOfTime("the process that prepared this request died; try again"), 0
        if len(data) > _LARGE_BYTES:
            preparer.close()  # it exits, which gives its memory back
        else:
            self._idle.put(preparer)
        return outcome if isinstance(outcome, RequestError) else (outcome, len(pickled)), seconds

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


class _ForkServer(ForkingMixIn, UnixStreamServer):
    """Is sent its connections, so it has no address that another process could reach."""

    def get_request(self) -> tuple[socket.socket, str]:
        [descriptor] = socket.recv_fds(self.socket, 1, 1)[1]  # fails once the gateway has exited
        return socket.socket(fileno=descriptor), ""


def _serve_forks(gateway: socket.socket, state: State) -> NoReturn:
    try:
        for ignored in process.ending_signals():
            signal.signal(ignored, signal.SIG_IGN)
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive a fork
        gc.freeze()  # or a collection would write to, and so copy, the pages that they all share
        gc.set_threshold(100_000)  # parsing makes many objects and no cycles
        server = _ForkServer("", partial(_serve_tasks, state), bind_and_activate=False)
        server.socket = gateway
        server.serve_forever()
    finally:
        os._exit(0)


def _serve_tasks(state: State, request: socket.socket, _: str, server: _ForkServer) -> Any:
    server.socket.close()
    with Connection(request.detach()) as gateway, suppress(EOFError, ConnectionError):
        while True:
            (task, max_seconds), data = gateway.recv(), gateway.recv_bytes()
            started = time.process_time()
            signal.setitimer(signal.ITIMER_PROF, max_seconds)  # SIGPROF ends the process
            outcome = _attempt(task, state, data)
            signal.setitimer(signal.ITIMER_PROF, 0)
            gateway.send((outcome, time.process_time() - started))


def _attempt(task: Task[State, Result], state: State, data: bytes) -> Result | RequestError:
    try:
        return task(state, data)
    except RequestError as error:
        return error
    except OutOfRange as error:
        return InvalidRequest(str(error), error.field)
    except Exception:
        log.exception("a request could not be prepared")
        return RequestError("the request could not be prepared; see the gateway's log")
