"""Paged attention against the reference, in pools full of NaN whose blocks hold more besides."""

import dataclasses
import mmap
import random

import numpy as np
import pytest
import torch

from draftmesh.model.layers.images import BidirectionalAttention
from draftmesh_kernels.cuda import CudaKernels, block_lists
from draftmesh_kernels.cuda.cache import PagedCache
from draftmesh_kernels.cuda.spans import AsLastRow
from draftmesh_kernels.interface import Span
from draftmesh_kernels.reference_cache import visible
from support.twins import HEADS, LATENTS, NAN, SHAPES, Twins, random_parents

every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@pytest.fixture
def eager(kernels, flashinfer):
    return CudaKernels(kernels.device, graphs=False)


def test_masks_are_the_references(eager):
    rng = random.Random(0)
    for window, hidden in [(None, 0), (None, 1), (1, 0), (2, 0), (5, 1), (30, 0)]:
        spans = [AsLastRow(range(99), 290, 299), Span(range(99), 40, 47, bidirectional=True)]
        for _ in range(25):
            parents = random_parents(rng, rng.randrange(9), trees=True)
            end = len(parents) + rng.randint(2, 9)
            spans.append(Span(range(9), rng.randrange(hidden, end), end, parents))
        pool = Twins(eager, dataclasses.replace(HEADS, first_slot=hidden)).cache.pool
        packed, start = pool.table(spans).packed_mask(window, None).cpu(), 0
        for span in spans:
            expected = visible(span, window)[:, hidden:]
            expected = expected[-1].expand_as(expected) if span is spans[0] else expected
            bits = np.unpackbits(packed[start:], count=expected.numel(), bitorder="little")
            assert bits.tolist() == expected.flatten().tolist()
            start += expected.numel()


def test_lists_of_blocks_follow_every_change_and_send_only_what_is_new(kernels, monkeypatch):
    monkeypatch.setattr(block_lists, "LEAST_ENTRIES", 256)
    held, rng = block_lists.BlockLists(kernels.device), random.Random(0)
    lists = [[0], [1, 2], [1, 2, 3]]
    for _ in range(400):
        number, more = rng.randrange(3), rng.choices(range(50), k=rng.choice([1, 1, 2, 20, 70]))
        if rng.random() < 0.4:  # a copy, a window that moves on, a trim, or another sequence
            lists[number] = lists[number][
                rng.choice([slice(None), slice(1, None), slice(-1), slice(0)])
            ]
        lists[number] += more
        for start, each in zip(held.locate(lists), lists, strict=True):
            assert held.data[start : start + len(each)].tolist() == each
    assert len(held.data) < 10_000

    held, blocks = block_lists.BlockLists(kernels.device), [*range(100)]
    [start] = held.locate([blocks])
    held.data.fill_(-1)
    blocks.append(7)
    assert held.locate([blocks]) == [start]
    assert held.data[start : start + 101].tolist() == [-1] * 100 + [7]


@every_shape
def test_chunks_decoding_and_drafts_share_a_pass(eager, shape):
    twins, rng = Twins(eager, shape), random.Random(0)
    assert isinstance(twins.cache, PagedCache) and twins.cache.trees == (not shape.latent)
    spans = twins.prefill([2, 3, 4, 5, 8, 9], room=24)
    for _ in range(3):
        for index, span in enumerate(spans):
            parents = random_parents(rng, rng.choice([0, 0, 3, 6]), twins.cache.trees)
            end = span.trunk + rng.choice([1, 1, 5]) + len(parents)
            spans[index] = Span(span.blocks, span.trunk, end, parents)
        twins.check(spans)


@pytest.mark.parametrize("window", [1, 3, 7])
@pytest.mark.parametrize("name", ["heads-bfloat16", "heads-bfloat16-head"])
def test_a_window_follows_a_trees_paths_as_it_grows(eager, name, window):
    twins = Twins(eager, SHAPES[name], windows=(window, None))
    first, second = twins.prefill([11, 6])
    parents = [-1, -1, 0, 1, 0, 3, 5]
    twins.check([Span(first.blocks, 11, 16, parents[:4]), Span(second.blocks, 6, 7)])
    twins.check([Span(first.blocks, 16, 19, parents), Span(second.blocks, 7, 11, [-1, -1, 1])])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["flashinfer", "triton"])
