import time

from draftmesh.config.options import ServeOptions
from draftmesh.runtime import process
from draftmesh.runtime.host import format_bytes
from draftmesh.runtime.telemetry import status
from draftmesh.tools.launcher import LocalMesh
from draftmesh.v1.gateway_pb2 import GetModelInfoResponse


def _described(info: GetModelInfoResponse, drafting: str) -> str:
    its = info.resources
    facts = [
        f"device {its.device}",
        f"{its.kernels} kernels",
        f"a context of {info.max_model_len} tokens",
    ]
    facts += [f"a cache of {format_bytes(its.cache_bytes)}"] if its.cache_bytes else []
    facts += ["an image encoder"] if info.takes_images else []
    return f"with {', '.join(facts[:-1])} and {facts[-1]}; {drafting}"


def _news(options: ServeOptions, mesh: LocalMesh) -> list[str]:
    if options.node_rank:
        return [f"node {options.node_rank} is ready; requests go to {options.master_addr}"]
    with mesh.client() as client:
        first, *further = (client.model_info(each.served_names[0]) for each in options.models)
    return [
        f"serving {first.name} on {mesh.address} (gRPC) and {mesh.url}, "
        f"{_described(first, mesh.drafting[0])}; the dashboard is at {mesh.url}/dashboard",
        *(
            f"also serving {each.name}, {_described(each, drafting)}"
            for each, drafting in zip(further, mesh.drafting[1:], strict=True)
        ),
        *mesh.hints,
    ]


def run(options: ServeOptions) -> None:
    with LocalMesh(options) as mesh:
        news, terminated = _news(options, mesh), process.catch_sigterm()
        for line in news:
            status.log.info("%s", line)
        while not terminated():
            if mesh.supervisor.failure:
                raise mesh.supervisor.failure
            time.sleep(0.1)
        front = "verifier" if options.node_rank else "gateway"
        mesh.supervisor.drain(front, options.drain_timeout + 2)
