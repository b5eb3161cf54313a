from collections.abc import Callable

from draftmesh.runtime.telemetry import metrics
from draftmesh.runtime.telemetry.traces import Trace
from draftmesh.v1.common_pb2 import Transfer
from kvcache_svc.pool import Pool

_TRANSFERS = metrics.counters(
    "draftmesh_transfers_total", "Pulls of blocks.", "outcome", "done failed corrupt late no_room"
)
_BYTES = metrics.counters(
    "draftmesh_transferred_bytes_total", "Pulled from prefill nodes.", "transport", "ipc grpc"
)


def watch(pools: dict[str, Pool]) -> None:
    def each(name: str, help: str, read: Callable[[Pool], int]) -> None:
        metrics.watch(name, help, ["pool"], lambda: {(n,): read(p) for n, p in pools.items()})

    def states() -> dict[tuple[str, ...], float]:
        counts: dict[tuple[str, ...], float] = {}
        for name, pool in pools.items():
            with pool.locked():
                total, free, idle = pool.blocks.total, pool.blocks.free, pool.blocks.policy.idle
                by_state = {"held": total - free, "cached": len(idle), "empty": free - len(idle)}
            counts |= {(name, state): count for state, count in by_state.items()}
        return counts

    metrics.watch("draftmesh_pool_blocks", "Cached ones are idle.", ["pool", "state"], states)
    each("draftmesh_pool_queried_blocks_total", "Sought on admission.", lambda p: p.queried)
    each("draftmesh_pool_hit_blocks_total", "Found on admission.", lambda p: p.hits)
    each("draftmesh_pool_evicted_blocks_total", "Evicted for room.", lambda p: p.blocks.evicted)
    each("draftmesh_pool_leases", "Open leases.", lambda p: len(p.leases))


def record_transfer(trace: Trace, started: int, ended: int, transfer: Transfer, size: int) -> None:
    _TRANSFERS[transfer.outcome].inc()
    if transfer.moved_blocks:
        _BYTES[transfer.transport].inc(transfer.moved_blocks * size)
    metrics.REQUEST_STAGES.labels("transfer").observe((ended - started) / 1e9)
    trace.span("transfer", started, ended, **{f.name: v for f, v in transfer.ListFields()})
