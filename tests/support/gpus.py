"""Simulated GPUs, and a hand-off between device pools that runs on real ones too."""

import queue
import random
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from draftmesh.runtime import cuda
from draftmesh.v1.common_pb2 import Transfer
from support.fake_cuda.cuda.bindings import driver as fake


def forget_driver():
    cuda._driver.cache_clear()
    cuda.device.cache_clear()


@contextmanager
def fake_gpus(folder, visible="0,1"):
    """For this process, and for those that it starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAKE_CUDA_DIR", str(folder))
        patch.setenv("CUDA_VISIBLE_DEVICES", visible)
        patch.setenv("PYTHONPATH", str(Path(fake.__file__).parents[2]), prepend=":")
        patch.setitem(sys.modules, "cuda.bindings.driver", fake)
        forget_driver()
        try:
            yield patch
        finally:
            forget_driver()


def pull(borrower, lease, keys):
    results = queue.SimpleQueue()
    borrower.pull(lease, keys, results.put)
    return results.get(timeout=60)


def check_hand_off(lender, borrower, transport, write, read):
    """`write(slice, block, data)` queues a write, and `read(slice, block)` gives bytes."""
    keys, size = [random.randbytes(8) for _ in range(3)], lender.slices[0].slice_bytes
    data = [[random.randbytes(size) for _ in lender.slices] for _ in keys]
    blocks = lender.acquire(len(keys), []).result()[0][::-1]
    for block, parts in zip(blocks, data, strict=True):
        for description, part in zip(lender.slices, parts, strict=True):
            write(description, block, part)
    lender.publish(blocks, keys, 0)
    lender.release(blocks)
    transfer = pull(borrower, lender.lend(keys), keys)
    assert transfer == Transfer(outcome="done", transport=transport, moved_blocks=len(keys))
    blocks, cached = borrower.acquire(len(keys), keys).result()
    arrived = [[read(each, block) for each in borrower.slices] for block in blocks] == data
    assert cached == len(keys) and arrived
    borrower.release(blocks)
