import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from grpc import ServicerContext, StatusCode

from draftmesh.errors import DraftmeshError
from draftmesh.runtime import cuda
from draftmesh.runtime.telemetry.traces import Trace
from draftmesh.v1 import kvcache_pb2 as pb
from draftmesh.v1 import kvcache_pb2_grpc
from draftmesh.v1.common_pb2 import Lease, PoolId
from kvcache_svc import pieces, telemetry
from kvcache_svc.allocator import Allocator
from kvcache_svc.blocks import Exhausted
from kvcache_svc.leases import NoLease
from kvcache_svc.lenders import SERVICE
from kvcache_svc.memory import BlockLayout, spans_of
from kvcache_svc.pool import Pool
from kvcache_svc.tiers.copier import Copier
from kvcache_svc.transfer import Transfers

_MAX_KEY_BYTES = 64
_CODES = {
    Exhausted: StatusCode.RESOURCE_EXHAUSTED,
    NoLease: StatusCode.NOT_FOUND,
    ValueError: StatusCode.INVALID_ARGUMENT,
    DraftmeshError: StatusCode.FAILED_PRECONDITION,
    AssertionError: StatusCode.INTERNAL,
}


class Servicer(kvcache_pb2_grpc.KVCacheServiceServicer):
    def __init__(
        self,
        pools: dict[str, Pool],
        epoch: int,
        address: str,
        allocator: Allocator,
        transfers: Transfers,
        copier: Copier,
    ) -> None:
        self._pools = pools
        self._epoch = epoch
        self._address = address
        self._namespaces = cuda.namespaces()
        self._allocator = allocator
        self._transfers = transfers
        self._copier = copier

    def add_to(self, server: grpc.Server) -> None:
        kvcache_pb2_grpc.add_KVCacheServiceServicer_to_server(self, server)
        # ReadLease yields serialized bytes (see `pieces`), so it has no serializer.
        read: Any = grpc.unary_stream_rpc_method_handler(
            self.ReadLease, pb.ReadLeaseRequest.FromString
        )
        server.add_registered_method_handlers(SERVICE, {"ReadLease": read})

    def DescribePool(
        self, request: pb.DescribePoolRequest, context: ServicerContext
    ) -> pb.DescribePoolResponse:
        pool_id = PoolId(name=request.name, epoch=self._epoch)
        with self._using(pool_id, context) as pool:
            if request.audit:
                pool.blocks.audit()
            return pb.DescribePoolResponse(
                pool=pool_id,
                path=str(pool.file.path),
                size_bytes=pool.memory.size_bytes if pool.memory else pool.size_bytes or 0,
                total_blocks=pool.blocks.total,
                free_blocks=pool.blocks.free,
                cached_blocks=len(pool.blocks.policy.cached),
                evicted_blocks=pool.blocks.evicted,
                leases=len(pool.leases),
            )

    def Attach(
        self, request: pb.AttachRequest, context: ServicerContext
    ) -> Iterator[pb.AttachResponse]:
        with self._using(request.pool, context) as pool:
            if request.block_bytes < 1:
                raise ValueError("a block has at least one byte")
            layout = BlockLayout(request.block_bytes, request.slices or 1, tuple(request.devices))
            writer = pb.Writer(pool=request.pool, id=pool.attach())
        ended = threading.Event()
        threading.Thread(target=_outlive, args=(pool, writer.id, ended), daemon=True).start()
        if not context.add_callback(ended.set):
            ended.set()
        with _statuses(context):
            self._allocator.provide(pool, layout, ended)
        with self._writing(writer, context):
            pool.set_layout(layout)
            response = pb.AttachResponse(
                total_blocks=pool.blocks.total,
                writer=writer,
                handles=pool.allocated.handles,
                namespaces=self._namespaces,
                address=self._address,
                has_tiers=bool(self._copier.stores(pool)),
            )
        yield response
        ended.wait()

    def Lookup(self, request: pb.LookupRequest, context: ServicerContext) -> pb.LookupResponse:
        with self._writing(request.writer, context) as pool:
            policy, stores = pool.blocks.policy, self._copier.stores(pool)

            def presence(key: bytes) -> pb.Presence.ValueType:
                if key in policy.cached:
                    return pb.PRESENCE_CACHED
                stored = any(key in store for store in stores)
                return pb.PRESENCE_STORED if stored else pb.PRESENCE_UNSPECIFIED

            cached = len(policy.match(request.keys))
            presences = map(presence, request.keys[cached:])
            return pb.LookupResponse(cached_blocks=cached, presences=presences)

    def Acquire(self, request: pb.AcquireRequest, context: ServicerContext) -> pb.AcquireResponse:
        started, keys = time.monotonic_ns(), request.keys[:]
        with self._writing(request.writer, context) as pool:
            if request.no_wait and not pool.prepare(request.count, keys):
                return pb.AcquireResponse(preparing=True)
            blocks, cached = pool.blocks.acquire(pool.writer, request.count, keys)
            queried, hits = len(keys), cached
            if request.HasField("reuse"):
                queried, hits = request.reuse.queried_blocks, request.reuse.cached_blocks
            pool.queried, pool.hits = pool.queried + queried, pool.hits + hits
        facts: dict[str, Any] = {"queried_blocks": queried, "cached_blocks": hits}
        Trace(request.traceparent).span(
            "cache lookup", started, pool=request.writer.pool.name, **facts
        )
        return pb.AcquireResponse(blocks=blocks, cached_blocks=cached)

    def Load(self, request: pb.LoadRequest, context: ServicerContext) -> pb.LoadResponse:
        started, blocks, keys = time.monotonic_ns(), request.blocks[:], request.keys[:]
        with self._writing(request.writer, context) as pool:
            pool.blocks.require_writable(pool.writer, blocks, _storable(keys))
        with _statuses(context):
            loaded = self._copier.load(pool, request.writer.id, blocks, keys)
        Trace(request.traceparent).span("cache load", started, pool=pool.name, loaded_blocks=loaded)
        return pb.LoadResponse(loaded_blocks=loaded)

    def Publish(self, request: pb.PublishRequest, context: ServicerContext) -> pb.PublishResponse:
        with self._writing(request.writer, context) as pool:
            pool.blocks.publish(
                pool.writer, request.blocks[:], _storable(request.keys[:]), request.start
            )
        return pb.PublishResponse()

    def Release(self, request: pb.ReleaseRequest, context: ServicerContext) -> pb.ReleaseResponse:
        with self._writing(request.writer, context) as pool:
            pool.blocks.release(pool.writer, request.blocks[:])
        return pb.ReleaseResponse()

    def Lend(self, request: pb.LendRequest, context: ServicerContext) -> pb.LendResponse:
        with self._writing(request.writer, context) as pool:
            lease = Lease(
                address=self._address,
                pool=request.writer.pool,
                id=pool.leases.lend(request.keys[:]),
                duration_ns=int(pool.leases.seconds * 1e9),
            )
        return pb.LendResponse(lease=lease)

    def Pull(self, request: pb.PullRequest, context: ServicerContext) -> pb.PullResponse:
        with self._writing(request.writer, context) as pool:
            started, keys = time.monotonic_ns(), _storable(request.keys[:])
        on_cancel: Any = context.add_callback
        transfer = self._transfers.pull(pool, request.lease, keys, on_cancel, request.traceparent)
        trace, ended = Trace(request.traceparent), time.monotonic_ns()
        telemetry.record_transfer(trace, started, ended, transfer, pool.layout.block_bytes)
        return pb.PullResponse(transfer=transfer)

    def DescribeLease(
        self, request: pb.DescribeLeaseRequest, context: ServicerContext
    ) -> pb.DescribeLeaseResponse:
        with self._using(request.lease.pool, context) as pool:
            loan = pool.leases.find(request.lease.id)
            return pb.DescribeLeaseResponse(
                blocks=loan.blocks,
                keys=loan.keys,
                block_bytes=pool.layout.block_bytes,
                path=str(pool.file.path),
                slices=pool.layout.slices,
                handles=pool.allocated.handles,
                namespaces=self._namespaces,
                size_bytes=pool.allocated.size_bytes,
            )

    def ReadLease(self, request: pb.ReadLeaseRequest, context: ServicerContext) -> Iterator[bytes]:  # type: ignore[override]
        with self._using(request.lease.pool, context) as pool:
            lent = pool.leases.find(request.lease.id).blocks
            if not 0 <= request.start <= request.end <= len(lent):
                raise ValueError(f"start and end must be in order, from 0 to {len(lent)}")
            memory, blocks = pool.allocated, lent[request.start : request.end]
            spans = spans_of(memory, blocks, pool.layout.block_bytes)
        for piece in pieces.send(memory, spans):
            # Once the lease has ended, the blocks may be another tenant's.
            with self._using(request.lease.pool, context):
                pool.leases.find(request.lease.id)
            yield piece

    def EndLease(
        self, request: pb.EndLeaseRequest, context: ServicerContext
    ) -> pb.EndLeaseResponse:
        with self._using(request.lease.pool, context) as pool:
            pool.leases.end(request.lease.id)
        return pb.EndLeaseResponse()

    @contextmanager
    def _writing(self, writer: pb.Writer, context: ServicerContext) -> Iterator[Pool]:
        with self._using(writer.pool, context) as pool:
            if writer.id != pool.writer:
                context.abort(StatusCode.FAILED_PRECONDITION, "the pool has another writer")
            yield pool

    @contextmanager
    def _using(self, pool_id: PoolId, context: ServicerContext) -> Iterator[Pool]:
        """Finds and locks a pool, and turns its errors into status codes."""
        if pool_id.epoch != self._epoch:
            context.abort(StatusCode.FAILED_PRECONDITION, "the KV-cache service has restarted")
        if pool_id.name not in self._pools:
            name = pool_id.name[:100]
            context.abort(
                StatusCode.NOT_FOUND,
                f"the KV-cache service has no pool {name!r}; start it with --pool {name}=SIZE",
            )
        pool = self._pools[pool_id.name]
        with _statuses(context), pool.locked():
            yield pool


@contextmanager
def _statuses(context: ServicerContext) -> Iterator[None]:
    try:
        yield
    except tuple(_CODES) as error:
        context.abort(next(_CODES[kind] for kind in _CODES if isinstance(error, kind)), str(error))


def _storable(keys: list[bytes]) -> list[bytes]:
    if len(set(keys)) < len(keys) or max(map(len, keys), default=0) > _MAX_KEY_BYTES:
        raise ValueError(f"keys must differ, and have {_MAX_KEY_BYTES} bytes at most")
    return keys


def _outlive(pool: Pool, writer: int, ended: threading.Event) -> None:
    """Takes a writer's blocks back once its call has ended and its lock is gone."""
    ended.wait()
    with pool.locked():
        pool.connected = False
        pool.changed.notify_all()
    while pool.writer == writer:
        with pool.locked():
            if pool.writer == writer and not pool.file.has_writer():
                pool.detach()
        time.sleep(0.05)
