"""LLM serving with exact speculative decoding, as a mesh of gRPC services."""

import os
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from draftmesh.client import AsyncClient, Client, join
from draftmesh.drafting.function import serve_drafter
from draftmesh.errors import DraftmeshError

if TYPE_CHECKING:
    from draftmesh.tools.launcher import LocalClient

__all__ = ["AsyncClient", "Client", "DraftmeshError", "join", "serve", "serve_drafter"]


def serve(model: str | os.PathLike[str], **flags: Any) -> AbstractContextManager["LocalClient"]:
    """Runs a mesh for the length of a `with` block, and gives its client.

    The keywords are the flags of `draftmesh serve`; a list repeats one. Ports are free ones, unless
    given. The client also has the mesh's gRPC `address` and HTTP `url`.
    """
    from draftmesh.tools.embedded import serving  # a program that is only a client needs none of it

    return serving(os.fspath(model), flags)
