"""A worker's connection to its pool: the memory, the writer's lock and the service's RPCs."""

import contextlib
import fcntl
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import grpc

from draftmesh.errors import DraftmeshError
from draftmesh.kv.service import Acquired, Preparing
from draftmesh.kv.slices import DeviceSlice, HostSlice, Slice
from draftmesh.runtime import cuda
from draftmesh.runtime.transport import lease_seconds
from draftmesh.v1 import kvcache_pb2 as pb
from draftmesh.v1.common_pb2 import Lease, Transfer
from draftmesh.v1.kvcache_pb2_grpc import KVCacheServiceStub

Request = TypeVar("Request")
Response = TypeVar("Response")

_LOCK_SECONDS = 1  # retry this long: the service briefly takes the lock to test for a writer
_PULL_GRACE_SECONDS = 1  # for the service to report that the lease's time is up
_REACH_SECONDS = 20
_LOADS = 8  # at a time
_ORDINARY = (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.NOT_FOUND)  # no room, no lease


class PoolClient:
    """Makes the calls of a pool's writer, from any host. It owns the channel.

    Publishing, releasing and lending take effect after the work that the caller's stream on `gpu`
    has so far.
    """

    def __init__(
        self,
        channel: grpc.Channel,
        attached: pb.AttachResponse,
        on_lost: Callable[[DraftmeshError], None],
        gpu: cuda.Device | None,
    ) -> None:
        self.attached, self.total_blocks, self.gpu = attached, attached.total_blocks, gpu
        self._channel, self._stub = channel, KVCacheServiceStub(channel)
        self._writer, self.has_tiers = attached.writer, attached.has_tiers
        self._on_lost = on_lost
        self._closing = False
        # One thread makes the calls, so that none overtakes another.
        self._calls = ThreadPoolExecutor(1)
        self._loads = ThreadPoolExecutor(_LOADS)

    def require_reachable(self) -> None:
        try:
            self._stub.Lookup(pb.LookupRequest(writer=self._writer), timeout=_REACH_SECONDS)
        except grpc.RpcError as error:
            raise DraftmeshError(
                f"cannot use another node's KV-cache service at {self.attached.address} "
                f"({error.details()}); node 0 must reach its --listen or --advertise-address"
            ) from None

    def lookup(self, keys: Sequence[bytes]) -> list[int]:
        request = pb.LookupRequest(writer=self._writer, keys=keys)
        response = self._calls.submit(self._call, self._stub.Lookup, request).result()
        if not response:
            return [pb.PRESENCE_UNSPECIFIED] * len(keys)
        return [*[pb.PRESENCE_CACHED] * response.cached_blocks, *response.presences]

    def acquire(
        self,
        count: int,
        keys: Sequence[bytes],
        traceparent: str = "",
        wait: bool = True,
        reuse: pb.Reuse | None = None,
    ) -> Future[Acquired]:
        def call() -> Acquired:
            request = pb.AcquireRequest(
                writer=self._writer,
                count=count,
                keys=keys,
                traceparent=traceparent,
                no_wait=not wait,
                reuse=reuse,
            )
            response = self._call(self._stub.Acquire, request) or pb.AcquireResponse()
            if response.preparing:
                raise Preparing
            return response.blocks[:], response.cached_blocks

        return self._calls.submit(call)

    def load(
        self, blocks: Sequence[int], keys: Sequence[bytes], traceparent: str = ""
    ) -> Future[int]:
        request = pb.LoadRequest(
            writer=self._writer, blocks=blocks, keys=keys, traceparent=traceparent
        )
        return self._loads.submit(
            lambda: (self._call(self._stub.Load, request) or pb.LoadResponse()).loaded_blocks
        )

    def publish(self, blocks: Sequence[int], keys: Sequence[bytes], start: int) -> None:
        request = pb.PublishRequest(writer=self._writer, blocks=blocks, keys=keys, start=start)
        self._after_device(self._stub.Publish, request)

    def release(self, blocks: Sequence[int]) -> None:
        request = pb.ReleaseRequest(writer=self._writer, blocks=blocks)
        self._after_device(self._stub.Release, request)

    def lend(self, keys: Sequence[bytes]) -> Lease:
        request = pb.LendRequest(writer=self._writer, keys=keys)
        response = self._after_device(self._stub.Lend, request).result()
        return response.lease if response else Lease()

    def end_lease(self, lease: Lease) -> None:
        self._calls.submit(self._call, self._stub.EndLease, pb.EndLeaseRequest(lease=lease))

    def pull(
        self,
        lease: Lease,
        keys: Sequence[bytes],
        on_done: Callable[[Transfer], None],
        traceparent: str = "",
    ) -> Callable[[], object]:
        def report(call: "grpc.Future[pb.PullResponse]") -> None:
            try:
                on_done(call.result().transfer)
            except (grpc.RpcError, grpc.FutureCancelledError):
                on_done(Transfer(outcome="failed"))

        call = self._stub.Pull.future(
            pb.PullRequest(writer=self._writer, lease=lease, keys=keys, traceparent=traceparent),
            timeout=lease_seconds(lease) + _PULL_GRACE_SECONDS,
        )
        call.add_done_callback(report)
        return call.cancel

    def close(self) -> None:
        self._closing = True
        self._calls.shutdown(wait=False, cancel_futures=True)
        self._loads.shutdown(wait=False, cancel_futures=True)
        self._channel.close()

    def _after_device(
        self, method: Callable[[Request], Response], request: Request
    ) -> Future[Response | None]:
        """Queues an RPC behind pending GPU work, which may still read or write the blocks."""
        if not self.gpu:
            return self._calls.submit(self._call, method, request)
        from draftmesh.kv.mapping import current_stream  # a pool on the host needs no torch

        wait = self.gpu.record(current_stream(self.gpu.ordinal))

        def call(request: Request) -> Response:
            wait()
            return method(request)

        return self._calls.submit(self._call, call, request)

    def _call(self, method: Callable[[Request], Response], request: Request) -> Response | None:
        try:
            return method(request)
        except grpc.RpcError as error:
            if error.code() not in _ORDINARY:  # worker and service may now disagree on ownership
                self._lose(f" ({error.details()})")
        except DraftmeshError as error:
            self._fail(f"the GPU has failed ({error}); restart this worker")
        except Exception as error:  # no one reads the future of a Publish or a Release
            self._lose(f" ({error!r})")
        return None

    def _lose(self, why: str) -> None:
        self._fail(f"lost the KV-cache service{why}; restart it and this worker")

    def _fail(self, message: str) -> None:
        if not self._closing:
            self._closing = True
            self._on_lost(DraftmeshError(message))


