"""Real services with pools on simulated GPUs."""

import fcntl
import pickle
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import psutil
import pytest
import torch

from draftmesh.errors import DraftmeshError
from draftmesh.kv.mapping import map_slice
from draftmesh.runtime import cuda
from draftmesh.v1 import kvcache_pb2 as pb
from support.commands import fails_with, free_address
from support.fakes import leading_cached
from support.gpus import check_hand_off, fake, fake_gpus, pull
from support.kvcaches import start_kvcache
from support.meshes import eventually

MIB = 1 << 20
BLOCK_BYTES = 700_000  # so that pieces span slices and blocks
BOTH = {"slices": 2, "devices": [0, 1]}
STREAM = 7_000_000


def as_tensor(source, device):
    """What torch does with the interface, for memory that is the host's after all."""
    interface = source.__cuda_array_interface__ | {"version": 3}
    return torch.from_numpy(np.asarray(SimpleNamespace(__array_interface__=interface)))


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    """`near` numbers the GPUs the other way round, `far` pulls by gRPC, and `auto` has its own."""
    shm = tmp_path_factory.mktemp("shm")
    with fake_gpus(tmp_path_factory.mktemp("gpus")) as patch, ExitStack() as stack:
        patch.setattr(torch, "as_tensor", as_tensor)
        patch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=STREAM))

        def start(visible, size, *flags):
            patch.setenv("CUDA_VISIBLE_DEVICES", visible)
            return stack.enter_context(start_kvcache(shm, size, *flags))

        pools = ["--pool=other=8MiB", "--pool=host=8MiB", "--pool=huge=1000TiB"]
        pools.append("--pool=second=2MiB")
        started = SimpleNamespace(
            near=start("1,0", "8MiB", *pools),
            far=start("0,1", "8MiB", "--kv-transport=grpc"),
            auto=start("2,3", "auto", "--pool=draft=auto", "--gpu-memory-utilization=0.5"),
        )
        patch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
        yield started
        for service in vars(started).values():
            service.process.terminate()  # together, which is quicker


def write(description, block, data):
    """On the first rank's stream, which is ordered after every rank's writes."""
    row, values = map_slice(description)[block].numpy(), np.frombuffer(data, np.uint8)
    if hasattr(description, "handle"):
        fake.queued[0, STREAM].append(lambda: np.copyto(row, values))
    else:
        row[:] = values


def read(description, block):
    return map_slice(description)[block].numpy().tobytes()


