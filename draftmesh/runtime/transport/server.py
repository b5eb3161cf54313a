"""The threaded gRPC server of the inner services."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Protocol

import grpc
from grpc_health.v1 import health_pb2_grpc

from draftmesh.runtime import host
from draftmesh.runtime.telemetry import admin
from draftmesh.runtime.transport import SERVER_OPTIONS
from draftmesh.runtime.transport.health import Health
from draftmesh.runtime.transport.network import Network

_MAX_CALLS = 8192  # each open stream or transfer holds a thread
_LAST_BYTES_SECONDS = 1  # grace period for final responses after a drain


class ServerOptions(Protocol):
    @property
    def listen(self) -> str: ...
    @property
    def admin_address(self) -> str | None: ...
    @property
    def mesh_tls_dir(self) -> str | None: ...
    @property
    def run_dir(self) -> str | None: ...


@contextmanager
def serving(
    options: ServerOptions, add_servicer: Callable[[grpc.Server], None], health: Health
) -> Iterator[None]:
    """Serves, and answers health checks, while the block runs."""
    host.return_freed_memory()  # what loading needed
    server = grpc.server(
        ThreadPoolExecutor(_MAX_CALLS), options=SERVER_OPTIONS, maximum_concurrent_rpcs=_MAX_CALLS
    )
    add_servicer(server)
    health_pb2_grpc.add_HealthServicer_to_server(health, server)
    Network(options.mesh_tls_dir).listen(server, options.listen)
    with admin.serving(options.admin_address, health):
        server.start()
        try:
            yield
            server.stop(grace=_LAST_BYTES_SECONDS).wait()
        finally:
            server.stop(grace=None).wait()
