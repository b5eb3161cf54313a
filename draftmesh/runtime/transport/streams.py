"""Starts either end of a gateway's stream to a worker. Only this file chooses the transport."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from draftmesh.runtime.transport import frames, grpc_streams
from draftmesh.runtime.transport.health import Health
from draftmesh.runtime.transport.inbox import Heartbeat, Inbox, Request, Response
from draftmesh.runtime.transport.interface import Caller, Connection, Method, Worker
from draftmesh.runtime.transport.network import Network
from draftmesh.runtime.transport.server import ServerOptions, serving
from draftmesh.v1.common_pb2 import Hello


def _takes_frames(address: str, run_dir: str | None) -> bool:
    """Frames are for the sockets in the private folder of `serve`."""
    return bool(run_dir) and address.startswith(f"unix:{run_dir}/")


def connect(
    network: Network, run_dir: str | None, address: str, caller: Caller[Request, Response]
) -> Connection:
    if _takes_frames(address, run_dir):
        return frames.FramedConnection(address, caller)
    return grpc_streams.GrpcConnection(network, address, caller)


@contextmanager
def serving_streams(
    options: ServerOptions,
    method: Method[Request, Response],
    hello: Hello,
    inbox: Inbox[Request, Response],
    health: Health,
    heartbeat: Heartbeat[Response] | None = None,
) -> Iterator[None]:
    """Takes gateways' streams, and answers health checks, while the block runs."""
    worker = Worker(method, hello, inbox, heartbeat)
    with ExitStack() as stack:
        if _takes_frames(options.listen, options.run_dir):
            stack.enter_context(frames.accepting(options.listen, worker))
        stack.enter_context(serving(options, partial(grpc_streams.add_worker, worker), health))
        yield
        for stream in list(worker.streams):
            stream.end()
