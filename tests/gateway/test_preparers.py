"""The pool alone. Tasks wait on files and count CPU time, so no test depends on the clock."""

import asyncio
import contextlib
import os
import signal
import time
from functools import partial

import psutil
import pytest

from gateway.errors import InvalidRequest, Overloaded, RequestError
from gateway.preparers import Preparers
from support.preparers import close_preparers

SMALL, MEDIUM, LARGE = b"", bytes(434_000), bytes(600_000)


def pid(state, data):
    return os.getpid()


def die(state, data):
    os._exit(1)


def seconds_left():
    return signal.getitimer(signal.ITIMER_PROF)[0]


def blocked(folder, state, data, cpu_seconds=0, refuse=False):
    """Computes, notes that it has started, and waits for the gate."""
    # The limit's timer is charged a tick at a time, so under load it can lag the process's clock.
    until, until_left = time.process_time() + cpu_seconds, seconds_left() - cpu_seconds
    while time.process_time() < until or (cpu_seconds and seconds_left() > until_left):
        pass
    (folder / f"started-{os.getpid()}").touch()
    while not (folder / "gate").exists():
        time.sleep(0.01)
    if refuse:
        raise InvalidRequest("too costly")
    return "done"


@pytest.fixture
def preparers(tmp_path, monkeypatch):
    monkeypatch.setattr("draftmesh.runtime.host.cores", lambda: 2)
    made = Preparers(None)
    yield made
    (tmp_path / "gate").touch()
    close_preparers(made)


def in_loop(test):
    asyncio.run(asyncio.wait_for(test, 60))


async def started(folder, count):
    while len([*folder.glob("started-*")]) < count:
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("data", [SMALL, MEDIUM, LARGE], ids=["small", "medium", "large"])
def test_slow_requests_hold_up_neither_a_quick_one_nor_another_tenants(preparers, tmp_path, data):
    async def test():
        task = partial(blocked, tmp_path, cpu_seconds=0.07 * (data is SMALL))
        slow = asyncio.gather(*(preparers.run(task, data) for _ in range(9)))
        await started(tmp_path, 2)
        assert await preparers.run(pid, SMALL)
        assert await preparers.run(pid, data or MEDIUM, "another")
        assert len([*tmp_path.glob("started-*")]) == 2
        (tmp_path / "gate").touch()
        assert await slow == ["done"] * 9

    in_loop(test())


def test_all_tenants_together_are_bounded_also_when_their_clients_leave(preparers, tmp_path):
    async def test():
        for _ in range(2):
            runs = [preparers.run(partial(blocked, tmp_path), MEDIUM, tenant) for tenant in "abcde"]
            waiting = asyncio.gather(*runs, return_exceptions=True)
            await started(tmp_path, 3)
            assert await preparers.run(pid, SMALL)
            waiting.cancel()
        assert len([*tmp_path.glob("started-*")]) == 3

    in_loop(test())


def test_a_costly_refusal_turns_away_what_its_tenant_has_waiting(preparers, tmp_path):
    async def test():
        (tmp_path / "gate").touch()
        task = partial(blocked, tmp_path, cpu_seconds=0.45, refuse=True)
        runs = [preparers.run(task, MEDIUM) for _ in range(8)]
        runs += [preparers.run(pid, MEDIUM, "another") for _ in range(4)]
        outcomes = await asyncio.gather(*runs, return_exceptions=True)
        assert [*map(type, outcomes)] == [InvalidRequest] * 2 + [Overloaded] * 6 + [int] * 4
        assert await preparers.run(pid, MEDIUM)

    in_loop(test())


def test_cheaper_refusals_add_up(preparers, tmp_path):
    async def test():
        (tmp_path / "gate").touch()
        task = partial(blocked, tmp_path, cpu_seconds=0.25, refuse=True)
        runs = [preparers.run(task, MEDIUM) for _ in range(8)]
        kinds = [*map(type, await asyncio.gather(*runs, return_exceptions=True))]
        assert (kinds[:2], kinds[3:]) == ([InvalidRequest] * 2, [Overloaded] * 5)

    in_loop(test())


def test_a_death_fails_only_its_request_and_no_process_is_left(preparers, tmp_path):
    async def test():
        other = asyncio.create_task(preparers.run(partial(blocked, tmp_path), MEDIUM))
        await started(tmp_path, 1)
        with pytest.raises(RequestError, match="died; try again"):
            await preparers.run(die, SMALL)
        (tmp_path / "gate").touch()
        assert await other == "done"
        kept = psutil.Process(await preparers.run(pid, MEDIUM))
        assert await preparers.run(pid, LARGE) == kept.pid
        kept.wait(20)  # which gives its memory back
        idle = psutil.Process(await preparers.run(pid, SMALL))
        fork_server = idle.parent()
        close_preparers(preparers)
        fork_server.wait(20)
        with contextlib.suppress(psutil.NoSuchProcess):
            while idle.status() != psutil.STATUS_ZOMBIE:
                await asyncio.sleep(0.01)

    in_loop(test())
