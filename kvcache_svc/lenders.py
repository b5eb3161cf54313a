"""Connections to the services that lend blocks. A lease's address comes from a peer."""

import socket
from collections.abc import Sequence
from functools import lru_cache
from ipaddress import ip_address, ip_network
from pathlib import Path

import grpc

from draftmesh.runtime.transport import join_address
from draftmesh.runtime.transport.network import Network
from draftmesh.v1 import kvcache_pb2 as pb
from draftmesh.v1.kvcache_pb2_grpc import KVCacheServiceStub

SERVICE = pb.DESCRIPTOR.services_by_name["KVCacheService"].full_name
_MAX_LENDERS = 256  # whose channels are kept
_PRIVATE = "127.0.0.0/8 10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 ::1 fc00::/7"


class Lender:
    def __init__(self, channel: grpc.Channel) -> None:
        self.stub = KVCacheServiceStub(channel)
        self.read: grpc.UnaryStreamMultiCallable[pb.ReadLeaseRequest, bytes] = channel.unary_stream(
            f"/{SERVICE}/ReadLease", pb.ReadLeaseRequest.SerializeToString
        )


class Lenders:
    """An allow-list of peers. By default: sockets beside this service's, or private networks."""

    def __init__(self, network: Network, listen: str, pull_from: Sequence[str]) -> None:
        unix = listen.startswith("unix:")
        self._folder = Path(listen.removeprefix("unix:")).resolve().parent if unix else None
        self._allowed = [*map(ip_network, pull_from or ([] if unix else _PRIVATE.split()))]
        self._connect = lru_cache(_MAX_LENDERS)(lambda address: Lender(network.channel(address)))

    def at(self, address: str) -> Lender:
        return self._connect(self.check(address))

    def check(self, address: str) -> str:
        """Returns the address to dial. Names resolve here, so DNS cannot change it afterwards."""
        if address.startswith("unix:"):
            path = Path(address.removeprefix("unix:")).resolve()
            if path.parent != self._folder or not path.is_socket():
                raise ValueError("it is no socket in the folder of this service's own")
            return f"unix:{path}"
        name, _, port = address.rpartition(":")
        if not (self._allowed and name and port.isdecimal() and int(port) <= 65535):
            raise ValueError("it is no address that this service pulls from; see --pull-from")
        try:
            entries = socket.getaddrinfo(name.strip("[]"), None, type=socket.SOCK_STREAM)
        except OSError as error:
            raise ValueError(f"its name does not resolve ({error.strerror})") from None
        for *_, (found, *_) in sorted(entries):  # IPv4 first
            if any(ip_address(found) in network for network in self._allowed):
                return join_address(str(found), int(port))
        raise ValueError("it is outside the networks of --pull-from")
