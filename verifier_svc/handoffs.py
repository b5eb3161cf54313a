"""Disaggregated prefill: tracks sequences whose KV blocks are being lent or pulled."""

import time
from collections import deque
from collections.abc import Callable, Iterator

from draftmesh.kv.coordinator import Coordinator
from draftmesh.v1.common_pb2 import Lease, Transfer
from verifier_svc.sequence import Sequence


class Handoffs:
    def __init__(self, pools: list[Coordinator], wake: Callable[[], None]) -> None:
        self._pools = pools
        self._wake = wake
        self._lent: dict[Sequence, Lease] = {}
        self._pulling: dict[Sequence, Callable[[], object]] = {}  # values cancel the pull
        self._pulled: deque[tuple[Sequence, Transfer]] = deque()  # filled from other threads

    def lend(self, sequence: Sequence) -> Lease:
        """Call while the sequence still has its blocks."""
        self._lent[sequence] = self._pools[sequence.dp_rank].lend(sequence.table)
        return self._lent[sequence]

    def pull(self, sequence: Sequence) -> None:
        def done(transfer: Transfer) -> None:
            self._pulled.append((sequence, transfer))
            self._wake()

        sequence.in_transit = True
        self._pulling[sequence] = self._pools[sequence.dp_rank].pull(
            sequence.table, sequence.reusable, done
        )

    def arrivals(self) -> Iterator[Sequence]:
        """Yields the sequences whose pull has ended. A failed pull is only a cache miss."""
        while self._pulled:
            sequence, transfer = self._pulled.popleft()
            if self._pulling.pop(sequence, None):
                sequence.admission.transfer.CopyFrom(transfer)
                sequence.in_transit, sequence.queued_ns = False, time.monotonic_ns()
                yield sequence

    def cancel_pulls(self) -> None:
        """Cancels all pulls to free their blocks. Their sequences recompute their prompts."""
        for cancel in self._pulling.values():
            cancel()

    def close(self, sequence: Sequence) -> None:
        if cancel := self._pulling.pop(sequence, None):
            cancel()
        if lease := self._lent.pop(sequence, None):
            self._pools[sequence.dp_rank].end_lease(lease)
