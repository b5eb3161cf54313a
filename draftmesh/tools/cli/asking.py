"""What the commands that send requests share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from draftmesh.client import DEFAULT_TARGET, Client
from draftmesh.config.flags import flag, integer, narrow, number, typed_flags
from draftmesh.config.options import ServeOptions
from draftmesh.errors import DraftmeshError
from draftmesh.tools.launcher import LocalMesh

_FOR_CLIENTS_TOO = {"api_key", "draft_tokens", "log_format", "log_level"}


@dataclass(frozen=True, kw_only=True)
class AskOptions(ServeOptions):
    """With --model, the flags of `serve` apply to the mesh that is started for the command."""

    model: str = flag("", "start a mesh for this Hugging Face name or folder")
    port: int = flag(0, "that mesh's gRPC port (default: a free one)", integer(0, 65535))
    http_port: int = flag(0, "its HTTP port (default: a free one)", integer(0, 65535))
    target: str | None = flag(
        None, f"or use this running mesh (default: {DEFAULT_TARGET})", metavar="HOST:PORT"
    )
    tls: bool = flag(False, "the target speaks TLS")
    ssl_ca_certs: str | None = flag(None, "TLS, trusting these certificates", metavar="FILE")
    adapter: str | None = flag(None, "ask this one of the mesh's --lora-modules", metavar="NAME")
    max_tokens: int | None = flag(None, "most tokens an answer", integer(1))
    temperature: float | None = flag(None, "0 is greedy (default: the model's)", number, "T")
    seed: int | None = flag(None, "repeats a sampled answer", integer(-(2**63), 2**63 - 1))
    raw: bool = flag(False, "continue the prompt as it stands, with no chat template")

    def sampling(self) -> dict[str, Any]:
        names = ("max_tokens", "temperature", "seed", "draft_tokens")
        return {name: getattr(self, name) for name in names}


@contextmanager
def connect(options: AskOptions) -> Iterator[Client]:
    if options.target or not options.model:
        for_mesh = {field.name for field in fields(ServeOptions)} - _FOR_CLIENTS_TOO
        for name in sorted(for_mesh.intersection(typed_flags(options))):
            raise DraftmeshError(
                f"--{name.replace('_', '-')} is for a mesh that this command starts; "
                "give --model to start one, or else --target alone"
            )
        key, tls = next(iter(options.api_key), None), options.ssl_ca_certs or options.tls
        with Client(options.target or DEFAULT_TARGET, api_key=key, tls=tls) as client:
            yield client
        return
    with LocalMesh(narrow(options, ServeOptions)) as mesh, mesh.client() as client:
        yield client
