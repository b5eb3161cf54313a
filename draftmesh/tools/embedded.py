"""`draftmesh.serve`: a mesh that belongs to a Python program."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from draftmesh.config.options import ServeOptions
from draftmesh.config.sources import read_options
from draftmesh.errors import AlreadyReported, DraftmeshError
from draftmesh.tools.cli.main import refuse_misspelt_variables
from draftmesh.tools.launcher import LocalClient, LocalMesh

_Model = str | os.PathLike[str] | Mapping[str, Any]


@contextmanager
def serve(model: _Model, *further_models: _Model, **flags: Any) -> Iterator[LocalClient]:
    """Runs a mesh for the length of a `with` block, and gives its client.

    The keywords are the flags of `draftmesh serve`; a list repeats one. Ports are free ones, unless
    given. The client also has the mesh's gRPC `address` and HTTP `url`. A model can be a dict of
    its own flags, as in `--config`.
    """
    refuse_misspelt_variables("serve")
    models = [m if isinstance(m, Mapping) else os.fspath(m) for m in (model, *further_models)]
    given = {"model": models, "port": 0, "http_port": 0} | flags
    options = read_options(ServeOptions, given)
    with ExitStack() as stack:
        try:
            mesh = stack.enter_context(LocalMesh(options))
        except AlreadyReported:
            raise DraftmeshError("a service did not start; standard error has its reason") from None
        yield stack.enter_context(mesh.client())
