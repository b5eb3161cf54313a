"""The whole mesh on this host, a process for each service."""

import secrets
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Self

from draftmesh.client import Client
from draftmesh.config.options import PoolSize, ServeOptions
from draftmesh.errors import DraftmeshError
from draftmesh.runtime import host
from draftmesh.runtime.folders import owned_folder
from draftmesh.runtime.telemetry import export
from draftmesh.runtime.transport import join_address
from draftmesh.runtime.transport.network import Network
from draftmesh.runtime.transport.tls import front_identity
from draftmesh.tools.launcher.children import Children
from draftmesh.tools.launcher.loading import reporting_load
from draftmesh.tools.launcher.model_plan import Plan, plan_model, pools_of
from draftmesh.tools.launcher.services import plan_services, with_one_gateway
from draftmesh.tools.launcher.supervisor import Service, Supervisor

__all__ = ["LocalClient", "LocalMesh"]

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class LocalMesh:
    """A context manager: entering returns once the mesh serves, and leaving ends every process."""

    address: str  # the gateway's, for gRPC
    url: str  # and for HTTP
    addresses: dict[str, str]  # each service's private socket
    supervisor: Supervisor
    hints: list[str]  # suggestions for running faster
    drafting: list[str]  # for each model, what drafts and why

    def __init__(self, options: ServeOptions) -> None:
        self._options = options

    def __enter__(self) -> Self:
        # Validate first, so that a mistake is reported before the long downloads.
        options = self._options = _with_free_ports(self._options)
        _require_one_verifier_on_nodes(options)
        _require_own_names(options)
        tls = front_identity(options.ssl_certfile, options.ssl_keyfile)
        Network(options.mesh_tls_dir)
        export.protocol()

        with ExitStack() as stack:
            children = stack.enter_context(closing(Children()))
            children.start_early("verifier")  # importing torch takes longer than all the checks
            plans = [plan_model(each) for each in _separately(options)]
            pools = pools_of(plans, options.shm_dir, children.early_bytes())
            folder = owned_folder(options.shm_dir, "draftmesh.", secrets.token_hex(4))
            run_dir = str(stack.enter_context(folder))
            _services(plans, pools, run_dir)
            for plan in plans:
                plan.download()
                plan.choose_drafters()  # one may have come meanwhile
            pools = pools_of(plans, options.shm_dir, children.early_bytes())
            services = _services(plans, pools, run_dir)
            self.hints = list(dict.fromkeys(hint for plan in plans for hint in plan.hints))
            self.drafting = [plan.summary for plan in plans]
            self.addresses = {service.name: service.address for service in services}
            self.supervisor = Supervisor(services, 2 * options.heartbeat_timeout, children)
            stack.callback(self.supervisor.stop)
            with reporting_load(plans, self.supervisor):
                self.supervisor.start()
            self._cleanup = stack.pop_all()
        reachable = _LOOPBACK.get(options.host, options.host)
        self.address = join_address(reachable, options.port)
        self.url = f"{'https' if tls else 'http'}://{join_address(reachable, options.http_port)}"
        return self

    def client(self) -> "LocalClient":
        if self._options.node_rank:
            raise DraftmeshError("only node 0 takes requests; run `draftmesh serve` on the others")
        return LocalClient(self, next(iter(self._options.api_key), None))

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()


class LocalClient(Client):
    """On the gateway's private socket, which needs no certificate."""

    def __init__(self, mesh: LocalMesh, api_key: str | None) -> None:
        super().__init__(mesh.addresses["gateway"], api_key=api_key)
        self.address, self.url = mesh.address, mesh.url  # for other clients, of gRPC and of HTTP


def _services(plans: list[Plan], pools: list[tuple[PoolSize, ...]], run_dir: str) -> list[Service]:
    return with_one_gateway(
        [
            plan_services(
                p.options, run_dir, p.target, p.draft, p.head, its, number, p.chosen_by_auto
            )
            for number, (p, its) in enumerate(zip(plans, pools, strict=True))
        ]
    )


def _separately(options: ServeOptions) -> list[ServeOptions]:
    """Each model's options. Models that keep blocks in one folder share its size."""
    folders = [each.kv_disk_dir for each in options.models]
    return [
        replace(
            each,
            further_models=(),
            kv_disk_bytes=each.kv_disk_bytes // folders.count(each.kv_disk_dir),
            kv_host_bytes=each.kv_host_bytes // folders.count(each.kv_disk_dir),
        )
        for each in options.models
    ]


def _require_one_verifier_on_nodes(options: ServeOptions) -> None:
    verifiers = sum(each.verifiers + each.prefill for each in options.models)
    if any(each.parallelism.nodes > 1 for each in options.models) and verifiers > 1:
        raise DraftmeshError(
            "with --nnodes, `serve` runs one verifier; for more, run the services apart"
        )


def _require_own_names(options: ServeOptions) -> None:
    of_base = {name for each in options.models for name in each.served_names}
    owners: dict[str, ServeOptions] = {}
    for model in options.models:
        for name in (adapter.name for adapter in model.lora_modules):
            if name in of_base:
                raise DraftmeshError(f"{name} is the base model's name; rename the adapter")
            if owners.setdefault(name, model) is not model:
                raise DraftmeshError(f"two models have an adapter named {name}; rename one")


def _with_free_ports(options: ServeOptions) -> ServeOptions:
    """Checks that the ports are free; for 0, finds one that is."""
    if options.node_rank:  # it has no gateway
        return options
    if options.port == options.http_port != 0:
        raise DraftmeshError(
            f"gRPC (--port) and HTTP (--http-port) cannot share port {options.port}; "
            "what vLLM calls --port is --http-port here"
        )
    with (
        host.listen(options.host, options.port, "--port") as native,
        host.listen(options.host, options.http_port, "--http-port") as http,
    ):
        return replace(options, port=native.getsockname()[1], http_port=http.getsockname()[1])
