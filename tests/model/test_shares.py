"""Each rank's share of a model, with threads for ranks. tests/verifier runs real ones on Gloo."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from draftmesh.model.ranks import RankGroup
from draftmesh.runtime.parallelism import Parallelism
from support.checkpoints import store_as_mxfp4, write_checkpoint
from support.families import VARIANTS
from support.models import load, logits_of


@pytest.fixture
def on_two_ranks(monkeypatch):
    barrier, given, local = threading.Barrier(2, timeout=20), {}, threading.local()

    def all_gather(parts, x):
        given[local.rank] = x
        barrier.wait()
        for rank, part in enumerate(parts):
            part.copy_(given[rank])
        barrier.wait()

    def all_reduce(x):
        all_gather(parts := [torch.empty_like(x) for _ in range(2)], x)
        x.copy_(sum(parts))

    monkeypatch.setattr(torch.distributed, "all_gather", all_gather)
    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)

    def run(work, data_parallel):
        def as_rank(rank):
            local.rank = rank
            return work(RankGroup(Parallelism(2, data_parallel), rank))

        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(as_rank, range(2)))

    return run


@pytest.mark.parametrize(
    "variant",
    ["gemma3", "gemma4", "gemma4-unified", "gpt-oss", "qwen3.5", "qwen3.5-moe", "qwen3-next"],
)
def test_two_ranks_agree_with_one_to_rounding(variant, on_two_ranks, tmp_path):
    write_checkpoint(tmp_path, **VARIANTS[variant])
    if variant == "gpt-oss":
        store_as_mxfp4(tmp_path)

    def logits(group):
        return logits_of(load(tmp_path, "reference", group=group).model, range(3, 60), [25])

    expected = logits(RankGroup())
    for data_parallel in (False, True):
        for actual in on_two_ranks(logits, data_parallel):
            assert_close(actual, expected, atol=1e-4, rtol=0)
