"""A verifier's other ranks: processes that repeat rank 0's calls to its Target.

Calls go over a private socket, and their tensors over torch.distributed.
"""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed

from draftmesh.errors import DraftmeshError
from draftmesh.model.ranks import RankGroup
from draftmesh.runtime import process
from draftmesh.runtime.devices import gpus
from draftmesh.runtime.options import VerifierOptions
from draftmesh.runtime.telemetry import logs
from verifier_svc.target import Target

_NOTICE_SECONDS = 2  # for a rank's death to be seen, once a collective has failed
_PR_SET_PDEATHSIG = 1


def _join(options: VerifierOptions, rank: int, store_fd: int) -> RankGroup:
    for library in ("GLOO", "NCCL"):  # all ranks are on this host, and no one else is to connect
        os.environ.setdefault(
            f"{library}_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0"
        )
    size = options.tensor_parallel_size
    store = distributed.FileStore(f"/dev/fd/{store_fd}", size)  # type: ignore[attr-defined]
    backend = "cpu:gloo,cuda:nccl" if gpus(options.device, size) else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
    return RankGroup(options.parallelism, rank)


@contextmanager
def leading(options: VerifierOptions) -> Iterator[Target]:
    """Loads the target on all ranks. If one of them ends, so does this process."""
    if options.tensor_parallel_size == 1:
        yield Target(options, RankGroup(), lambda name, arguments: None)
        return
    followers: dict[Connection, subprocess.Popen[bytes]] = {}
    leaving = threading.Event()

    def watch(rank: int, connection: Connection) -> None:
        reason = f"lost rank {rank}; restart the verifier"
        with suppress(EOFError, OSError):
            reason = connection.recv()  # a follower sends only its fatal error
        if not leaving.is_set():
            process.abort(reason)

    def announce(name: str, arguments: tuple[Any, ...]) -> None:
        shapes = [each.shape if isinstance(each, Tensor) else each for each in arguments]
        for connection in followers:
            connection.send((name, shapes))
        for each in arguments:
            if isinstance(each, Tensor):
                distributed.broadcast(each.contiguous(), 0)

    with tempfile.TemporaryFile() as store:
        try:
            for rank in range(1, options.tensor_parallel_size):
                ours, theirs = Pipe()
                command = [
                    sys.executable,
                    "-P",
                    "-m",
                    __name__,
                    f"rank-{rank}",
                    str(theirs.fileno()),
                ]
                followers[ours] = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno(), store.fileno()],
                    start_new_session=True,
                )
                theirs.close()
                ours.send((options, rank, store.fileno()))
                threading.Thread(target=watch, args=(rank, ours), daemon=True).start()
            yield Target(options, _join(options, 0, store.fileno()), announce)
        except (RuntimeError, OSError):
            time.sleep(_NOTICE_SECONDS)
            raise
        finally:
            leaving.set()
            for child in followers.values():
                child.kill()
                child.wait()


def _follow(connection: Connection) -> NoReturn:
    # Die with rank 0, whose lock protects the pool that this rank writes.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    try:
        options, rank, store_fd = connection.recv()
        logs.start("verifier", options.log_level, options.log_format)
        target = Target(options, _join(options, rank, store_fd), lambda name, arguments: None)
        while True:
            name, arguments = connection.recv()
            for index, each in enumerate(arguments):
                if isinstance(each, torch.Size):
                    arguments[index] = torch.empty(each, device=target.kernels.device)
                    distributed.broadcast(arguments[index], 0)
            getattr(target, name)(*arguments)
    except DraftmeshError as error:
        connection.send(str(error))
    except RuntimeError:
        time.sleep(_NOTICE_SECONDS)  # if another rank has died, this one is about to be killed
        raise
    except (EOFError, OSError):
        pass
    process.finish(process.REPORTED)


if __name__ == "__main__":
    _follow(Connection(int(sys.argv[2])))
