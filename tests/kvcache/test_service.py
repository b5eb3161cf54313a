from pathlib import Path

import grpc
import pytest

from draftmesh.errors import DraftmeshError
from draftmesh.kv.coordinator import Coordinator
from draftmesh.kv.groups import Groups
from draftmesh.kv.mapping import map_slice
from draftmesh.kv.service import Preparing
from draftmesh.kv.table import BlockTable
from draftmesh.v1 import kvcache_pb2 as pb
from draftmesh.v1.common_pb2 import Open, PoolId
from support.fakes import leading_cached
from support.kvcaches import host_bytes, start_kvcache
from support.meshes import eventually

BLOCK_BYTES = 1 << 16


@pytest.fixture
def service(tmp_path):
    with start_kvcache(tmp_path, "1MiB") as service:
        yield service
    assert not list(tmp_path.iterdir())


def test_a_pool_has_one_writer_and_its_cache_outlives_it(service):
    with service.attach(BLOCK_BYTES) as first:
        blocks, _ = first.acquire(16, []).result()
        host_bytes(first)[:5] = b"hello"
        first.publish(blocks[:1], [b"key"], 0)
        assert first.acquire(1, []).result() == ([], 0)
        with pytest.raises(DraftmeshError, match="already has a writer"):
            service.attach(BLOCK_BYTES)
        assert service.describe().free_blocks == 0
    eventually(lambda: service.describe().free_blocks == 16)
    with service.attach(BLOCK_BYTES) as second:
        assert second.acquire(1, [b"key"]).result() == ([0], 1)
        assert host_bytes(second)[:5] == b"hello"
        with pytest.raises(grpc.RpcError, match="another writer"):
            service.stub.Release(pb.ReleaseRequest(writer=first._writer, blocks=[0]))
    with service.attach(BLOCK_BYTES // 2) as third:
        assert leading_cached(third, [b"key"]) == 0


def test_a_writer_that_still_has_the_lock_keeps_its_blocks(service):
    with service.attach(BLOCK_BYTES) as writer:
        writer.acquire(3, []).result()
        writer._closing = True
        writer._channel.close()
        assert {service.describe().free_blocks for _ in range(200)} == {13}


def test_a_writer_that_cannot_wait_gets_many_new_blocks_once_their_pages_are_there(tmp_path):
    with start_kvcache(tmp_path, "64MiB") as service, service.attach(1 << 20) as writer:
        assert len(writer.acquire(2, [], wait=False).result()[0]) == 2
        with pytest.raises(Preparing):
            writer.acquire(40, [], wait=False).result()
        assert service.describe().free_blocks == 62
        eventually(lambda: not writer.acquire(40, [], wait=False).exception())
        assert service.describe().free_blocks == 22
        assert Path(writer.slices[0].path).stat().st_blocks * 512 // 2**20 == 42


def test_each_rank_maps_its_part_of_a_block(service):
    with service.attach(8, slices=2) as writer:
        for rank, description in enumerate(writer.slices):
            map_slice(description)[1] = rank + 1
        assert host_bytes(writer)[:20] == bytes(8) + b"\1" * 4 + b"\2" * 4 + bytes(4)


def test_a_pool_is_private_and_takes_memory_as_blocks_are_handed_out(service):
    with service.attach(BLOCK_BYTES) as writer:
        path = Path(service.describe().path)
        assert (path.stat().st_mode & 0o777, path.stat().st_blocks) == (0o600, 0)
        writer.acquire(3, []).result()
        assert path.stat().st_blocks * 512 == 3 * BLOCK_BYTES


def test_a_start_clears_away_the_pools_of_a_killed_service_only(service, tmp_path):
    with start_kvcache(tmp_path, "1MiB") as killed:
        left = Path(killed.describe().path)
        killed.process.kill()
    assert left.exists()
    with start_kvcache(tmp_path, "1MiB") as restarted:
        restarted.describe()
        assert not left.exists()
        assert Path(service.describe().path).exists()


def test_spares_serve_a_sequence_and_go_back_when_idle(service):
    with service.attach(BLOCK_BYTES) as writer:
        pool, table = Coordinator(writer, "model", Groups(16)), BlockTable(Open(), [1])
        pool.keep_spare(2)
        eventually(lambda: service.describe().free_blocks == 14)
        assert pool.grow(table, 17)
        assert service.describe().free_blocks == 14
        pool.keep_spare(3)
        pool.release(table)
        pool.release_spares()
        eventually(lambda: service.describe().free_blocks == 16)


def test_any_error_in_a_call_that_no_one_waits_for_ends_the_worker(service):
    lost = []
    with service.attach(BLOCK_BYTES, on_lost=lost.append) as writer:
        writer._stub.Release = lambda request: 1 / 0
        writer.release([0])
        writer.lookup([])
    assert "ZeroDivisionError" in str(*lost)


def test_wrong_calls_are_refused(service):
    with pytest.raises(DraftmeshError, match="--pool draft=SIZE"):
        service.attach(BLOCK_BYTES, "draft")
    stub, pool = service.stub, service.describe().pool
    with pytest.raises(grpc.RpcError, match="lock the pool's file"):
        next(stub.Attach(pb.AttachRequest(pool=pool, block_bytes=8)))
    with service.attach(BLOCK_BYTES) as attachment:
        writer = attachment._writer
        stale = pb.Writer(pool=PoolId(name="target", epoch=pool.epoch ^ 1), id=writer.id)
        for call, request, code in [
            (stub.Acquire, pb.AcquireRequest(writer=stale, count=1), "FAILED_PRECONDITION"),
            (stub.Acquire, pb.AcquireRequest(writer=writer, count=99), "RESOURCE_EXHAUSTED"),
            (stub.Release, pb.ReleaseRequest(writer=writer, blocks=[0]), "INVALID_ARGUMENT"),
            (stub.EndLease, pb.EndLeaseRequest(lease={"pool": pool, "id": 1}), "NOT_FOUND"),
        ]:
            with pytest.raises(grpc.RpcError) as caught:
                call(request)
            assert caught.value.code().name == code
