import sys
import time

from draftmesh.config.options import ServeOptions
from draftmesh.errors import one_line
from draftmesh.runtime import process
from draftmesh.tools.launcher import LocalMesh


def _news(options: ServeOptions, mesh: LocalMesh) -> list[str]:
    if options.node_rank:
        return [f"node {options.node_rank} is ready; requests go to {options.master_addr}"]
    with mesh.client() as client:
        first, *further = (client.model_info(each.served_names[0]) for each in options.models)
    return [
        f"serving {one_line(first.name)} on {mesh.address} (gRPC) and {mesh.url}, "
        f"with a context of {first.max_model_len} tokens; {one_line(mesh.drafting[0])}; "
        f"the dashboard is at {mesh.url}/dashboard",
        *(
            f"also serving {one_line(each.name)}, with a context of {each.max_model_len} tokens; "
            f"{one_line(drafting)}"
            for each, drafting in zip(further, mesh.drafting[1:], strict=True)
        ),
        *map(one_line, mesh.hints),
    ]


def run(options: ServeOptions) -> None:
    with LocalMesh(options) as mesh:
        news, terminated = _news(options, mesh), process.catch_sigterm()
        for line in news:
            print(f"draftmesh: {line}", file=sys.stderr, flush=True)
        while not terminated():
            if mesh.supervisor.failure:
                raise mesh.supervisor.failure
            time.sleep(0.1)
        front = "verifier" if options.node_rank else "gateway"
        mesh.supervisor.drain(front, options.drain_timeout + 2)
