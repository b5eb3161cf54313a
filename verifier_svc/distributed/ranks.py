"""A verifier's ranks on one host: its first is this process, and the others are its children.

Each repeats rank 0's calls to its Target. Calls reach a child over a private socket, and their
tensors come over torch.distributed.
"""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed

from draftmesh.config.options import VerifierOptions
from draftmesh.errors import DraftmeshError
from draftmesh.kv.slices import Slice
from draftmesh.model.ranks import RankGroup
from draftmesh.runtime import host, process
from draftmesh.runtime.devices import gpus
from draftmesh.runtime.telemetry import logs
from verifier_svc.target import Target

Call = tuple[str, list[Any]]  # a method of Target, and its arguments with shapes for tensors

_NOTICE_SECONDS = 2  # for a rank's death to be seen, once a collective has failed
_PR_SET_PDEATHSIG = 1


def _join(options: VerifierOptions, rank: int, store_at: int | str) -> RankGroup:
    """torch's store is a file descriptor if all ranks are on this host, and else HOST:PORT."""
    size = options.tensor_parallel_size
    store: Any
    if isinstance(store_at, int):  # no other host is to connect
        interface = "lo" if sys.platform == "linux" else "lo0"
        store = distributed.FileStore(f"/dev/fd/{store_at}", size)  # type: ignore[attr-defined]
    else:
        name, _, port = store_at.rpartition(":")
        interface = host.interface_of(host.address_towards(name.strip("[]")))
        store = distributed.TCPStore(name.strip("[]"), int(port))  # type: ignore[attr-defined]
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)
    on_gpus = gpus(options.device, options.parallelism.local.ranks)
    backend = "cpu:gloo,cuda:nccl" if on_gpus else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    return RankGroup(options.parallelism, rank)


def _execute(target: Target, name: str, arguments: list[Any]) -> None:
    for index, each in enumerate(arguments):
        if isinstance(each, torch.Size):
            arguments[index] = torch.empty(each, device=target.kernels.device)
            distributed.broadcast(arguments[index], 0)
    getattr(target, name)(*arguments)


class Ranks:
    """On node 0, a call to `target` runs on all ranks. Other nodes `repeat` such calls."""

    target: Target

    def __init__(self, tell_nodes: Callable[[Call], None]) -> None:
        self.children: dict[Connection, subprocess.Popen[bytes]] = {}
        self._tell_nodes = tell_nodes

    def announce(self, name: str, arguments: tuple[Any, ...]) -> None:
        call = name, [each.shape if isinstance(each, Tensor) else each for each in arguments]
        self._tell_nodes(call)
        self._tell_children(call)
        for each in arguments:
            if isinstance(each, Tensor):
                distributed.broadcast(each.contiguous(), 0)

    def repeat(self, call: Call) -> None:
        self._tell_children(call)
        _execute(self.target, *call)

    def map(self, slices: list[Slice]) -> None:
        self.repeat(("map", [slices]))

    def _tell_children(self, call: Call) -> None:
        for connection in self.children:
            connection.send(call)


@contextmanager
def loading(
    options: VerifierOptions,
    store_address: str | None,
    tell_nodes: Callable[[Call], None] = lambda call: None,
) -> Iterator[Ranks]:
    """Loads the target on this host's ranks. If one of them ends, so does this process."""
    count, ranks, leaving = options.parallelism.local.ranks, Ranks(tell_nodes), threading.Event()
    first = options.node_rank * count
    if options.tensor_parallel_size == 1:
        ranks.target = Target(options, RankGroup(), None)
        yield ranks
        return

    def watch(rank: int, connection: Connection) -> None:
        reason = f"lost rank {rank}; restart the verifier"
        with suppress(EOFError, OSError):
            reason = connection.recv()  # a child sends only its fatal error
        if not leaving.is_set():
            process.abort(reason)

    with tempfile.TemporaryFile() as store:
        store_at = store_address or store.fileno()
        try:
            for rank in range(first + 1, first + count):
                ours, theirs = Pipe()
                command = [sys.executable, "-P", "-m", __name__, f"rank-{rank}"]
                ranks.children[ours] = subprocess.Popen(
                    [*command, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno(), store.fileno()],
                    start_new_session=True,
                )
                theirs.close()
                ours.send((options, rank, store_at))
                threading.Thread(target=watch, args=(rank, ours), daemon=True).start()
            group = _join(options, first, store_at)
            ranks.target = Target(options, group, None if first else ranks.announce)
            yield ranks
        except (RuntimeError, OSError):
            time.sleep(_NOTICE_SECONDS)
            raise
        finally:
            leaving.set()
            for child in ranks.children.values():
                child.kill()
                child.wait()


def _run_child(connection: Connection) -> NoReturn:
    # Die with the parent, whose lock protects the pool that this rank writes.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        options, rank, store_at = connection.recv()
        logs.start("verifier", options.log_level, options.log_format)
        target = Target(options, _join(options, rank, store_at), None)
        while True:
            _execute(target, *connection.recv())
    except DraftmeshError as error:
        connection.send(str(error))
    except RuntimeError:
        time.sleep(_NOTICE_SECONDS)  # if another rank has died, this one is about to be killed
        raise
    except (EOFError, OSError):
        pass
    process.finish(process.REPORTED)


if __name__ == "__main__":
    _run_child(Connection(int(sys.argv[2])))
