"""Replayed passes give the reference's results, and their padding writes nothing."""

import random

import pytest
import torch

from draftmesh_kernels.cuda import CudaKernels, graphs, padding
from draftmesh_kernels.cuda.cache import PagedCache
from draftmesh_kernels.interface import CacheShape, Routing, Span
from support.twins import HEADS, LATENTS, SHAPES, Twins, assert_close, random_parents


def step(spans, drafts):
    """Each sequence's next token, and a draft with these parents."""
    return [
        Span(span.blocks, span.trunk, span.trunk + 1 + len(parents), parents)
        for span, parents in zip(spans, drafts, strict=False)
    ]


def test_padding_fills_the_size_exactly():
    rng, padded = random.Random(0), 0
    for _ in range(2000):
        shape, widest = rng.choice([*SHAPES.values()]), rng.choice([0, 0, 1, 4, 20])
        drafts = [range(-1, rng.randint(0, widest) - 1) for _ in range(rng.randint(1, 140))]
        spans = step([Span([3] * 9, 5, 6)] * len(drafts), drafts)
        if size := padding.padded_size(spans, shape):
            whole = [*spans, *padding.fillers(spans, size, shape)]
            rows = [span.end - span.start for span in whole]
            assert (len(rows), sum(rows)) == (size.batch, size.rows) and min(rows) > 0
            assert all(len(span.blocks) * shape.block_size >= span.end for span in whole)
            assert size.width == 1 + max(map(len, drafts))
            padded += 1
    assert padded > 500


def test_one_sequence_is_not_padded_and_a_prefill_chunk_is_eager():
    assert padding.padded_size([Span([0], 2, 3)], HEADS) == padding.Size(1, 1, False)
    assert padding.padded_size([Span([0], 0, 3)], HEADS) is None
    assert padding.padded_size([Span([0], 2, 3), Span([1] * 9, 8, 32)], HEADS) is None


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_graphs_serve_other_batches_of_their_size(kernels, flashinfer, shape):
    twins = Twins(kernels, shape, windows=(None, None) if shape.latent else (None, 5))
    spans, rng = twins.prefill([2, 7, 4, 13], room=20), random.Random(0)
    tree, other = ([-1, -1, 0], [-1, 0, 0]) if twins.cache.trees else ([-1, 0, 1], [-1, 0, 1])
    replayed = []
    for drafts in [
        [[], [], []],
        [tree, [], [-1]],
        [[]],
        [[], [], [], []],
        [[-1], other, tree],
        [[], [], []],
        [other, tree, tree, other],
        [[]],
    ]:
        rng.shuffle(spans)
        spans[: len(drafts)] = step(spans, drafts)
        replayed.append(twins.check(spans[: len(drafts)]))
    assert replayed == [False] * 3 + [True] * 5


def test_graph_against_eager(kernels, flashinfer):
    pair = [Twins(k, HEADS) for k in (kernels, CudaKernels(kernels.device, graphs=False))]
    spans, rng, results = [Span(pair[0].take(8), 0, 0) for _ in range(3)], random.Random(0), []
    for _ in range(8):
        spans = step(spans, [[-1, -1, *random_parents(rng, 4, True)[2:]] for _ in spans])
        inputs = [x.to(kernels.device) for x in pair[0].inputs(spans)]
        results.append([twins.cache.run(spans, twins.layers, *inputs) for twins in pair])
    for replayed, eager in results:  # only now, as no replay may overwrite an earlier result
        assert_close(replayed, eager)
    assert torch.equal(pair[0].memory, pair[1].memory)
    assert [twins.calls for twins in pair] == [3, 8]


def test_the_least_recently_used_graph_goes(kernels, flashinfer, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    twins = Twins(kernels, LATENTS)
    spans = twins.prefill([3])
    replayed = [twins.check(step(spans, [range(-1, n - 1)])) for n in (0, 1, 0, 2, 0, 1)]
    assert replayed == [False, False, True, False, True, False]


@pytest.mark.parametrize("limit", ["MAX_PAGES", "MAX_MASK_BYTES"])
def test_a_pass_too_large_for_the_buffers_is_eager(kernels, flashinfer, monkeypatch, limit):
    monkeypatch.setattr(graphs, limit, {"MAX_PAGES": 2, "MAX_MASK_BYTES": 24}[limit])
    twins = Twins(kernels, HEADS)
    small, large = twins.prefill([5, 6])
    replayed = [twins.check(step([span], [[-1, -1]])) for span in (small, small, large)]
    assert replayed == [False, True, False]


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(32, 32, 128), (64, 1, 256)])
def test_the_workspace_holds_the_largest_graph(kernels, flashinfer, heads, kv_heads, head_dim):
    from draftmesh_kernels.cuda.wrappers import Fixed

    shape = CacheShape(1, heads, kv_heads, head_dim, 128, torch.bfloat16)
    memory = torch.zeros(1, shape.block_bytes, dtype=torch.uint8, device=kernels.device)
    pool, batch = kernels.cache(memory, shape)._pool, padding.MAX_BATCH
    spans = [Span([0], 1, 1 + padding.MAX_ROWS // batch)] * batch
    pages = torch.ones(batch, dtype=torch.int32, device=kernels.device)
    pool.wrapper(Fixed(batch, pages, None)).plan(spans, None)  # raises if it does not fit
    assert not pages.any()


def test_every_operation_but_attention_can_be_recorded(kernels):
    """So this much of graphs is tested on a GPU that lacks FlashInfer."""
    device = kernels.device
    memory = torch.zeros(4, HEADS.block_bytes, dtype=torch.uint8, device=device)
    caches = [PagedCache(memory.clone(), HEADS, graphs) for graphs in (True, False)]
    qkv, router = (
        kernels.matrix(torch.randn(512, 64).bfloat16()),
        kernels.matrix(torch.randn(4, 64)),
    )
    experts = kernels.stack([[torch.randn(32, 64).bfloat16() / 64] for _ in range(4)], 4)
    ones, calls = torch.ones(64, device=device), []

    def layers(attention, x):
        calls.append(len(x))
        queries = attention.rope_and_store(0, qkv.linear(kernels.rms_norm(x, ones, 1e-6)), x)
        which, weights = kernels.route(router.linear(x), ones[:4], Routing(1, 2, 1, sigmoid=True))
        y = experts.chosen(x, which[:, 0]) * weights + experts.each(queries.view(-1, 4, 64))[:, 0]
        return kernels.gated_silu(y)

    for slot, batch in ((1, 3), (2, 4), (3, 3)):
        spans = [Span([block], slot, slot + 1) for block in range(batch)]
        x = torch.randn(batch, 64, device=device)
        assert_close(*(cache.run(spans, layers, x) for cache in caches))
    assert_close(*(cache.data for cache in caches))
    assert calls == [4, 4, 3, 4, 3]


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["real"], indirect=True)
@pytest.mark.parametrize("graphed", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("shape", [HEADS, LATENTS], ids=["heads", "latents"])
def test_a_step_never_waits_for_the_device(kernels, flashinfer, shape, graphed):
    twins = Twins(CudaKernels(kernels.device, graphed), shape)
    spans = step(twins.prefill([5, 9]), [[-1, -1] if twins.cache.trees else [-1, 0], []])
    inputs = [x.to(kernels.device) for x in twins.inputs(spans)]
    first = twins.cache.run(spans, twins.layers, *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        again = twins.cache.run(spans, twins.layers, *inputs)
        kernels.sample(again, [1.0] * len(again), range(len(again)))
        twins.cache.move([(spans[0].blocks, 7, 6)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(again, first)
