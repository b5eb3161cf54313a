"""Replayed passes give the reference's results, and their padding writes nothing."""

import dataclasses
import random

import pytest
import torch

from draftmesh_kernels.cuda import CudaKernels, padding, pool
from draftmesh_kernels.cuda.cache import PagedCache
from draftmesh_kernels.filters import Filter
from draftmesh_kernels.interface import CacheShape, Routing, Span
from support.twins import HEADS, LATENTS, SHAPES, Twins, assert_close, random_parents


def step(spans, drafts):
    """Each sequence's next token, and a draft with these parents."""
    return [
        Span(span.blocks, span.trunk, span.trunk + 1 + len(parents), parents)
        for span, parents in zip(spans, drafts, strict=False)
    ]


def test_padding_gives_every_span_the_rows_of_one_of_few_sizes():
    rng, padded = random.Random(0), 0
    for _ in range(1000):
        shape, widest = rng.choice([*SHAPES.values()]), rng.choice([0, 0, 1, 4, 20])
        drafts = [
            random_parents(rng, rng.randint(0, widest), True) for _ in range(rng.randint(1, 64))
        ]
        spans = step([Span([3] * 20, 40, 41)] * len(drafts), drafts)
        if size := padding.padded_size(spans, shape, masks=True):
            whole = padding.padded(spans, size, shape)
            assert (whole.ends - whole.firsts).tolist() == [size.width] * size.batch
            assert (whole.starts == whole.ends)[len(spans) :].all()  # so they need no blocks
            slots = [
                slot for pair in zip(whole.firsts, whole.ends, strict=True) for slot in range(*pair)
            ]
            real = [slots[row] for row in padding.real_rows(spans, size)]
            assert real == [slot for span in spans for slot in range(span.start, span.end)]
            assert size in padding.sizes(64, masks=True)
            padded += 1
    assert padded > 500 and len(padding.sizes(64, masks=True)) == 39


def test_one_sequence_is_not_padded_and_a_prefill_chunk_is_eager():
    assert padding.padded_size([Span([0], 2, 3)], HEADS, True) == padding.Size(1, 1, False)
    assert padding.padded_size([Span([0], 0, 3)], HEADS, True) is None
    assert padding.padded_size([Span([0], 2, 3), Span([1] * 9, 8, 32)], HEADS, True) is None
    assert padding.padded([Span([0], 1, 3)], padding.Size(1, 4, False), HEADS) is None


def test_graphs_that_are_recorded_at_the_start_write_nothing_and_serve(
    kernels, flashinfer, monkeypatch
):
    """With two groups of layers, of which one sees only the end of a sequence."""
    monkeypatch.setattr(padding, "WIDTHS", (1, 4))
    pair = [Twins(kernels, dataclasses.replace(HEADS, layers=1), windows=(w,)) for w in (None, 3)]
    spans = [twins.prefill([length])[0] for twins, length in zip(pair, (13, 5), strict=True)]

    def layers(*arguments):
        outputs = (its.layers(a, *arguments[2:]) for its, a in zip(pair, arguments, strict=False))
        return torch.cat(list(outputs), 1)

    inputs = [x.to(kernels.device) for x in pair[0].inputs(spans[:1])]
    pair[0].cache.record(1, layers, *inputs, others=[pair[1].cache])
    for parents in ([], [-1], [-1, -1, 0]):
        first, second = (step([span], [parents]) for span in spans)
        inputs, others = pair[0].inputs(first), [(pair[1].reference, second)]
        expected = pair[0].reference.run(first, layers, *inputs, others=others)
        inputs, others = [x.to(kernels.device) for x in inputs], [(pair[1].cache, second)]
        calls = pair[0].calls
        assert_close(pair[0].cache.run(first, layers, *inputs, others=others), expected)
        assert pair[0].calls == calls
        for twins in pair:
            twins.check_memory()


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_graphs_serve_other_batches_of_their_size(kernels, flashinfer, shape):
    twins = Twins(kernels, shape, windows=(None, None) if shape.latent else (None, 5))
    spans, rng = twins.prefill([4, 7, 5, 13], room=20), random.Random(0)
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
    assert [twins.calls for twins in pair] == [5, 8]


@pytest.mark.parametrize("limit", ["MAX_PAGES", "MAX_MASK_BYTES"])
def test_a_pass_too_large_for_the_buffers_is_eager(kernels, flashinfer, monkeypatch, limit):
    monkeypatch.setattr(pool, limit, {"MAX_PAGES": 2, "MAX_MASK_BYTES": 32}[limit])
    twins = Twins(kernels, HEADS)
    small, large = twins.prefill([5, 6])
    replayed = [twins.check(step([span], [[-1, -1]])) for span in (small, small, large)]
    assert replayed == [False, True, False]


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(32, 32, 128), (64, 1, 256)])
def test_the_workspace_holds_the_largest_graph(kernels, flashinfer, heads, kv_heads, head_dim):
    shape = CacheShape(1, heads, kv_heads, head_dim, 128, torch.bfloat16)
    memory = torch.zeros(1, shape.block_bytes, dtype=torch.uint8, device=kernels.device)
    its, size = kernels.cache(memory, shape).pool, padding.Size(padding.MAX_BATCH, 4, False)
    its._table.fill_(1)
    its.wrapper(size).plan(
        its.table([Span([0], 1, 1 + size.width)] * size.batch), None
    )  # or raises
    assert size.rows == padding.MAX_ROWS and not its._table[: size.batch].any()


def test_every_operation_but_attention_can_be_recorded(kernels):
    """So this much of graphs is tested on a GPU that lacks FlashInfer."""
    device = kernels.device
    memory = torch.zeros(4, HEADS.block_bytes, dtype=torch.uint8, device=device)
    caches = [
        PagedCache(memory.clone(), HEADS, pool.TritonPool, graphs) for graphs in (True, False)
    ]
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
        kernels.filter(again.clone(), {0: Filter(1, 0.1, 5, 0.9)})
        kernels.sample(again, [1.0] * len(again), range(len(again)))
        twins.cache.move([(spans[0].blocks, 7, 6)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(again, first)
