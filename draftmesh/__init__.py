"""LLM serving with exact speculative decoding, as a mesh of gRPC services."""

from draftmesh.client import AsyncClient, Client, join
from draftmesh.drafting.function import serve_drafter
from draftmesh.errors import DraftmeshError

__all__ = ["AsyncClient", "Client", "DraftmeshError", "join", "serve_drafter"]
