"""Every service's options. `serve` has those of all four, and hands each its share."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from draftmesh.config.compute import ComputeFlags, LoraModule, ModelFlags, StepFlags
from draftmesh.config.drafting import DraftFlags, RoundFlags
from draftmesh.config.flags import REQUIRED, flag
from draftmesh.config.front import FrontFlags, RelayFlags, TextFlags
from draftmesh.config.images import ImageFlags
from draftmesh.config.pools import Pool, PoolFlags, PoolSize
from draftmesh.config.values import Address, Device, Folder, Seconds, Size, between, spelt

__all__ = ["ComputeFlags", "LoraModule", "PoolSize"]

TARGET_POOL, DRAFT_POOL = "target", "draft"
_VERIFIER, _DRAFTER, _KVCACHE = "127.0.0.1:50052", "127.0.0.1:50053", "127.0.0.1:50054"


def step_rows(given: int | None, on_gpus: bool) -> int:
    """--max-num-batched-tokens, or its default."""
    return given or (2048 if on_gpus else 256)


def target_pools(count: int) -> list[str]:
    """With data-parallel attention, each rank has one."""
    return [f"{TARGET_POOL}{rank or ''}" for rank in range(count)]


def dns_name(address: str) -> tuple[str, int] | None:
    """The name and port in `dns:NAME:PORT`."""
    match = re.fullmatch(r"dns:(?:///)?([^:/]+):(\d+)", address)
    return (match[1], int(match[2])) if match else None


def _network(text: str) -> str:
    return str(ipaddress.ip_network(text, strict=False))


Network = Annotated[str, spelt("CIDR", "a network such as 10.0.0.0/8", _network)]


@dataclass(frozen=True, kw_only=True)
class LogFlags:
    log_level: Literal["debug", "info", "warning", "error"] = flag("warning", "what to log")
    log_format: Literal["text", "json"] = flag("text", "a line of text, or a JSON object")


@dataclass(frozen=True, kw_only=True)
class PeerFlags(LogFlags):
    mesh_tls_dir: Folder | None = flag(None, "has tls.crt, tls.key and ca.crt, for mutual TLS")
    drain_timeout: Seconds = flag(25, "how long running answers have after SIGTERM")


@dataclass(frozen=True, kw_only=True)
class ServiceOptions(PeerFlags):
    run_dir: str | None = None  # set by `serve`: the folder to remove when standard input closes
    admin_address: Address | None = flag(
        None, "serve /metrics, /health and /live here, with no key and no TLS"
    )


@dataclass(frozen=True, kw_only=True)
class InnerOptions(ServiceOptions):
    listen: Address = flag(REQUIRED, "HOST:PORT or unix:PATH")


@dataclass(frozen=True, kw_only=True)
class ServedFlags(RelayFlags, TextFlags, FrontFlags, ModelFlags):
    """Of a command that takes several models. These are the first one's, and all the mesh's."""

    further_models: tuple[Any, ...] = ()  # each one's options, of the same class

    @property
    def models(self) -> tuple[Self, ...]:
        return (self, *self.further_models)

    @property
    def served_names(self) -> tuple[str, ...]:
        return (self.served_model_name or self.model, *self.served_model_alias)


@dataclass(frozen=True, kw_only=True)
class GatewayOptions(ServiceOptions, ServedFlags):
    further_models: tuple["GatewayOptions", ...] = ()  # typed, for `serve` to hand them over
    verifier_address: tuple[Address, ...] = flag(
        (_VERIFIER,), "a decoding verifier, or dns:NAME:PORT for all of a name"
    )
    prefill_address: tuple[Address, ...] = flag((), "the same for prefill nodes")
    drafter_address: tuple[Address, ...] = flag((), "the same for drafters")


@dataclass(frozen=True, kw_only=True)
class WorkerOptions(InnerOptions, ComputeFlags):
    kvcache_address: Address = flag(_KVCACHE, "this host's KV-cache service")


@dataclass(frozen=True, kw_only=True)
class VerifierOptions(ImageFlags, RoundFlags, StepFlags, WorkerOptions):
    listen: Address = flag(_VERIFIER, "HOST:PORT or unix:PATH")
    allow_changes: bool = flag(
        False, "load the weights and adapters that a gateway with --admin-key names, from any path"
    )
    chosen_by_auto: bool = False  # so a drafter that cannot be loaded must not fail the start

    @property
    def has_optional_head(self) -> bool:
        return self.chosen_by_auto and bool(self.drafters.head)


@dataclass(frozen=True, kw_only=True)
class DrafterOptions(DraftFlags, WorkerOptions):
    listen: Address = flag(_DRAFTER, "HOST:PORT or unix:PATH")


@dataclass(frozen=True, kw_only=True)
class KVCacheOptions(InnerOptions, PoolFlags):
    listen: Address = flag(_KVCACHE, "HOST:PORT or unix:PATH")
    device: Literal["auto", "cpu", "cuda"] = flag(
        "auto", "where pools are expected, so that a lack of memory or of a GPU shows at start"
    )
    advertise_address: Address | None = flag(None, "where other hosts reach it (default: --listen)")
    also_listen: str | None = None  # set by `serve` on a node after the first, for node 0
    pull_from: tuple[Network, ...] = flag((), "where prefill nodes are (default: private networks)")
    pool: tuple[Pool, ...] = flag(
        (),
        f"{TARGET_POOL} for a verifier, {DRAFT_POOL} for a draft model; on a GPU, SIZE can be auto",
    )


@dataclass(frozen=True, kw_only=True)
class ServeOptions(
    PeerFlags, PoolFlags, DraftFlags, RoundFlags, ImageFlags, StepFlags, ComputeFlags, ServedFlags
):
    verifiers: Annotated[int, between(1, 64)] = flag(1, "decoding verifiers")
    draft_device: Device | None = flag(None, "the draft model's (default: --device)")
    prefill: Annotated[int, between(0, 64)] = flag(0, "prefill-only verifiers, to disaggregate")
    kv_cache_memory_bytes: Size | None = flag(
        None, "for each verifier, with its share of the draft pool (default: half of what is free)"
    )
