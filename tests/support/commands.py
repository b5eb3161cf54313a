"""The `draftmesh` command, as a user runs it."""

import os
import re
import shutil
import socket
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress

import psutil
import pytest

COMMAND = [sys.executable, "-m", "draftmesh"]
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = iter(range(20_000 + 500 * _WORKER, 32_768))


def require_program(name):
    if not shutil.which(name) and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")


def free_port():
    """Never the same twice, nor another test worker's, nor one that the kernel hands out."""
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is left")


def free_address():
    return f"127.0.0.1:{free_port()}"


def marked(mark):
    """The live processes that descend from the command with this mark, orphans included."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_MARK") == mark:
                found.append(process)
    return found


@contextmanager
def started(*arguments, prefix=()):
    mark = uuid.uuid4().hex
    with subprocess.Popen(
        [*prefix, *COMMAND, *map(str, arguments)],
        env=os.environ | {"TEST_MARK": mark, "DRAFTMESH_PORT": "0", "DRAFTMESH_HTTP_PORT": "0"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        process.mark = mark
        try:
            yield process
        finally:
            process.terminate()


def run(*arguments, typed=""):
    with started(*arguments) as process:
        stdout, stderr = process.communicate(typed, timeout=200)
    assert not marked(process.mark), "a process was left behind"
    return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)


def fails_with(pattern, *arguments):
    result = run(*arguments)
    assert result.returncode == 2, result.stderr
    assert re.fullmatch(f"draftmesh: error: .*{pattern}.*\n", result.stderr), result.stderr
