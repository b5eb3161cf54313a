import random
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import draftmesh_kernels
from draftmesh_kernels import CacheShape, Span

LAYER = 1
# heads, kv_heads, head_dim, block_size, and for MLA the latent
SHAPES = [(4, 4, 64, 16), (9, 3, 16, 32), (14, 1, 8, 4), (2, 1, 24, 19), (2, 2, 2, 1)]
SHAPES += [(16, 1, 200, 16, 150), (3, 1, 10, 5, 7)]


class Bench:
    """One layer's cache, fed with tokens whose projections are fixed random rows."""

    def __init__(self, kernels, sizes, dtype, window, first_slot=0):
        self.shape = shape = CacheShape(2, *sizes[:4], dtype, sum(sizes[4:]), first_slot)
        self.window = None if shape.latent else window
        count = 256 // shape.block_size + 2
        # Bytes of 0xff are NaN, so any use of an unwritten slot shows.
        self.memory = torch.full((count, shape.block_bytes + 8), 0xFF, dtype=torch.uint8)
        self.cache = kernels.cache(self.memory[:, 4:-4], shape)
        blocks = random.Random(0).sample(range(count), count)
        self.blocks, self.other_blocks = blocks[::2], blocks[1::2]
        generator = torch.Generator().manual_seed(0)
        width = (shape.heads + 2 * shape.kv_heads) * shape.head_dim
        self.projections = torch.randn(200, width, generator=generator)
        angles = torch.randn(200, shape.head_dim // 2, generator=generator)
        self.rotations = torch.cat([angles.cos(), angles.sin()], 1)
        # Two shapes have sinks, from one that counts for nothing to one that takes all.
        sinks = {SHAPES[1]: torch.arange(-4.0, 5) ** 3 * 3, SHAPES[3]: torch.tensor([2.0, -1])}
        self.sinks = sinks.get(sizes)

    def run(self, tokens, *spans):
        attention = self.cache.attention(spans)
        positions = [position for span in spans for position in span.positions()]
        qkv = self.projections[list(tokens)]
        size = self.shape.head_dim
        if self.shape.latent:
            queries = qkv[:, 2 * size :].contiguous()
            attention.store_latents(LAYER, qkv[:, :size].contiguous())
        else:
            queries = attention.rope_and_store(LAYER, qkv, self.rotations[positions])
        return attention.attend(LAYER, queries, size**-0.5, self.window, self.sinks)


@pytest.fixture(params=[torch.bfloat16, torch.float32, torch.float8_e4m3fn], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=SHAPES, ids=str)
def sizes(request):
    return request.param


@pytest.fixture(params=[None, 3, 21])
def window(request):
    return request.param


def random_tree(rng, nodes):
    return [rng.randrange(max(-1, node - 4), node) for node in range(nodes)]


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


def test_attention_matches_the_reference_to_rounding(native, reference, sizes, dtype, window):
    parents = random_tree(random.Random(1), 20)
    outputs = []
    for kernels in (native, reference):
        bench = Bench(kernels, sizes, dtype, window)
        a, b = bench.blocks, bench.other_blocks
        passes = [
            bench.run(range(41), Span(a, 0, 40), Span(b, 0, 1)),
            bench.run(range(50, 80), Span(a, 40, 53, parents[:12]), Span(b, 1, 18)),
            bench.run(range(90, 98), Span(a, 53, 61, parents)),  # the tree grows
        ]
        bench.cache.move([(a, 47, 41)])
        outputs.append(torch.cat([*passes, bench.run([99], Span(a, 42, 43))]))
    assert_close(*outputs, atol=1e-5, rtol=1e-5)


def test_a_row_is_the_same_at_any_chunk_size_and_thread_count(native, sizes, dtype, window):
    whole = Bench(native, sizes, dtype, window)
    expected = whole.run(range(70), Span(whole.blocks, 0, 70))
    for chunk, threads in [(1, 1), (2, 2), (5, 3), (16, 1), (33, 4)]:
        bench = Bench(draftmesh_kernels.load(native.name, threads), sizes, dtype, window)
        for start in range(0, 70, chunk):
            end = min(70, start + chunk)
            neighbour = Span(bench.other_blocks, 0, 3)
            rows = bench.run(
                [7, 8, 9, *range(start, end)], neighbour, Span(bench.blocks, start, end)
            )
            assert torch.equal(rows[3:], expected[start:end])


@pytest.mark.parametrize("trunk", [1, 14, 32])
def test_a_tree_node_is_the_same_as_the_end_of_its_path(native, sizes, dtype, window, trunk):
    parents = random_tree(random.Random(trunk), 25)
    bench = Bench(native, sizes, dtype, window)
    tree = bench.run(range(trunk + 25), Span(bench.blocks, 0, trunk + 25, parents))
    for node in range(25):
        tokens = [*range(trunk), *(trunk + n for n in path_to(node, parents))]
        plain = bench.run(tokens, Span(bench.other_blocks, 0, len(tokens)))
        assert torch.equal(tree[trunk + node], plain[-1])


def test_slots_before_the_first_are_never_read(native, reference, sizes, dtype):
    for kernels in (native, reference):
        plain, shifted = (Bench(kernels, sizes, dtype, None, first) for first in (0, 1))
        shifted.rotations = plain.rotations.roll(1, 0)
        expected = plain.run(range(70), Span(plain.blocks, 0, 70, [-1, -1, 0]))
        assert_close(shifted.run(range(70), Span(shifted.blocks, 1, 71, [-1, -1, 0])), expected)
        assert (shifted.memory[:, :4] == 0xFF).all() and (shifted.memory[:, -4:] == 0xFF).all()


def test_fp8_rounds_as_torch_does_and_saturates(native):
    exact = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (exact[1:] + exact[:-1]) / 2
    values = torch.cat([exact, ties, ties * 1.001, ties * 0.999, torch.tensor([465, 1e9])])
    values = torch.cat([values, -values])[None]
    size = values.shape[1]
    cache = native.cache(
        torch.empty(1, size, dtype=torch.uint8),
        CacheShape(1, 1, 1, size, 1, torch.float8_e4m3fn, size),
    )
    attention = cache.attention([Span([0], 0, 1)])
    attention.store_latents(0, values)
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(cache.latents(0, [0], 0, 1), expected)
    assert torch.equal(attention.attend(0, torch.zeros(1, size), 1, None), expected)


@pytest.mark.parametrize(
    ("span", "cause"),
    [
        (Span([99], 0, 1), "block id"),
        (Span([-1], 0, 1), "block id"),
        (Span([0], 0, 17), "too few blocks"),
        (Span([0], 3, 3), "start < end"),
        (Span([0], 0, 3, [1, 0]), "parent"),
        (Span([0], 0, 1, [-1]), "trunk"),
    ],
)
def test_a_bad_span_is_refused(native, span, cause):
    with pytest.raises(ValueError, match=cause):
        Bench(native, SHAPES[0], torch.float32, None).cache.attention([span])


def test_a_sink_is_a_score_whose_value_is_zero(native):
    """With queries of zeros every key scores 0, so a sink of log n counts as n keys."""
    bench = Bench(native, SHAPES[0], torch.float32, None)
    bench.run(range(4), span := Span(bench.blocks, 0, 4))
    attend = partial(bench.cache.attention([span]).attend, LAYER, torch.zeros(4, 256), 0.1, None)
    counts, keys = torch.tensor([0, 1, 2, 5.0]), torch.arange(1, 5)[:, None]
    shares = (keys / (keys + counts)).repeat_interleave(64, 1)
    assert_close(attend(counts.log()), attend() * shares)
    with pytest.raises(ValueError, match="one value a head"):
        attend(counts[:3])
