"""`draftmesh.serve`: a mesh that belongs to a Python program."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from draftmesh.config.options import ServeOptions
from draftmesh.config.sources import read_options
from draftmesh.errors import AlreadyReported, DraftmeshError
from draftmesh.tools.cli.main import refuse_misspelt_variables
from draftmesh.tools.launcher import LocalClient, LocalMesh


@contextmanager
def serve(model: str | os.PathLike[str], **flags: Any) -> Iterator[LocalClient]:
    """Runs a mesh for the length of a `with` block, and gives its client.

    The keywords are the flags of `draftmesh serve`; a list repeats one. Ports are free ones, unless
    given. The client also has the mesh's gRPC `address` and HTTP `url`.
    """
    refuse_misspelt_variables("serve")
    given = {"model": os.fspath(model), "port": 0, "http_port": 0} | flags
    options = read_options(ServeOptions, given)
    with ExitStack() as stack:
        try:
            mesh = stack.enter_context(LocalMesh(options))
        except AlreadyReported:
            raise DraftmeshError("a service did not start; standard error has its reason") from None
        yield stack.enter_context(mesh.client())
