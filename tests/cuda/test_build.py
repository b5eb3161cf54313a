"""`make test-cuda-build`: every FlashInfer module that we ask for, with our calls' arguments."""

import dataclasses
from collections import defaultdict
from unittest import mock

import pytest
import torch

from draftmesh_kernels.cuda import padding, support, tables
from draftmesh_kernels.cuda.pool import FlashInferPool
from draftmesh_kernels.interface import CacheShape, Span
from draftmesh_kernels.reference import ReferenceKernels
from support import compiled_flashinfer
from support.twins import FP8, LATENTS, Twins, assert_close

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200)]
every_type = pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=["bf16", "fp8"])
_NO_KERNEL = defaultdict(lambda: lambda *arguments, **constants: None)  # by a launch's grid


@pytest.fixture(params=compiled_flashinfer.DEVICES, ids="sm_{0[0]}{0[1]}".format)
def compiled(request, simulate):
    compiled_flashinfer.choose_device(request.param)
    compiled_flashinfer.variable("launches").value = 0
    return simulate(request.param, pair=compiled_flashinfer.paired)


def launches():
    return compiled_flashinfer.variable("launches").value


def check_passes(kernels, shape, window):
    """Chunks, then graphs of chains and of trees, each replayed at another length."""
    twins = Twins(kernels, shape, blocks=48, windows=(window,))
    assert isinstance(twins.cache.pool, FlashInferPool)
    long, short = twins.prefill([150, 9])
    if not shape.latent:
        twins.sinks = {kernels.device: torch.randn(shape.heads)}
    for parents in ([], [-1, 0], [-1, -1, 0] if twins.cache.trees else [-1, 0, 1, 2]):
        steps = [Span(s.blocks, s.end, s.end + 1 + len(parents), parents) for s in (long, short)]
        assert [twins.check([step]) for step in steps] == [False, True]
    assert launches()


@mock.patch.multiple(tables, table_kernel=_NO_KERNEL, mask_kernel=_NO_KERNEL)
def check_plans(kernels, shape, window):
    """The workspaces hold every size of graph, at a long context.

    A plan reads neither pages nor masks, and the interpreter would take long to write them.
    """
    memory = torch.zeros(1, shape.block_bytes, dtype=torch.uint8)
    pool = kernels.cache(memory, shape).pool
    for size in padding.sizes(padding.MAX_BATCH, pool.masks):
        span = Span([0] * 128, 2048 - size.width, 2048, [-1, -1] if size.masked else [])
        pool.wrapper(size, window).plan(pool.table([span] * size.batch), window)


@pytest.mark.parametrize("window", [None, 7], ids=["whole", "window"])
@every_type
@pytest.mark.parametrize("head_dim", support.PAGED_HEAD_SIZES, ids="size{}".format)
def test_heads(compiled, head_dim, dtype, window):
    shape = CacheShape(1, 8, 2, head_dim, 16, dtype)
    for first_slot in (0, 1):
        check_passes(compiled, dataclasses.replace(shape, first_slot=first_slot), window)
    check_plans(compiled, dataclasses.replace(shape, heads=64, kv_heads=8), window)


@every_type
def test_latents(compiled, dtype):
    shape = dataclasses.replace(LATENTS, layers=1, heads=16, block_size=16, dtype=dtype)
    if dtype == FP8 and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("this runs in Triton")
    for first_slot in (0, 1):
        check_passes(compiled, dataclasses.replace(shape, first_slot=first_slot), None)
    check_plans(compiled, dataclasses.replace(shape, heads=128), None)


@pytest.mark.parametrize(
    "sizes", [(192, 128), *((n, n) for n in support.HEAD_SIZES)], ids="keys{0[0]}".format
)
def test_pieces_and_their_merge(compiled, sizes):
    queries, keys, values = (torch.randn(20, 128, size) for size in (sizes[0], *sizes))
    actual, expected = (
        each.merge(*(each.attend_piece(queries, keys, values, 0.1, c) for c in (True, False)))
        for each in (compiled, ReferenceKernels())
    )
    assert_close(actual[0], expected[0])
    assert launches() >= 3
