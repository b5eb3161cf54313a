import sys
import time

from draftmesh.errors import one_line
from draftmesh.runtime import process
from draftmesh.runtime.options import ServeOptions
from draftmesh.tools.launcher import LocalMesh


def run(options: ServeOptions) -> None:
    with LocalMesh(options) as mesh:
        with mesh.client() as client:
            info = client.model_info()
        terminated = process.catch_sigterm()
        print(
            f"draftmesh: serving {one_line(info.name)} on {mesh.address} (gRPC) and {mesh.url}, "
            f"with a context of {info.max_model_len} tokens; "
            f"the dashboard is at {mesh.url}/dashboard",
            file=sys.stderr,
            flush=True,
        )
        for hint in mesh.hints:
            print(f"draftmesh: {hint}", file=sys.stderr, flush=True)
        while not terminated():
            if mesh.supervisor.failure:
                raise mesh.supervisor.failure
            time.sleep(0.1)
        mesh.supervisor.drain("gateway", options.drain_timeout + 2)
