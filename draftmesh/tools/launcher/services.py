"""The services that `serve` starts, and how they find each other."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from draftmesh.config import drafters as methods
from draftmesh.config.flags import narrow
from draftmesh.config.options import (
    DRAFT_POOL,
    DrafterOptions,
    GatewayOptions,
    KVCacheOptions,
    PoolSize,
    ServeOptions,
    ServiceOptions,
    VerifierOptions,
)
from draftmesh.errors import DraftmeshError
from draftmesh.model.checkpoint import AnyCheckpoint, Checkpoint
from draftmesh.model.checkpoint.heads import HeadCheckpoint
from draftmesh.runtime.host import MAX_SOCKET_PATH_BYTES, address_towards, listen
from draftmesh.runtime.telemetry.admin import SOCKET_SUFFIX
from draftmesh.runtime.transport import join_address
from draftmesh.tools.launcher.device_map import map_devices
from draftmesh.tools.launcher.supervisor import Service


def _numbered(name: str, count: int) -> list[str]:
    return [name, *(f"{name}{number}" for number in range(2, count + 1))][:count]


def _address_for_node_0(options: ServeOptions) -> str | None:
    """Where node 0 reaches the KV-cache service of a later node."""
    if not options.node_rank:
        return None
    with listen(address_towards(options.master_addr), 0, "--master-addr") as probe:
        return join_address(*probe.getsockname()[:2])


def plan_services(
    options: ServeOptions,
    run_dir: str,
    target: AnyCheckpoint,
    draft: Checkpoint | None,
    head: HeadCheckpoint | None,
    pools: tuple[PoolSize, ...],
    number: int = 0,
    chosen_by_auto: bool = False,
) -> list[Service]:
    """One model's, in the order to start them. `number` is its place among the mesh's models.

    The first verifier's KV-cache service has the draft pool too.
    """
    services, model_name = [], options.served_names[0]
    prefix = f"model{number + 1}-" if number else ""
    adapters = [Path(adapter.path) for adapter in options.lora_modules]
    files = {"verifier": [target.location, *adapters], "gateway": [target.location]}
    if head:
        files["verifier"].append(head.files.location)
    if options.chat_template and os.path.isfile(options.chat_template):  # noqa: PTH113
        files["gateway"].append(Path(options.chat_template))

    def at(name: str) -> str:
        if len(os.fsencode(path := f"{run_dir}/{name}")) > MAX_SOCKET_PATH_BYTES:
            raise DraftmeshError(
                f"--shm-dir is too long: the path of a socket in it, {path}, may have "
                f"{MAX_SOCKET_PATH_BYTES} bytes; give a shorter folder, or a short link to this one"
            )
        return f"unix:{path}"

    def add(name: str, command: str, kind: type[ServiceOptions], **fields: object) -> None:
        admin = at(name + SOCKET_SUFFIX)
        its_options = narrow(options, kind, run_dir=run_dir, admin_address=admin, **fields)
        saves = command == "kvcache" and options.kv_disk_dir
        saving_seconds = options.kv_transfer_timeout if saves else 0
        # A trainer may write over them. The gateway keeps out a verifier that restarts on others.
        read = [] if options.admin_key else files.get(command, [])
        services.append(
            Service(name, command, its_options, at(name), saving_seconds, read, (model_name,))
        )

    # Services get paths, so that they need no network and all read one revision.
    model = {"model": str(target.location), "revision": None}
    folders = {"model": draft.location} if draft else {}
    folders |= dict.fromkeys(methods.HEAD_KINDS, head.files.location) if head else {}
    specs = tuple(
        str(replace(each, argument=each.argument and str(folders.get(each.method, each.argument))))
        for each in options.drafters
    )
    verifiers = _numbered(f"{prefix}verifier", options.verifiers)
    only_decode = ("self", methods.SIBLING)
    for_prefill = tuple(spec for spec in specs if spec.partition(":")[0] not in only_decode)
    prefills = _numbered(f"{prefix}prefill", options.prefill)
    device_map, exposed = map_devices(options), _address_for_node_0(options)
    for name, device in zip(verifiers + prefills, device_map.verifiers, strict=True):
        first = name == verifiers[0]
        cache = f"{prefix}kvcache" if first else f"{name}-kvcache"
        its_pools = tuple(pool for pool in pools if first or pool.name != DRAFT_POOL)
        if its_pools:
            add(
                cache,
                "kvcache",
                KVCacheOptions,
                shm_dir=run_dir,
                pool=its_pools,
                listen=at(cache),
                also_listen=exposed,
                advertise_address=exposed,
                device=device.partition(":")[0],
                # A folder of its own, so that it finds its blocks in whatever order they all start.
                kv_disk_dir=options.kv_disk_dir and f"{options.kv_disk_dir}/{name}",
                kv_disk_bytes=options.kv_disk_bytes // len(device_map.verifiers),
                kv_host_bytes=options.kv_host_bytes // len(device_map.verifiers),
            )
        add(
            name,
            "verifier",
            VerifierOptions,
            **model,
            kvcache_address=at(cache),
            listen=at(name),
            drafter=specs if name in verifiers else for_prefill or (methods.NONE,),
            allow_changes=bool(options.admin_key),
            chosen_by_auto=chosen_by_auto,
            found_mmproj=options.found_mmproj,
            device=device,
        )
    if options.node_rank:
        return services
    drafters = [f"{prefix}drafter"] if options.drafters.methods_in(methods.Service.DRAFTER) else []
    for name in drafters:
        where = {"kvcache_address": at(f"{prefix}kvcache"), "listen": at(name)}
        add(
            name,
            "drafter",
            DrafterOptions,
            **model,
            **where,
            drafter=specs,
            device=device_map.draft,
            draft_ahead=options.draft_ahead or device_map.draft_apart,
        )
    add(
        "gateway",
        "gateway",
        GatewayOptions,
        **model,
        served_model_name=model_name,
        verifier_address=tuple(map(at, verifiers)),
        prefill_address=tuple(map(at, prefills)),
        drafter_address=tuple(map(at, drafters)),
    )
    return services


def with_one_gateway(meshes: Sequence[list[Service]]) -> list[Service]:
    """Joins the services of several models. The first one's gateway takes over the others' jobs."""
    if len(meshes) == 1:
        return meshes[0]
    first, *further = gateways = [services[-1] for services in meshes]
    assert isinstance(first.options, GatewayOptions)
    tables = tuple(cast(GatewayOptions, each.options) for each in further)
    gateway = replace(
        first,
        options=replace(first.options, further_models=tables),
        files=[file for each in gateways for file in each.files],
        models=[model for each in gateways for model in each.models],
    )
    return [*(worker for services in meshes for worker in services[:-1]), gateway]