class Attachment(PoolClient):
    """Waits for this host's service, and calls `on_lost` if it goes away.

    A block is `slices` equal slices, one a rank. The other ranks must die with this process.
    `devices` are CUDA ordinals, one a slice. This process computes on `own_device`, by default the
    first of them. The pool of another data-parallel rank is not on it.
    """

    def __init__(
        self,
        channel: grpc.Channel,
        name: str,
        block_bytes: int,
        on_lost: Callable[[DraftmeshError], None],
        slices: int = 1,
        devices: Sequence[int] = (),
        own_device: int | None = None,
    ) -> None:
        stub, gpus = KVCacheServiceStub(channel), [cuda.device(ordinal) for ordinal in devices]
        gpu = next(iter(gpus), None) if own_device is None else cuda.device(own_device)
        with contextlib.ExitStack() as undo:
            undo.callback(channel.close)
            try:
                describe = pb.DescribePoolRequest(name=name)
                about = stub.DescribePool(describe, wait_for_ready=True)
                self._lock(about.path, name)
                undo.callback(self._file.close)
                request = pb.AttachRequest(pool=about.pool, block_bytes=block_bytes, slices=slices)
                request.devices.extend(each.uuid for each in gpus)
                stream = stub.Attach(request)
                attached = next(stream)
            except grpc.RpcError as error:
                raise DraftmeshError(error.details()) from None
            # A probe. On any other device it would cost this process a context.
            if gpu and gpu.ordinal == devices[0]:
                gpu.close(gpu.open(attached.handles[0], attached.namespaces))
            undo.pop_all()
        super().__init__(channel, attached, on_lost, gpu)
        total, size = self.total_blocks, block_bytes // slices
        self.slices: list[Slice] = [
            DeviceSlice(total, size, gpus[rank].uuid, attached.handles[rank], attached.namespaces)
            if gpus
            else HostSlice(total, size, about.path, block_bytes, rank * size)
            for rank in range(slices)
        ]
        threading.Thread(target=self._watch, args=(stream,), daemon=True).start()

    def close(self) -> None:
        """Gives up the lock, and with it every block."""
        super().close()
        self._file.close()

    def _lock(self, path: str, name: str) -> None:
        try:
            self._file = Path(path).open("r+b")  # noqa: SIM115 - the lock lives as long as this
        except OSError as error:
            raise DraftmeshError(
                f"cannot map {path} ({error.strerror}); run the worker as the KV-cache service's "
                "user, with the same shared memory"
            ) from None
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.02)
        raise DraftmeshError(
            f"pool {name!r} already has a writer; give each worker a pool of its own"
        )

    def _watch(self, stream: Iterator[pb.AttachResponse]) -> None:
        with contextlib.suppress(grpc.RpcError):
            next(stream, None)
        self._lose("")