def test_a_device_pool_is_cleared_and_outlives_its_writer(services):
    service = services.near
    with service.attach(BLOCK_BYTES, "other", **BOTH) as first:
        assert Path(service.describe("other").path).stat().st_size == 0
        tensors = [map_slice(each) for each in pickle.loads(pickle.dumps(first.slices))]
        assert [tensor.shape for tensor in tensors] == [(11, BLOCK_BYTES // 2)] * 2
        assert not any(tensor[-1].any() for tensor in tensors)
        [block], _ = first.acquire(1, []).result()
        tensors[0][block], tensors[1][block] = 1, 2
        first.publish([block], [b"key"], 0)
        first.lookup([])
    with pytest.raises(DraftmeshError, match="restart the KV-cache service to move it"):
        service.attach(BLOCK_BYTES, "other", slices=2, devices=[1, 0])
    with service.attach(BLOCK_BYTES, "other", **BOTH) as second:
        assert second.acquire(1, [b"key"]).result() == ([block], 1)
        assert [set(read(each, block)) for each in second.slices] == [{1}, {2}]


def test_publishing_releasing_and_lending_wait_for_the_callers_stream(services):
    service, seen = services.far, []

    def note():
        about = service.describe()
        seen.append((about.cached_blocks, about.total_blocks - about.free_blocks, about.leases))

    with service.attach(BLOCK_BYTES * 2, **BOTH) as writer:
        blocks, _ = writer.acquire(1, []).result()
        for call in (
            lambda: writer.publish(blocks, [b"key"], 0),
            lambda: writer.release(blocks),
            lambda: writer.lend([b"key"]),
        ):
            fake.queued[0, STREAM].append(note)
            call()
        note()
    assert seen == [(0, 1, 0), (1, 1, 0), (1, 0, 0), (1, 1, 1)]


def test_another_ranks_pool_waits_for_the_device_that_this_process_computes_on(services):
    """As with data-parallel attention, where rank 0 makes the calls for every pool."""
    cuda.device.cache_clear()
    ran = []
    with services.near.attach(BLOCK_BYTES, "second", devices=[1], own_device=0) as writer:
        fake.queued[0, STREAM].append(lambda: ran.append(True))
        writer.lend([])
    assert ran and "_context" not in vars(cuda.device(1))


def test_nothing_is_published_from_a_gpu_that_has_failed(services, monkeypatch):
    lost, failure = [], (fake.CUresult.CUDA_ERROR_INVALID_CONTEXT,)
    with services.far.attach(BLOCK_BYTES, on_lost=lost.append, **BOTH) as writer:
        monkeypatch.setattr(fake, "cuEventSynchronize", lambda event: failure)
        writer.publish(writer.acquire(1, []).result()[0], [b"unwritten"], 0)
        assert leading_cached(writer, [b"unwritten"]) == 0
    assert "the GPU has failed" in str(*lost)


@pytest.mark.parametrize(
    ("source", "target", "transport"),
    [
        ("far target", "near target", "ipc"),
        ("near other", "near target", "ipc"),
        ("near target", "far target", "grpc"),
        ("near host", "near target", "grpc"),
        ("far target", "near host", "grpc"),
    ],
)
def test_two_slices_are_handed_off(services, source, target, transport):
    def attach(service, name):
        devices = [] if name == "host" else [0, 1]
        return vars(services)[service].attach(BLOCK_BYTES, name, slices=2, devices=devices)

    with attach(*source.split()) as lender, attach(*target.split()) as borrower:
        check_hand_off(lender, borrower, transport, write, read)


def test_unequal_layouts_hand_nothing_off(services):
    near = services.near
    with near.attach(BLOCK_BYTES, "host") as lender, near.attach(BLOCK_BYTES, **BOTH) as borrower:
        lender.publish(lender.acquire(1, []).result()[0], [b"whole"], 0)
        assert pull(borrower, lender.lend([b"whole"]), [b"whole"]).outcome == "failed"
    assert "its blocks have 1 slices and this pool's 2" in near.process.stderr.readline()


@pytest.mark.parametrize(
    ("name", "layout", "line"),
    [
        ("huge", {"devices": [0]}, r"needs 1024000.0 GiB of GPU-\S+, which has \S+ MiB free"),
        ("huge", {}, "GiB of shared memory"),
        ("target", {"devices": [2]}, r"in the KV-cache service, GPU-\S+2 is not visible"),
        ("target", {"devices": [4]}, "needs 5 GPUs and sees 4"),
        ("target", {"slices": 3}, "do not make 3 equal slices"),
        ("target", {"slices": 2, "devices": [0]}, "need a device each"),
    ],
)
def test_an_attachment_that_cannot_be_made_says_why(services, name, layout, line):
    with pytest.raises(DraftmeshError, match=line):
        services.near.attach(BLOCK_BYTES, name, **layout)


@pytest.mark.parametrize(
    ("where", "name", "value", "cause"),
    [
        (cuda, "namespaces", lambda: "pid:[1]", "different PID or IPC namespaces"),
        (platform, "release", lambda: "6.6.87.2-microsoft-standard-WSL2", "WSL"),
        (fake, "NAME", b"NVIDIA A100-SXM4-40GB MIG 1g.5gb", "MIG instances"),
    ],
)
def test_the_probe_names_the_likely_cause(services, monkeypatch, where, name, value, cause):
    refusal = fake.CUresult.CUDA_ERROR_INVALID_CONTEXT, None
    monkeypatch.setattr(fake, "cuIpcOpenMemHandle", lambda handle, flags: refusal)
    monkeypatch.setattr(platform, "release", lambda: "6.8.0")
    monkeypatch.setattr(where, name, value)
    with pytest.raises(DraftmeshError, match=f"CUDA IPC fails .*INVALID_CONTEXT.*{cause}"):
        services.near.attach(BLOCK_BYTES, **BOTH)


def test_auto_pools_share_what_is_left_once_all_have_a_worker(services):
    service, gpu = services.auto, cuda.device(3)

    def attach_both():
        with ThreadPoolExecutor(2) as threads:
            target = threads.submit(service.attach, 2 * MIB, slices=2, devices=[2, 3])
            draft = threads.submit(service.attach, MIB // 2, "draft", devices=[3])
        return target, draft

    # A worker that gives up waiting is not counted, so the draft pool's alone allocates nothing.
    for name in ("target", "draft"):
        about = service.describe(name)
        request = pb.AttachRequest(pool=about.pool, block_bytes=MIB, devices=[gpu.uuid])
        with Path(about.path).open("rb") as file, pytest.raises(grpc.RpcError, match="DEADLINE"):
            fcntl.flock(file, fcntl.LOCK_EX)
            next(service.stub.Attach(request, timeout=0.2))
        # This waits until the service has seen the other go.
        with pytest.raises(DraftmeshError, match="only a pool on a GPU can be sized auto"):
            service.attach(MIB, name)

    weights = gpu.allocate(31 * MIB)
    for future in attach_both():
        with pytest.raises(DraftmeshError, match=r"31.0 MiB of 64.0 MiB .* allows 32.0 MiB"):
            future.result()
    gpu.free(weights)

    gpu.allocate(10 * MIB)
    target, draft = attach_both()
    with target.result() as verifier, draft.result() as drafter:
        assert verifier.total_blocks == drafter.total_blocks == (32 - 10 - 2 * 2) / 1.5
    assert gpu.memory_bytes()[0] >= 32 * MIB
    with service.attach(MIB // 2, "draft", devices=[3]) as restarted:
        assert restarted.slices == drafter.slices


def test_a_killed_lenders_memory_is_let_go(services, tmp_path):
    def is_mapped():
        paths = [each.path for each in psutil.Process(services.near.process.pid).memory_maps()]
        return any(f"-{killed.process.pid}-" in Path(path).name for path in paths)

    with (
        start_kvcache(tmp_path, "8MiB") as killed,
        killed.attach(BLOCK_BYTES, on_lost=str, **BOTH) as lender,
        services.near.attach(BLOCK_BYTES, **BOTH) as borrower,
    ):
        check_hand_off(lender, borrower, "ipc", write, read)
        assert is_mapped()
        killed.process.kill()
        killed.process.wait()
        eventually(lambda: not is_mapped())
        with pytest.raises(DraftmeshError, match="service may have ended"):
            map_slice(lender.slices[0])


def test_auto_without_a_gpu_is_refused_at_start(tmp_path):
    flags = [f"--listen={free_address()}", f"--shm-dir={tmp_path}", "--device=cpu"]
    fails_with("only a pool on a GPU", "kvcache", "--pool=target=auto", *flags)


@pytest.mark.parametrize("line", ["not installed", "no NVIDIA driver", "no usable GPU"])
def test_what_is_missing_is_named(tmp_path, line):
    def no_library(flags):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    with fake_gpus(tmp_path, visible="") as patch:
        if line == "not installed":
            patch.setitem(sys.modules, "cuda.bindings.driver", None)
        elif line == "no NVIDIA driver":
            patch.setattr(fake, "cuInit", no_library)
        assert cuda.device_count() == 0
        with pytest.raises(DraftmeshError, match=line):
            cuda.require_devices(1)


def test_host_memory_comes_before_the_disk(services, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    keys, size = [b"first", b"second", b"third"], 2 * BLOCK_BYTES
    data = np.random.default_rng(0).integers(256, size=(3, 2, BLOCK_BYTES), dtype=np.uint8)
    flags = [f"--kv-disk-dir={tmp_path}", f"--kv-host-bytes={2 * size}"]
    with (
        start_kvcache(tmp_path, "12MiB", *flags) as service,
        service.attach(size, **BOTH) as writer,
    ):
        blocks, _ = writer.acquire(6, []).result()
        for block, parts in zip(blocks, data, strict=False):
            for description, part in zip(writer.slices, parts, strict=True):
                write(description, block, part.tobytes())
        writer.publish(blocks[:3], keys, 0)
        eventually(lambda: len(list(tmp_path.rglob("*.kv"))) == 3)
        for key in keys[1:]:  # the two that host memory still has
            next(tmp_path.rglob(f"{key.hex()}.kv")).unlink()
        assert writer.load(blocks[3:], keys).result() == 3
        loaded = b"".join(read(each, block) for block in blocks[3:] for each in writer.slices)
        same = loaded == data.tobytes()
        assert same
