"""What the commands that send requests share."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from draftmesh.client import DEFAULT_TARGET, Client
from draftmesh.config.flags import dashed, flag, flags_of, narrow
from draftmesh.config.options import ServeOptions
from draftmesh.config.values import Count, File, Model, Port, between, spelt, with_home
from draftmesh.config.variables import variable
from draftmesh.errors import DraftmeshError
from draftmesh.runtime.textfile import unreadable
from draftmesh.tools.launcher import LocalMesh

Target = Annotated[str, spelt("HOST:PORT", "an address", with_home)]
Temperature = Annotated[float, spelt("T", "a number", float)]
Seed = Annotated[int, between(-(2**63), 2**63 - 1)]


@dataclass(frozen=True, kw_only=True)
class ClientOptions(ServeOptions):
    """With --model, the flags of `serve` apply to the mesh that is started for the command."""

    model: Model = flag("", "start a mesh for this Hugging Face name or folder")
    port: Port = flag(0, "that mesh's gRPC port (default: a free one)")
    http_port: Port = flag(0, "its HTTP port (default: a free one)")
    ssl_ca_certs: File | None = flag(None, "use TLS, trusting these certificates")

    def mesh_flag(self, but: Iterable[str], also: Iterable[str] = ()) -> str | None:
        """A flag that was given, not by the environment, and that only a mesh of ours can take."""
        flags = flags_of(type(self))
        names = {*flags_of(ServeOptions), *also} - {"api_key", "log_format", "log_level", *but}
        if variable("model"):  # a name may follow from it
            names.discard("served_model_name")
        changed = (name for name in sorted(names) if getattr(self, name) != flags[name].default)
        return next((dashed(name) for name in changed if not variable(name)), None)


@dataclass(frozen=True, kw_only=True)
class TargetOptions(ClientOptions):
    target: Target | None = flag(None, f"or use this running mesh (default: {DEFAULT_TARGET})")
    tls: bool = flag(False, "the target speaks TLS")

    @property
    def starts_mesh(self) -> bool:
        return bool(self.model) and not self.target

    def refuse_mesh_flags(self, but: Iterable[str]) -> None:
        if unusable := self.mesh_flag(but):
            raise DraftmeshError(
                f"{unusable} is for a mesh that this command starts; "
                "give --model to start one, or else --target alone"
            )

    def target_client(self) -> Client:
        key, tls = next(iter(self.api_key), None), self.ssl_ca_certs or self.tls
        return Client(self.target or DEFAULT_TARGET, api_key=key, tls=tls)


@dataclass(frozen=True, kw_only=True)
class AskOptions(TargetOptions):
    adapter: str | None = flag(None, "ask this one of the mesh's adapters or models")
    max_tokens: Count | None = flag(None, "most tokens an answer")
    temperature: Temperature | None = flag(None, "0 is greedy (default: the model's)")
    seed: Seed | None = flag(None, "repeats a sampled answer")
    raw: bool = flag(False, "continue the prompt as it stands, with no chat template")

    def sampling(self) -> dict[str, Any]:
        names = ("max_tokens", "temperature", "seed", "draft_tokens")
        return {name: getattr(self, name) for name in names}


@contextmanager
def connect(options: AskOptions) -> Iterator[Client]:
    if not options.starts_mesh:
        options.refuse_mesh_flags(but=["draft_tokens"])
        with options.target_client() as client:
            yield client
        return
    with LocalMesh(narrow(options, ServeOptions)) as mesh, mesh.client() as client:
        yield client


def read_image(name: str) -> bytes:
    """A terminal quotes or escapes the name of a file that is dropped on it."""
    if not os.path.exists(name):  # noqa: PTH110 - pathlib raises for a name that is too long
        name = re.sub(r"\\(.)", r"\1", re.sub(r"""^(['"])(.*)\1$""", r"\2", name))
    try:
        return Path(os.path.expanduser(name)).read_bytes()  # noqa: PTH111
    except OSError as error:
        raise unreadable(name, error) from None
