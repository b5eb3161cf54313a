"""How full a verifier's pools are, for its heartbeats. Only the KV-cache service knows."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc

from draftmesh.v1.kvcache_pb2 import DescribePoolRequest
from draftmesh.v1.kvcache_pb2_grpc import KVCacheServiceStub

_TIMEOUT_SECONDS = 5


class CacheUsage:
    def __init__(self, channel: grpc.Channel, pools: Sequence[str]) -> None:
        self._describe = KVCacheServiceStub(channel).DescribePool
        self._usage = dict.fromkeys(pools, 0.0)
        self._calls: dict[str, Any] = {}

    def read(self, is_idle: bool) -> float:
        """The share of blocks that are held. It never waits, so it is one reading behind."""
        for name in self._usage:
            if is_idle:
                self._usage[name] = 0
            elif name not in self._calls or self._calls[name].done():
                request = DescribePoolRequest(name=name)
                self._calls[name] = self._describe.future(request, timeout=_TIMEOUT_SECONDS)
                self._calls[name].add_done_callback(lambda call, name=name: self._note(name, call))
        return sum(self._usage.values()) / len(self._usage)

    def _note(self, name: str, call: Any) -> None:
        with suppress(grpc.RpcError, grpc.FutureCancelledError):  # the last reading stays
            pool = call.result()
            self._usage[name] = 1 - pool.free_blocks / max(1, pool.total_blocks)
