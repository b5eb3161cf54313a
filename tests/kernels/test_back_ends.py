"""Every back end gives the bits of docs/arithmetic.md, so each case has one digest."""

import logging
import math
import random
from fractions import Fraction

import pytest
import torch
from torch.testing import assert_close

import draftmesh_kernels
from draftmesh_kernels import CacheShape, SelfCheckError, Span, self_check
from draftmesh_kernels.cpu import CpuKernels, instruction_sets
from draftmesh_kernels.interface import ONE_ARITHMETIC
from draftmesh_kernels.self_check import CASES, Inputs, digest

LARGEST, LEAST_NORMAL = torch.finfo().max, 2.0**-126
EXTREMES = [0.0, 2.0**-149, 1e-39, LEAST_NORMAL, 1e-20, 1e19, LARGEST, math.inf, math.nan]
SEEDS = range(8)
# Of all the seeds together. They change only with ARITHMETIC_VERSION.
DIGESTS = {
    "float32 weights": "9bb46b34d618",
    "float16 weights": "1e63a1b66a99",
    "bfloat16 weights": "470d1ec5d7ce",
    "whole bfloat16 weights": "36c49e32d28d",
    "int8 and fp8 weights": "119db3a9ed58",
    "grouped weights": "6b03f71f1b43",
    "codebooks and fp8 factors": "d9e3e3ab96cf",
    "float32 attention": "13c732ef57d3",
    "bfloat16 attention": "484188ad585a",
    "fp8 attention": "62b820f00738",
    "recurrent layers": "6245d31adc39",
    "Mamba-2": "ef42e1f24093",
    "sparse attention": "1f27ca7c3c14",
    "encoders": "b773eadd08b0",
    "norms, activations and experts": "95ac31020718",
}


class WildInputs(Inputs):
    """Any sizes. By the seed, the values are ordinary, tiny, huge, or strewn with extremes."""

    def __init__(self, name, seed):
        super().__init__(f"{name} {seed}")
        self.random, self.kind = random.Random(f"{name} {seed}").random, seed % 4

    def pick(self, choices):
        return choices[int(self.random() * len(choices))]

    def size(self, usual):
        return self.pick(range(1, 2 * usual + 2))

    def floats(self, *shape):
        values = super().floats(*shape)
        values *= self.pick([[1], [1, 2.0**-63, 2.0**-127], [1, 2.0**62, 2.0**125], [1]][self.kind])
        for _ in range(self.pick([0, 1, 3]) if self.kind == 3 else 0):
            values.view(-1)[self.pick(range(values.numel()))] = self.pick(EXTREMES) * self.pick(
                [1, -1]
            )
        return values


def wild_digest(kernels, name):
    case, _ = CASES[name]
    return digest(result for seed in SEEDS for result in case(kernels, WildInputs(name, seed)))


@pytest.mark.parametrize("threads", [1, 64])
def test_odd_sizes_and_extreme_values_have_the_recorded_bits(native, threads):
    kernels = CpuKernels(native.name, threads)
    assert {name: wild_digest(kernels, name) for name in CASES} == DIGESTS


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("name", instruction_sets())
def test_each_back_end_passes_its_self_check(name, exact):
    assert self_check.failures(name, exact) == ()
    arithmetic = draftmesh_kernels.load(name, 1, exact=exact).arithmetic
    assert arithmetic == ("amx" if name == "amx" and not exact else ONE_ARITHMETIC)


@pytest.fixture
def broken(monkeypatch):
    """The back ends whose norms are off by one bit."""
    names, rms_norm = set(), CpuKernels.rms_norm

    def faulty(self, *arguments):
        y = rms_norm(self, *arguments)
        y.view(torch.int32)[0, 0] ^= self.name in names
        return y

    monkeypatch.setattr(CpuKernels, "rms_norm", faulty)
    monkeypatch.setattr(self_check, "failures", self_check.failures.__wrapped__)
    return names


@pytest.mark.skipif(len(instruction_sets()) < 2, reason="needs a second back end")
def test_a_back_end_with_other_bits_is_passed_over_or_refused(broken, caplog):
    best, second, *_ = instruction_sets()
    assert draftmesh_kernels.load("auto", 1).name == best
    broken.add(best)
    with caplog.at_level(logging.WARNING):
        assert draftmesh_kernels.load("auto", 1).name == second
    fault = f"the {best} kernels fail their self-check (norms, activations and experts)"
    assert caplog.messages == [f"{fault}, so they are passed over"]
    with pytest.raises(SelfCheckError, match=f"the {best} kernels fail"):
        draftmesh_kernels.load(best, 1)
    broken.update(instruction_sets())
    with pytest.raises(SelfCheckError, match="the portable kernels fail"):
        draftmesh_kernels.load("auto", 1)


def test_a_library_that_turned_denormals_off_changes_nothing(native):
    torch.set_flush_denormal(True)
    kernels = CpuKernels(native.name, 2)
    assert wild_digest(kernels, "float32 weights") == DIGESTS["float32 weights"]


def rounded(exact, flush):
    """A fraction as the nearest float32, ties to even. It must not overflow."""
    if not exact:
        return 0.0
    power = math.frexp(exact)[1] - 24
    step = Fraction(2) ** (power if flush else max(power, -149))
    result = float(round(exact / step) * step)
    return 0.0 if flush and abs(result) < LEAST_NORMAL else result


