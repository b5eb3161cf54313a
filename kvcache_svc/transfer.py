"""Copies a lease's blocks from another KV-cache service into a pool of this one."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grpc

from draftmesh.errors import DraftmeshError
from draftmesh.runtime.telemetry.logs import about
from draftmesh.runtime.transport import lease_seconds
from draftmesh.v1 import kvcache_pb2 as pb
from draftmesh.v1.common_pb2 import Lease, Transfer
from kvcache_svc import pieces
from kvcache_svc.blocks import Exhausted
from kvcache_svc.lenders import Lenders
from kvcache_svc.memory import BlockLayout, Memory, spans_of
from kvcache_svc.neighbours import Neighbours, OutOfReach
from kvcache_svc.pool import Pool

log = logging.getLogger(__name__)

_LATE = (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.NOT_FOUND)
OnCancel = Callable[[Callable[[], object]], object]  # registers a callback


class Transfers:
    def __init__(self, transport: str, lenders: Lenders, neighbours: Neighbours) -> None:
        self._transport = transport
        self._lenders = lenders
        self._neighbours = neighbours

    def pull(
        self, pool: Pool, lease: Lease, keys: Sequence[bytes], on_cancel: OnCancel, traceparent: str
    ) -> Transfer:
        """Publishes all that it moves or, if anything goes wrong, nothing."""
        try:
            return self._pull(pool, lease, keys, on_cancel)
        except grpc.RpcError as error:
            outcome, reason = "late" if error.code() in _LATE else "failed", error.details()
            if error.code() == grpc.StatusCode.CANCELLED:
                return Transfer(outcome=outcome)
        except pieces.Corrupt as error:
            outcome, reason = "corrupt", str(error)
        except Exhausted as error:
            outcome, reason = "no_room", str(error)
        except (ValueError, DraftmeshError) as error:
            outcome, reason = "failed", str(error)
        log.warning(
            "transfer from %.200s: %s, %s",
            lease.address,
            outcome,
            reason,
            extra=about("", traceparent),
        )
        return Transfer(outcome=outcome)

    def _pull(
        self, pool: Pool, lease: Lease, keys: Sequence[bytes], on_cancel: OnCancel
    ) -> Transfer:
        lender, deadline = self._lenders.at(lease.address), time.monotonic() + lease_seconds(lease)

        def left() -> float:
            return deadline - time.monotonic()

        lent = lender.stub.DescribeLease(pb.DescribeLeaseRequest(lease=lease), timeout=left())
        if keys and not lent.keys:
            raise Exhausted("the prefill node's pool could lend no more")
        keys = keys[: len(lent.blocks)]
        memory, layout = pool.allocated, pool.layout
        if (lent.slices or 1) != layout.slices:
            raise ValueError(
                f"its blocks have {lent.slices or 1} slices and this pool's {layout.slices}; "
                "give both verifiers the same parallel layout"
            )
        if lent.block_bytes != layout.block_bytes or lent.keys[: len(keys)] != list(keys):
            raise ValueError("its blocks are of another model, block size or prompt")
        source = self._source(lent, lease, pool)

        with _receiving(pool, layout, keys, left()) as missing:
            start, targets = len(keys) - len(missing), spans_of(memory, missing, lent.block_bytes)
            if source is not None:
                blocks = lent.blocks[start : len(keys)]
                memory.copy(targets, spans_of(source, blocks, lent.block_bytes))
            elif missing:
                request = pb.ReadLeaseRequest(lease=lease, start=start, end=len(keys))
                call = lender.read(request, timeout=left())
                on_cancel(call.cancel)
                pieces.receive(call, memory, targets)
            lender.stub.EndLease(pb.EndLeaseRequest(lease=lease), timeout=left())
        transport = "grpc" if source is None else "ipc"
        return Transfer(outcome="done", transport=transport, moved_blocks=len(missing))

    def _source(
        self, lent: pb.DescribeLeaseResponse, lease: Lease, pool: Pool
    ) -> Memory[Any] | None:
        """The lender's memory, or None to read it by gRPC."""
        if self._transport == "grpc":
            return None
        try:
            return self._neighbours.map(lent, lease.pool, pool)
        except OutOfReach as error:
            if self._transport == "ipc":
                raise ValueError(
                    f"its pool cannot be mapped from here ({error}); use --kv-transport grpc"
                ) from None
            log.debug("reading from %.200s by gRPC: %s", lease.address, error)
            return None


@contextmanager
def _receiving(
    pool: Pool, layout: BlockLayout, keys: Sequence[bytes], timeout: float
) -> Iterator[list[int]]:
    """Allocates blocks for the keys that are not cached, and publishes them on success."""
    holder = object()
    with pool.locked():
        # Answers to one prompt arrive together, and their blocks should move once.
        if not pool.changed.wait_for(lambda: pool.incoming.isdisjoint(keys), timeout):
            raise ValueError("another transfer of its blocks did not end")
        if pool.layout != layout:
            raise ValueError("this pool has a new writer, with other blocks")
        ledger = pool.blocks
        blocks, cached = ledger.acquire(holder, len(keys), keys)
        pool.incoming.update(keys[cached:])
    try:
        yield blocks[cached:]
        with pool.locked():
            ledger.publish(holder, blocks[cached:], keys[cached:], cached)
    finally:
        with pool.locked():
            ledger.drop(holder)
            pool.incoming.difference_update(keys[cached:])
            pool.changed.notify_all()
