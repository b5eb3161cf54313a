"""Real meshes, and answers in a form that compares bit for bit."""

import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from unittest import mock

import grpc
import openai

from draftmesh import Client, join
from draftmesh.runtime.transport.health import is_serving
from draftmesh.runtime.transport.network import Network
from draftmesh.tools import launcher
from draftmesh.tools.cli.main import parse
from draftmesh.tools.launcher import LocalMesh
from draftmesh.tools.launcher.model_files import ModelFiles
from draftmesh.tools.launcher.services import plan_services
from draftmesh.v1 import kvcache_pb2, kvcache_pb2_grpc
from support.commands import free_address

TRANSPORTS = ("frames", "grpc")


@dataclass
class Answer:
    text: str
    token_ids: list
    logprobs: list
    prompt_logprobs: list
    finish_reason: int
    # Of all the request's answers:
    completion_tokens: int
    speculation: object = field(compare=False)
    seed: int = field(compare=False)
    usage: object = field(compare=False)


def collect_n(responses):
    responses = list(responses)
    usage = responses[-1].usage
    indices = sorted({response.index for response in responses})
    return [
        Answer(
            text=whole.text,
            token_ids=list(whole.token_ids),
            logprobs=[entry.SerializeToString() for entry in whole.logprobs],
            prompt_logprobs=[entry.SerializeToString() for entry in whole.prompt_logprobs],
            finish_reason=whole.finish_reason,
            completion_tokens=usage.completion_tokens,
            speculation=usage.speculation,
            seed=whole.seed,
            usage=usage,
        )
        for whole in (join(r for r in responses if r.index == index) for index in indices)
    ]


def collect(responses):
    [answer] = collect_n(responses)
    return answer


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


class Mesh:
    def __init__(self, local, client):
        self.local, self.client, self.processes = local, client, local.supervisor.processes
        self.address = local.address

    def generate(self, prompt, **settings):
        return self.client.generate(prompt, timeout=120, **settings)

    def ask(self, prompt, **settings):
        return collect(self.generate(prompt, **settings))

    def ask_n(self, prompt, **settings):
        return collect_n(self.generate(prompt, **settings))

    def openai(self):
        return openai.OpenAI(base_url=f"{self.local.url}/v1", api_key="unused", max_retries=0)

    def pool(self, service="kvcache", name="target"):
        with grpc.insecure_channel(self.local.addresses[service]) as channel:
            request = kvcache_pb2.DescribePoolRequest(name=name, audit=True)
            stub = kvcache_pb2_grpc.KVCacheServiceStub(channel)
            return stub.DescribePool(request, wait_for_ready=True, timeout=60)

    def pools(self):
        return [
            self.pool(name, pool.name)
            for name, service in self.local.supervisor.services.items()
            for pool in getattr(service.options, "pool", ())
        ]

    def held_blocks(self):
        return sum(pool.total_blocks - pool.free_blocks + pool.leases for pool in self.pools())

    def audit(self):
        """Sooner than a lease expires, so one that was forgotten is seen."""
        eventually(lambda: self.held_blocks() == 0, seconds=15)

    def serves(self, service):
        with Network().channel(self.local.addresses[service]) as channel:
            return is_serving(channel) and service not in self.local.supervisor.starting

    def accept_changed_files(self, service):
        """Lets it restart on them, as it would with the services apart."""
        self.local.supervisor._files[service] = ModelFiles([])

    def retire(self, service):
        """Ends it for good."""
        self.local.supervisor.drain(service, 30)


def _plan_on_tcp(*arguments):
    """Workers listen on TCP, as the chart's do, so the gateway's streams to them are gRPC."""
    *services, gateway = plan_services(*arguments)
    moved = {s.address: free_address() for s in services if s.command != "kvcache"}
    for index, service in enumerate(services):
        if address := moved.get(service.address):
            options = replace(service.options, listen=address)
            services[index] = replace(service, address=address, options=options)
    addresses = {
        name: tuple(moved[each] for each in getattr(gateway.options, name))
        for name in ("verifier_address", "prefill_address", "drafter_address")
    }
    return [*services, replace(gateway, options=replace(gateway.options, **addresses))]


@contextmanager
def start_mesh(model, *flags, transport="frames"):
    """Takes the flags of `serve`. Checks at the end that every block has come back."""
    models = model if isinstance(model, list) else [str(model)]
    _, options = parse(["serve", *models, "--port=0", "--http-port=0", *map(str, flags)])
    plan = {"frames": plan_services, "grpc": _plan_on_tcp}[transport]
    with ExitStack() as stack:
        with mock.patch.object(launcher, "plan_services", plan):
            local = stack.enter_context(LocalMesh(options))
        mesh = Mesh(local, stack.enter_context(Client(local.address)))
        yield mesh
        mesh.audit()
