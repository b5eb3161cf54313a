"""LLM serving with exact speculative decoding, as a mesh of gRPC services."""

from importlib import import_module
from typing import TYPE_CHECKING

from draftmesh.errors import DraftmeshError

__all__ = ["AsyncClient", "Client", "DraftmeshError", "join", "serve", "serve_drafter"]

if TYPE_CHECKING:
    from draftmesh.client import AsyncClient, Client, join
    from draftmesh.drafting.function import serve_drafter
    from draftmesh.tools.embedded import serve
else:
    # Imported on first use, since the command cannot handle Ctrl-C before this file has run.
    _MODULES = {"serve": "tools.embedded", "serve_drafter": "drafting.function"}

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'draftmesh' has no attribute {name!r}")
        return getattr(import_module(f"draftmesh.{_MODULES.get(name, 'client')}"), name)

    def __dir__() -> list[str]:
        return [*globals().keys() | __all__]
