"""The services that `serve` starts, and how they find each other."""

import os
from dataclasses import replace
from pathlib import Path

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
from draftmesh.model.checkpoint import Checkpoint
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
    target: Checkpoint,
    draft: Checkpoint | None,
    head: HeadCheckpoint | None,
    pools: tuple[PoolSize, ...],
) -> list[Service]:
    """In the order to start them. The first verifier's KV-cache service has the draft pool too."""
    services = []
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
        read = files.get(command, [])
        services.append(Service(name, command, its_options, at(name), saving_seconds, read))

    # Services get paths, so that they need no network and all read one revision.
    model = {"model": str(target.location), "revision": None}
    folders = {"model": draft.location} if draft else {}
    folders |= {head.config.kind: head.files.location} if head else {}
    specs = tuple(
        str(replace(each, argument=each.argument and str(folders.get(each.method, each.argument))))
        for each in options.drafters
    )
    verifiers = _numbered("verifier", options.verifiers)
    for_prefill = tuple(spec for spec in specs if spec != "self") or (methods.NONE,)
    prefills = _numbered("prefill", options.prefill)
    device_map, exposed = map_devices(options), _address_for_node_0(options)
    for name, device in zip(verifiers + prefills, device_map.verifiers, strict=True):
        first = name == verifiers[0]
        cache = "kvcache" if first else f"{name}-kvcache"
        its_pools = tuple(pool for pool in pools if first or pool.name != DRAFT_POOL)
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
            drafter=specs if name in verifiers else for_prefill,
            device=device,
        )
    if options.node_rank:
        return services
    drafters = ["drafter"] if options.drafters.methods_in(methods.Service.DRAFTER) else []
    for name in drafters:
        where = {"kvcache_address": at("kvcache"), "listen": at(name)}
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
        served_model_name=options.served_model_name or options.model,
        verifier_address=tuple(map(at, verifiers)),
        prefill_address=tuple(map(at, prefills)),
        drafter_address=tuple(map(at, drafters)),
    )
    return services
