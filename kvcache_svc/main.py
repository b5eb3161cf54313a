import secrets
import socket
import threading
import time

import grpc

from draftmesh.config.options import TARGET_POOL, KVCacheOptions
from draftmesh.errors import DraftmeshError
from draftmesh.runtime import cuda, host, process
from draftmesh.runtime.transport.health import Health
from draftmesh.runtime.transport.network import Network
from draftmesh.runtime.transport.server import serving
from kvcache_svc import telemetry
from kvcache_svc.allocator import AUTO_ON_HOST, Allocator
from kvcache_svc.lenders import Lenders
from kvcache_svc.neighbours import Neighbours
from kvcache_svc.pool import Pool
from kvcache_svc.servicer import Servicer
from kvcache_svc.shared_memory import PoolFile, pool_folder
from kvcache_svc.tiers.copier import Copier
from kvcache_svc.tiers.disk import DiskStore
from kvcache_svc.tiers.host import HostStore
from kvcache_svc.transfer import Transfers


def _reachable(listen: str) -> str:
    name, _, port = listen.rpartition(":")
    return f"{socket.gethostname()}:{port}" if name in ("0.0.0.0", "[::]") else listen


def _on_host(options: KVCacheOptions) -> bool:
    return options.device == "cpu" or (options.device == "auto" and not cuda.device_count())


def _check_room(options: KVCacheOptions, sizes: dict[str, int | None]) -> None:
    """With a GPU, only its worker knows where a pool goes, so the allocator checks then."""
    if options.device == "cuda":
        cuda.require_devices(1)
    elif _on_host(options):
        for name, size in sizes.items():
            if size is None:
                raise DraftmeshError(AUTO_ON_HOST.format(name))
        host.require_shm(options.shm_dir, sum(filter(None, sizes.values())))


def _stores(options: KVCacheOptions) -> tuple[HostStore | None, DiskStore | None]:
    if not options.kv_disk_dir:
        return None, None
    in_memory = HostStore(options.kv_host_bytes) if options.kv_host_bytes else None
    return in_memory, DiskStore(options.kv_disk_dir, options.kv_disk_bytes)


def _preallocate(pools: dict[str, Pool], stored_bytes: int) -> None:
    """New pages can take longer to get than a disk's blocks, so get them while the model loads."""
    for pool in pools.values():
        wanted = min(pool.size_bytes or 0, stored_bytes)
        threading.Thread(target=pool.file.preallocate, args=(wanted,), daemon=True).start()


def run(options: KVCacheOptions) -> None:
    sizes = {pool.name: pool.size_bytes for pool in options.pool}
    if not sizes:
        raise DraftmeshError(f"there is no pool to serve; give one, as --pool {TARGET_POOL}=2GiB")
    host.keep_freed_memory()  # for transfers by gRPC
    epoch = secrets.randbits(64)
    with pool_folder(options.shm_dir, epoch) as folder:
        _check_room(options, sizes)
        pools = {
            name: Pool(PoolFile(folder / name), size, options.kv_transfer_timeout)
            for name, size in sizes.items()
        }
        address = options.advertise_address or _reachable(options.listen)
        network = Network(options.mesh_tls_dir)
        lenders = Lenders(network, options.listen, options.pull_from)
        neighbours = Neighbours(pools.values())
        transfers = Transfers(options.kv_transport, lenders, neighbours)
        allocator = Allocator(pools.values(), options.gpu_memory_utilization)
        in_memory, disk = _stores(options)
        if disk and _on_host(options):
            _preallocate(pools, disk.used_bytes)
        copier = Copier(pools.values(), in_memory, disk, options.kv_transfer_timeout)
        process.exit_hooks.append(copier.finish)
        servicer = Servicer(pools, epoch, address, allocator, transfers, copier)
        telemetry.watch(pools)
        copier.watch()
        terminated = process.catch_sigterm()

        def add_to(server: grpc.Server) -> None:
            servicer.add_to(server)
            if options.also_listen:
                network.listen(server, options.also_listen)

        with serving(options, add_to, Health()):
            # A worker that is stopped at the same time needs its pool to drain.
            while (came := terminated()) is None or (
                any(pool.connected for pool in pools.values())
                and time.monotonic() < came + options.drain_timeout + 1
            ):
                neighbours.prune()
                time.sleep(0.1)
