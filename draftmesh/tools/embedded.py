"""`draftmesh.serve`: a mesh that belongs to a Python program."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from draftmesh.config.options import ServeOptions
from draftmesh.errors import AlreadyReported, DraftmeshError
from draftmesh.tools.cli.config import as_flags
from draftmesh.tools.cli.main import parse
from draftmesh.tools.launcher import LocalClient, LocalMesh


@contextmanager
def serving(model: str, flags: dict[str, Any]) -> Iterator[LocalClient]:
    _, options = parse(["serve", *as_flags({"port": 0, "http_port": 0} | flags), "--", model])
    assert isinstance(options, ServeOptions)
    with ExitStack() as stack:
        try:
            mesh = stack.enter_context(LocalMesh(options))
        except AlreadyReported:
            raise DraftmeshError("a service did not start; standard error has its reason") from None
        yield stack.enter_context(mesh.client())
