"""A verifier's ranks on one host: its first is this process, and the others are its children.

Each repeats rank 0's calls to its Target. Calls come over the channel, and their tensors over
torch.distributed.
"""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, Any, NoReturn

import torch
from torch import Tensor, distributed

from draftmesh.config.options import VerifierOptions
from draftmesh.errors import DraftmeshError
from draftmesh.kv.slices import Slice
from draftmesh.model.ranks import RankGroup
from draftmesh.runtime import host, process
from draftmesh.runtime.devices import gpus
from draftmesh.runtime.telemetry import logs
from draftmesh.runtime.transport.network import Network
from draftmesh.v1.nodes_pb2 import FollowRequest, FollowResponse, Join
from draftmesh_kernels.collectives import SharedMemoryCollectives
from verifier_svc.distributed import protocol
from verifier_svc.distributed.channel import Channel, follow
from verifier_svc.target import Target
from verifier_svc.targets import Targets

_NOTICE_SECONDS = 2  # for a rank's death to be seen, once a collective has failed
_RESTART_SECONDS = 60  # for the first rank to meet the error that another has met
_PR_SET_PDEATHSIG = 1


def _join(options: VerifierOptions, rank: int, store_at: int | str, memory: int) -> RankGroup:
    """torch's store is a file descriptor if all ranks are on this host, and else HOST:PORT.

    `memory` is the descriptor of a file that this host's ranks share.
    """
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
    if on_gpus or options.nnodes > 1:
        return RankGroup(options.parallelism, rank, sums=bool(on_gpus))
    return RankGroup(options.parallelism, rank, SharedMemoryCollectives(memory, rank, size))


def _memory_file() -> IO[bytes]:
    """Not in /dev/shm, which the pools may fill."""
    if sys.platform == "linux":
        return os.fdopen(os.memfd_create("ranks"), "r+b")
    return tempfile.TemporaryFile()


def _execute(targets: Targets, call: protocol.Call) -> None:
    name, arguments = call
    for index, each in enumerate(arguments):
        if isinstance(each, torch.Size):
            arguments[index] = torch.empty(each, device=targets.current.kernels.device)
            distributed.broadcast(arguments[index], 0)
    targets.repeat(name, tuple(arguments))


class Ranks:
    """On node 0, a call to `target` runs on all ranks. Other nodes `repeat` such calls."""

    targets: Targets

    def __init__(self, tell_nodes: Callable[[bytes], None]) -> None:
        self.children = Channel("rank")
        self._tell_nodes = tell_nodes
        self._encoder, self._decoder = protocol.Encoder(), protocol.Decoder()

    @property
    def target(self) -> Target:
        return self.targets.current

    def announce(self, name: str, arguments: tuple[Any, ...]) -> None:
        plain = [each.shape if isinstance(each, Tensor) else each for each in arguments]
        call = self._encoder.encode((name, plain))
        self._tell_nodes(call)
        self.children.send(FollowResponse(call=call))
        for each in arguments:
            if isinstance(each, Tensor):
                distributed.broadcast(each.contiguous(), 0)

    def repeat(self, call: bytes) -> None:
        self.children.send(FollowResponse(call=call))
        _execute(self.targets, self._decoder.decode(call))

    def map(self, slices: list[Slice]) -> None:
        self.children.send(FollowResponse(slices=pickle.dumps(slices)))
        self.target.map(slices)


@contextmanager
def loading(
    options: VerifierOptions,
    store_address: str | None,
    tell_nodes: Callable[[bytes], None] = lambda call: None,
) -> Iterator[Ranks]:
    """Loads the target on this host's ranks. If one of them ends, so does this process."""
    count, ranks = options.parallelism.local.ranks, Ranks(tell_nodes)
    first = options.node_rank * count
    if options.tensor_parallel_size == 1:
        ranks.targets = Targets(options, RankGroup(), None)
        yield ranks
        return

    def watch(rank: int, child: subprocess.Popen[bytes], address: str) -> None:
        """Gives it its arguments, and waits. It may end before it has joined the channel."""
        arguments = (options, rank, address, store_at, memory, os.getpid())
        child.communicate(pickle.dumps(arguments))
        ranks.children.lost(rank)

    with tempfile.TemporaryFile() as store, ExitStack() as children, ExitStack() as channel:
        store_at, numbers = store_address or store.fileno(), range(first + 1, first + count)
        memory = children.enter_context(_memory_file()).fileno()
        try:
            with tempfile.TemporaryDirectory() as folder:  # private, and gone once all have joined
                address = f"unix:{folder}/ranks"
                channel.enter_context(ranks.children.serving(Network(), address, numbers, {}))
                for rank in numbers:
                    child = subprocess.Popen(
                        [sys.executable, "-P", "-m", __name__, f"rank-{rank}"],
                        stdin=subprocess.PIPE,
                        pass_fds=[store.fileno(), memory],
                        start_new_session=True,
                    )
                    children.callback(child.wait)
                    children.callback(child.kill)
                    threading.Thread(target=watch, args=(rank, child, address), daemon=True).start()
                for follower in ranks.children.followers.values():
                    follower.joined.wait()
            group = _join(options, first, store_at, memory)
            ranks.targets = Targets(options, group, None if first else ranks.announce)
            yield ranks
        except DraftmeshError:
            if options.has_optional_head and distributed.is_initialized():
                distributed.destroy_process_group()  # the next try forms its own
            raise
        except (RuntimeError, OSError):
            time.sleep(_NOTICE_SECONDS)
            raise


def _run_child(
    options: VerifierOptions, rank: int, address: str, store_at: int | str, memory: int, parent: int
) -> NoReturn:
    # Die with the parent, whose lock protects the pool that this rank writes.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        process.finish(1)
    logs.start("verifier", options.log_level, options.log_format)
    process.exit_when_a_thread_dies()
    send, responses = follow(Network(), address, Join(rank=rank), lambda _: process.finish(1))
    targets = None
    try:
        targets = Targets(options, _join(options, rank, store_at, memory), None)
        decoder = protocol.Decoder()
        for response in responses:
            if response.slices:
                targets.current.map(pickle.loads(response.slices))
            else:
                _execute(targets, decoder.decode(response.call))
    except DraftmeshError as error:
        if targets is None and options.has_optional_head:
            time.sleep(_RESTART_SECONDS)  # the parent ends this rank, and loads without the head
        send(FollowRequest(failure=str(error)))
        time.sleep(_NOTICE_SECONDS)  # the parent reports it, and ends this process
    except RuntimeError:
        time.sleep(_NOTICE_SECONDS)  # if another rank has died, this one is about to be killed
        raise
    process.finish(0)


if __name__ == "__main__":
    _run_child(*pickle.load(sys.stdin.buffer))