def fused_sum(x, weights, pairs):
    """In exact fractions, so that it owes nothing to any processor."""
    total = 0.0
    for step in range(len(x)):
        a, b = (each[step ^ pairs] for each in (x, weights))
        if not (pairs and min(abs(a), abs(b)) < LEAST_NORMAL):
            total = rounded(Fraction(a) * Fraction(b) + Fraction(total), flush=pairs)
    return total


@pytest.mark.parametrize("scales", [(1, 1), (2.0**-63, 2.0**-63), (2.0**-126, 9), (9, 2.0**-126)])
def test_a_sum_is_fused_and_in_order_and_bfloat16_follows_the_pair_rule(native, dtype, scales):
    x, weight = torch.randn(2, 134) * scales[0], (torch.randn(3, 134) * scales[1]).to(dtype)
    pairs, inputs = dtype == torch.bfloat16, x.to(dtype).tolist()
    expected = [[fused_sum(row, each, pairs) for each in weight.tolist()] for row in inputs]
    assert native.matrix(weight).linear(x).tolist() == expected


def test_a_multiply_add_is_rounded_once(native):
    """In float64 the sum is a tie, which a second rounding would take upwards."""
    x, residual = torch.tensor([[1 + 2.0**-23]]), torch.tensor([[2.0**24 + 2]])
    assert native.scale_add(x, 1 - 2.0**-23, residual).item() == 2.0**24 + 2


def test_the_pair_rule_at_the_ends_of_the_range(native):
    def product(x, weights):
        return native.matrix(torch.tensor([weights]).bfloat16()).linear(torch.tensor([x])).item()

    assert product([2.0**-80, 1], [-(2.0**-80), LEAST_NORMAL]) == LEAST_NORMAL  # rounds up to it
    assert product([2.0**-70, 1], [-(2.0**-70), LEAST_NORMAL]) == 0
    assert product([2.0**-64, 1], [2.0**-64, LEAST_NORMAL]) == 1.25 * LEAST_NORMAL
    assert product([2.0, 1], [2.0**127, -(2.0**127)]) == 2.0**127  # the product alone overflows
    assert product([LARGEST, 0], [1, 0]) == math.inf  # as a bfloat16


class Context:
    """Two heads over one kv head. Each token's query, key and value are fixed random rows."""

    def __init__(self, kernels, block_size, latent=0):
        self.shape = shape = CacheShape(1, 2, 1, 8, block_size, torch.float32, latent)
        self.blocks = range(600 // block_size + 1)
        memory = torch.full((len(self.blocks), shape.block_bytes), 0xFF, dtype=torch.uint8)
        self.cache = kernels.cache(memory, shape)
        self.rows = torch.randn(600, 32, generator=torch.Generator().manual_seed(0)) * 2

    def store(self, tokens, span):
        attention, rows = self.cache.attention([span]), self.rows[list(tokens)]
        if self.shape.latent:
            attention.store_latents(0, rows[:, 24:].contiguous())
        else:
            attention.rope_and_store(0, rows, torch.ones(len(rows), 8))
        return attention, rows[:, :16].contiguous()

    def run(self, tokens, start, parents=(), window=None, dropped=0):
        span = Span(self.blocks, start, start + len(tokens), parents, dropped=dropped)
        attention, queries = self.store(tokens, span)
        return attention.attend(0, queries, 0.35, window)


@pytest.mark.parametrize("window", [None, 3, 270])
@pytest.mark.parametrize(("block_size", "trunk"), [(16, 253), (19, 256), (300, 510), (5, 250)])
def test_a_tree_across_a_split_is_the_same_as_its_paths(native, block_size, trunk, window):
    rng, context = random.Random(trunk), Context(native, block_size)
    parents = [rng.randrange(max(-1, node - 4), node) for node in range(30)]
    context.store(range(trunk), Span(context.blocks, 0, trunk))
    tree, paths = context.run(range(trunk - 1, trunk + 30), trunk - 1, parents, window), {-1: []}
    for node, parent in enumerate(parents):
        paths[node] = [*paths[parent], trunk + node]
        assert torch.equal(context.run(paths[node], trunk, window=window)[-1], tree[1 + node])


@pytest.mark.parametrize("window", [None, 40, 270])
def test_splits_are_at_the_same_positions_for_any_chunk_and_block(native, reference, window):
    whole = Context(native, 16).run(range(530), 0, window=window)
    assert_close(whole, Context(reference, 16).run(range(530), 0, window=window))
    context = Context(native, 23)
    for start in range(0, 530, 53):
        chunk = context.run(range(start, start + 53), start, window=window)
        assert torch.equal(chunk, whole[start : start + 53])
    if window:  # the blocks before the window have gone
        rest = Context(native, 16).run(range(208, 530), 0, window=window, dropped=208)
        assert torch.equal(rest[window:], whole[208 + window :])


@pytest.mark.parametrize("latent", [0, 6])
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_value_that_is_not_finite_reaches_only_the_rows_that_see_it(native, latent, value):
    context, parents = Context(native, 16, latent), [-1, -1, 0, 1]
    expected = context.run(range(9), 0, parents)
    context.rows[5, 25] = value
    actual, spared = context.run(range(9), 0, parents), [0, 1, 2, 3, 4, 6, 8]
    assert torch.equal(actual[spared], expected[spared]) and not actual[[5, 7]].isfinite().all()