def test_an_images_rows_see_one_another_and_have_a_window_each(eager, dtype):
    twins = Twins(eager, dataclasses.replace(HEADS, dtype=dtype), windows=(4, None))
    [span] = twins.prefill([11])
    twins.check([image := Span(span.blocks, 11, 17, bidirectional=True)])
    queries = torch.randn(6, HEADS.heads * HEADS.head_dim)
    as_on_a_cpu = BidirectionalAttention(twins.reference, Span(span.blocks, 11, 17))
    pair = as_on_a_cpu, twins.reference.attention([image])
    torch.testing.assert_close(*(each.attend(0, queries, 0.1, 4) for each in pair))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size"),
    [(9, 3, 64, 1), (32, 8, 128, 16), (2, 2, 256, 5), (8, 1, 512, 4)],
)
def test_other_sizes(eager, heads, kv_heads, head_dim, block_size):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "block_size": block_size}
    twins = Twins(eager, dataclasses.replace(HEADS, **sizes))
    [span] = twins.prefill([17])
    twins.check([Span(span.blocks, 17, 21, [-1, -1, 0])])


def test_sinks_in_chunks_trees_and_graphs(kernels, flashinfer):
    twins, sinks = Twins(kernels, HEADS, windows=(3, None)), torch.tensor([-20, 0, 1.5, 4])
    twins.sinks = {device: sinks.to(device) for device in (sinks.device, kernels.device)}
    first, second = twins.prefill([11, 6])
    spans = [Span(first.blocks, 11, 15, [-1, -1, 0]), Span(second.blocks, 6, 7)]
    assert [twins.check(spans) for _ in range(2)] == [False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["real"], indirect=True)
@every_shape
def test_contexts_long_enough_to_be_split(kernels, flashinfer, shape):
    shape = dataclasses.replace(shape, heads=128 if shape.latent else 4, block_size=16)
    twins = Twins(kernels, shape, blocks=160, windows=(None, None if shape.latent else 300))
    long, short = twins.prefill([1500, 70])
    parents = [-1, -1, 0] if twins.cache.trees else [-1, 0, 1]
    for n in range(3):
        twins.check([Span(long.blocks, 1500 + n, 1504 + n, parents), Span(short.blocks, 70, 71)])


def test_two_passes_may_be_open_at_once(eager):
    twins = Twins(eager, LATENTS)
    passes = [[Span(span.blocks, span.end - 1, span.end)] for span in twins.prefill([5, 9])]
    queries = torch.randn(1, LATENTS.heads * LATENTS.head_dim, device=eager.device)
    alone = [twins.cache.attention(spans).attend(0, queries, 0.1, None) for spans in passes]
    both = [twins.cache.attention(spans) for spans in passes]
    for attention, expected in zip(both * 2, alone * 2, strict=True):
        assert torch.equal(attention.attend(0, queries, 0.1, None), expected)


def test_mla_refuses_a_tree(eager):
    twins = Twins(eager, LATENTS)
    with pytest.raises(ValueError, match="chains"):
        twins.check([Span(twins.take(1), 0, 3, [-1, -1])])


@every_shape
def test_moves_and_latents(eager, shape):
    twins = Twins(eager, shape)
    first, second = twins.prefill([14, 7])
    for moves in ([], [(first.blocks, 7, 6), (first.blocks, 13, 7), (second.blocks, 6, 2)]):
        twins.cache.move(moves)
        twins.reference.move(moves)
        twins.check_memory()
    for start, end in [(1, 14), (4, 8), (5, 6), (3, 9), (4, 4)] if shape.latent else []:
        actual = twins.cache.latents(1, first.blocks, start, end)
        assert torch.equal(actual.cpu(), twins.reference.latents(1, first.blocks, start, end))


@every_shape
def test_the_last_blocks_of_a_pool_above_four_billion_elements(kernels, flashinfer, shape):
    stride, used = (1 << 20) + 256, 6
    blocks = 2**32 * shape.dtype.itemsize // stride + used + 1
    if kernels.device.type == "cpu":
        memory = torch.frombuffer(mmap.mmap(-1, blocks * stride), dtype=torch.uint8)  # untouched
    elif torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() > 1.1 * blocks * stride:
        memory = torch.empty(blocks * stride, dtype=torch.uint8, device=kernels.device)
    else:
        pytest.skip("too little GPU memory")
    memory = memory.view(blocks, stride)
    memory[-used:] = NAN
    twins = Twins(kernels, shape, used, memory=memory)
    [span] = twins.prefill([21], room=3)
    assert isinstance(twins.cache, PagedCache) and not twins.free
    assert [twins.check([Span(span.blocks, end - 1, end)]) for end in (22, 23)] == [False, True]
    twins.cache.move([([block + twins.shift for block in span.blocks], 22, 3)])
    twins.reference.move([(span.blocks, 22, 3)])
    twins.check_memory()
