"""Services started one by one, as on several hosts."""

from contextlib import ExitStack

from draftmesh import Client
from draftmesh.runtime.transport.health import is_serving
from draftmesh.runtime.transport.network import Network
from support.commands import free_port, started
from support.meshes import eventually


class Apart(ExitStack):
    def __init__(self, model, shm, *common):
        super().__init__()
        self.model, self.shm, self.common = model, shm, ("--drain-timeout=5", *common)

    def start(self, *arguments):
        process = self.enter_context(started(*arguments, *self.common))
        self.callback(process.kill)
        return process

    def kvcache(self, listen, *flags):
        pool = ("--pool=target=1MiB", f"--shm-dir={self.shm}")
        return self.start("kvcache", f"--listen={listen}", *pool, *flags)

    def verifier(self, listen, kvcache, *flags):
        where = (f"--listen={listen}", f"--kvcache-address={kvcache}")
        return self.start("verifier", self.model, *where, *flags)

    def gateway(self, *flags):
        port = free_port()
        process = self.start("gateway", self.model, f"--port={port}", *flags)
        process.address = f"127.0.0.1:{port}"
        return process

    def client(self, gateway):
        with Network().channel(gateway.address) as channel:
            eventually(lambda: is_serving(channel), seconds=90)
        return self.enter_context(Client(gateway.address))
