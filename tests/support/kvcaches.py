"""Real KV-cache services, and writers for them."""

import mmap
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import pytest

from draftmesh.kv.attachment import Attachment
from draftmesh.runtime.transport.network import Network
from draftmesh.v1 import kvcache_pb2 as pb
from draftmesh.v1.kvcache_pb2_grpc import KVCacheServiceStub
from support.commands import free_address, started


class Service:
    def __init__(self, address, process, channel):
        self.address, self.process, self.stub = address, process, KVCacheServiceStub(channel)

    def attach(self, block_bytes, name="target", on_lost=pytest.fail, **layout):
        channel = Network().channel(self.address)
        return closing(Attachment(channel, name, block_bytes, on_lost, **layout))

    def describe(self, name="target"):
        request = pb.DescribePoolRequest(name=name, audit=True)
        return self.stub.DescribePool(request, wait_for_ready=True, timeout=30)


def host_bytes(writer):
    with Path(writer.slices[0].path).open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


@contextmanager
def start_kvcache(shm, size, *flags):
    address = free_address()
    flags = [f"--listen={address}", f"--pool=target={size}", f"--shm-dir={shm}", *flags]
    options = [("grpc.initial_reconnect_backoff_ms", 100)]
    with started("kvcache", *flags) as process, grpc.insecure_channel(address, options) as channel:
        yield Service(address, process, channel)
