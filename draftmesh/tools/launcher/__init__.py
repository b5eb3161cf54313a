"""The whole mesh on this host, a process for each service."""

import secrets
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

from draftmesh.client import Client
from draftmesh.config.drafters import LOOKUPS, NONE
from draftmesh.config.options import LoraModule, ServeOptions
from draftmesh.drafting.defaults import default_drafters
from draftmesh.errors import DraftmeshError
from draftmesh.model import sharding
from draftmesh.model.checkpoint import Checkpoint
from draftmesh.model.checkpoint.adapters import held_weights, open_adapters
from draftmesh.model.checkpoint.chat_template import load_templates
from draftmesh.model.checkpoint.heads import find_head
from draftmesh.model.checkpoint.suggestions import suggest_draft_model
from draftmesh.model.checkpoint.vocabulary import Vocabulary, tokenizer_text
from draftmesh.runtime import host
from draftmesh.runtime.devices import gpus
from draftmesh.runtime.folders import owned_folder
from draftmesh.runtime.telemetry import export
from draftmesh.runtime.transport import join_address
from draftmesh.runtime.transport.network import Network
from draftmesh.runtime.transport.tls import front_identity
from draftmesh.tools.launcher.memory import plan_pools, total_bytes
from draftmesh.tools.launcher.services import plan_services
from draftmesh.tools.launcher.supervisor import Supervisor

__all__ = ["LocalClient", "LocalMesh"]

_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class LocalMesh:
    """A context manager: entering returns once the mesh serves, and leaving ends every process."""

    address: str  # the gateway's, for gRPC
    url: str  # and for HTTP
    addresses: dict[str, str]  # each service's private socket
    supervisor: Supervisor
    hints: list[str]  # suggestions for running faster

    def __init__(self, options: ServeOptions) -> None:
        self._options = options

    def __enter__(self) -> Self:
        # Validate first, so that a mistake is reported before the long downloads.
        options = self._options = _with_free_ports(self._options)
        if options.parallelism.nodes > 1 and options.verifiers + options.prefill > 1:
            raise DraftmeshError(
                "with --nnodes, `serve` runs one verifier; for more, run the services apart"
            )
        tls = front_identity(options.ssl_certfile, options.ssl_keyfile)
        Network(options.mesh_tls_dir)
        export.protocol()
        target = Checkpoint(options.model, options.revision)
        target.require_context(options.max_model_len)
        vocabulary = Vocabulary(target)
        load_templates(target.files, vocabulary.named_tokens, options.chat_template)
        drafts = options.drafters.draft_model and not options.node_rank
        draft = Checkpoint(str(options.drafters.draft_model)) if drafts else None
        if draft:
            tokenizer_text(draft)  # raises if it has no tokenizer
        head = find_head(options.drafters, target)
        if not options.drafter:
            mix = default_drafters(options, target.config, bool(head), host.free_memory_bytes())
            options = replace(options, drafter=mix)
        _require_own_names(options)
        adapters = open_adapters(options.lora_modules, target)
        on_disk = tuple(LoraModule(each.name, str(each.weights.parent)) for each in adapters)
        options = replace(options, lora_modules=on_disk)  # so that no service needs the Hub
        self.hints = _hints(options, target, vocabulary, drafted=bool(draft or head))
        del vocabulary
        host.return_freed_memory()
        head_config = head.config if head else None
        sharding.require_dividing(options.parallelism, target.name, target.config, head_config)
        plan = partial(
            plan_pools,
            target=target,
            draft=draft,
            free_memory=host.free_memory_bytes(),
            free_shm=host.free_shm_bytes(options.shm_dir),
            head=head_config,
            adapter_weights=held_weights(adapters),
        )
        try:
            pools = plan(options)
        except DraftmeshError:
            if self._options.drafter or "self" not in options.drafters:
                raise
            # A default must not take the memory that the user's own settings need.
            options = replace(options, drafter=tuple(s for s in options.drafter if s != "self"))
            pools = plan(options)
        host.require_shm(options.shm_dir, total_bytes(options, pools))

        with ExitStack() as stack:
            folder = owned_folder(options.shm_dir, "draftmesh.", secrets.token_hex(4))
            run_dir = str(stack.enter_context(folder))
            services = plan_services(options, run_dir, target, draft, head, pools)
            for checkpoint in filter(None, (target, draft)):
                checkpoint.download()
            if head:
                head.download()
            self.addresses = {service.name: service.address for service in services}
            self.supervisor = Supervisor(services, hang_seconds=2 * options.heartbeat_timeout)
            stack.callback(self.supervisor.stop)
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


def _hints(
    options: ServeOptions, target: Checkpoint, vocabulary: Vocabulary, drafted: bool
) -> list[str]:
    hints = []
    if (
        not drafted
        and NONE not in options.drafters
        and (small := suggest_draft_model(target, vocabulary))
    ):
        lookups = " ".join(f"--drafter {name}" for name in LOOKUPS)
        hints.append(f"a draft model may be faster still: --drafter model:{small} {lookups}")
    if options.device == "auto" and not gpus("auto") and Path("/dev/nvidiactl").exists():
        hints.append("this runs on the CPU, though there is a GPU; --device cuda says why")
    return hints


def _require_own_names(options: ServeOptions) -> None:
    of_base = (options.served_model_name or options.model, *options.served_model_alias)
    for adapter in options.lora_modules:
        if adapter.name in of_base:
            raise DraftmeshError(f"{adapter.name} is the base model's name; rename the adapter")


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
