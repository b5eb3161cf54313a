"""`draftmesh.serve`: a mesh that belongs to a Python program."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from draftmesh.config.options import ServeOptions
from draftmesh.config.sources import read_options
from draftmesh.errors import AlreadyReported, DraftmeshError
from draftmesh.tools.cli.main import refuse_misspelt_variables
from draftmesh.tools.launcher import LocalClient, LocalMesh


@contextmanager
def serving(model: str, flags: dict[str, Any]) -> Iterator[LocalClient]:
    refuse_misspelt_variables("serve")
    options = read_options(ServeOptions, {"model": model, "port": 0, "http_port": 0} | flags)
    with ExitStack() as stack:
        try:
            mesh = stack.enter_context(LocalMesh(options))
        except AlreadyReported:
            raise DraftmeshError("a service did not start; standard error has its reason") from None
        yield stack.enter_context(mesh.client())
