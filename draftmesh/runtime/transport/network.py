"""How services reach each other."""

from pathlib import Path

import grpc

from draftmesh.runtime.host import cannot_listen
from draftmesh.runtime.transport import PEER_OPTIONS, Options
from draftmesh.runtime.transport.tls import read_authority, read_identity

# Replicas are found by their addresses, which no certificate can list, so all have one name.
PEER_NAME = "draftmesh"
_NAMED = [("grpc.ssl_target_name_override", PEER_NAME)]


class Network:
    """Mutual TLS over TCP, given certificates. Unix sockets rely on folder permissions."""

    def __init__(self, tls_dir: str | None = None) -> None:
        self._dialing: grpc.ChannelCredentials | None = None
        self._listening: grpc.ServerCredentials | None = None
        if tls_dir:
            identity = read_identity(Path(tls_dir, "tls.crt"), Path(tls_dir, "tls.key"))
            authority = read_authority(Path(tls_dir, "ca.crt"))
            self._dialing = grpc.ssl_channel_credentials(authority, *identity)
            self._listening = grpc.ssl_server_credentials(
                [identity], authority, require_client_auth=True
            )

    def channel(self, address: str, options: Options = PEER_OPTIONS) -> grpc.Channel:
        if self._dialing and not address.startswith("unix:"):
            return grpc.secure_channel(address, self._dialing, [*options, *_NAMED])
        return grpc.insecure_channel(address, options)

    def aio_channel(self, address: str) -> grpc.aio.Channel:
        if self._dialing and not address.startswith("unix:"):
            return grpc.aio.secure_channel(address, self._dialing, [*PEER_OPTIONS, *_NAMED])
        return grpc.aio.insecure_channel(address, PEER_OPTIONS)

    def listen(self, server: grpc.Server, address: str) -> None:
        add_port(server, address, None if address.startswith("unix:") else self._listening)


def add_port(
    server: grpc.Server | grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None
) -> None:
    try:
        if credentials:
            server.add_secure_port(address, credentials)
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise cannot_listen(address) from None
