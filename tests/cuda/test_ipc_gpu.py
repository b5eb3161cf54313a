"""Device pools of real services, mapped by this process."""

from functools import cache

import pytest
import torch

from draftmesh.kv.mapping import map_slice
from draftmesh.runtime import cuda
from support.gpus import check_hand_off
from support.kvcaches import start_kvcache

pytest.importorskip("cuda.bindings.driver")
pytestmark = pytest.mark.gpu

BLOCK_BYTES = 700_000  # so that pieces span slices and blocks
ONE_GPU = {"slices": 2, "devices": [0, 0]}
BUSY_CYCLES = 10**8  # so that whatever does not wait for the stream overtakes it
mapped = cache(map_slice)


def write(description, block, data):
    staged = torch.frombuffer(bytearray(data), dtype=torch.uint8).cuda()
    row = mapped(description)[block]
    torch.cuda._sleep(BUSY_CYCLES)
    row.copy_(staged)


def read(description, block):
    return mapped(description)[block].cpu().numpy().tobytes()


def test_an_auto_pool_is_mapped_whole_and_outlives_its_writer(tmp_path):
    free, total = torch.cuda.mem_get_info(0)
    share = (total - free // 2) / total
    with start_kvcache(tmp_path, "auto", f"--gpu-memory-utilization={share}") as service:
        with service.attach(BLOCK_BYTES, devices=[0]) as first:
            tensor = map_slice(first.slices[0])
            assert tensor.is_cuda and tensor.shape == (first.total_blocks, BLOCK_BYTES)
            assert free // 8 < tensor.numel() <= free // 2
            assert not tensor[0].any() and not tensor[-1].any()
            tensor[-1] = 7
        with service.attach(BLOCK_BYTES, devices=[0]) as second:
            assert map_slice(second.slices[0])[-1].eq(7).all()
        # A mapping would keep the pool's memory from the tests that follow.
        for _ in range(2):
            cuda.device(0).close(tensor.data_ptr())


@pytest.mark.parametrize("transport", ["ipc", "grpc"])
def test_two_slices_are_handed_off(tmp_path, transport):
    with (
        start_kvcache(tmp_path, "8MiB") as first,
        start_kvcache(tmp_path, "8MiB", f"--kv-transport={transport}") as second,
        first.attach(BLOCK_BYTES, **ONE_GPU) as lender,
        second.attach(BLOCK_BYTES, **ONE_GPU) as borrower,
    ):
        check_hand_off(lender, borrower, transport, write, read)
