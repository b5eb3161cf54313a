"""Each operation outside the pool against its reference."""

import random

import pytest
import torch

from draftmesh_kernels.cuda import store
from draftmesh_kernels.cuda.rounding import rounded
from draftmesh_kernels.filters import Filter
from draftmesh_kernels.interface import Routing
from draftmesh_kernels.reference import ReferenceKernels
from draftmesh_kernels.reference_cache import narrow
from support.twins import FP8, assert_close

reference = ReferenceKernels()
both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def to(kernels, *tensors):
    return [x.to(kernels.device) for x in tensors]


def exact(*shape):
    """Values that bfloat16 holds, so that only a narrow sum or result would show."""
    return torch.randn(*shape).bfloat16().float()


@both_types
@pytest.mark.parametrize("rows", [0, 1, 19])
def test_linear_and_embed(kernels, dtype, rows):
    weight, inputs = torch.randn(50, 72).to(dtype), (exact(rows, 72), exact(50), exact(rows, 50))
    matrix, expected = kernels.matrix(weight), reference.matrix(weight)
    weight.zero_()
    for count in (1, 2, 3):
        actual = matrix.linear(*to(kernels, *inputs[:count]))
        assert_close(actual, expected.linear(*inputs[:count]), 1e-4)
    assert_close(matrix.embed([49, 0, 49]), expected.embed([49, 0, 49]), 0)


@both_types
@pytest.mark.parametrize(("count", "rows"), [(1, 1), (5, 0), (5, 3), (6, 90), (2, 200), (40, 30)])
def test_stacks(kernels, dtype, count, rows):
    weights, staging = torch.randn(count, 70, 88).to(dtype), torch.empty(70, 88, dtype=dtype)
    stack = kernels.stack(([staging.copy_(weight)] for weight in weights), count)
    expected = reference.stack(([weight] for weight in weights), count)
    x = exact(rows, 88)
    for which in (
        torch.randint(-1, count + 1, (rows,)).int(),
        torch.full((rows,), count - 1).int(),
    ):
        assert_close(stack.chosen(*to(kernels, x, which)), expected.chosen(x, which), 1e-4)
    x, which = exact(rows, 1, 88)[:9], torch.randint(-1, count + 1, (rows, 3)).int()[:9]
    assert_close(stack.chosen(*to(kernels, x, which)), expected.chosen(x, which), 1e-4)
    x = exact(rows, count, 100)[..., :88]
    assert_close(y := stack.each(*to(kernels, x)), expected.each(x), 1e-4)
    assert torch.equal(rounded(y, torch.bfloat16), y.bfloat16())


def test_rms_norm(kernels):
    x, weight = torch.randn(5, 200)[:, :96] / 100, torch.randn(96)
    actual = kernels.rms_norm(*to(kernels, x, weight), 1e-4)
    assert_close(actual, reference.rms_norm(x, weight, 1e-4), 1e-5)


@pytest.mark.parametrize("rows", [0, 7])
def test_fused_operations_and_their_rounded_copies(kernels, rows):
    x, weight, which = (
        5 * torch.randn(rows, 3, 200),
        torch.randn(200),
        torch.randint(-1, 4, (rows, 3)),
    )

    def results(kernels):
        y, vector, numbers = to(kernels, x, weight, which.int())
        return [
            kernels.rms_norm(y[:, 1:], vector, 1e-4),
            kernels.gated_silu(y),
            kernels.gated_gelu(y[:, 0]),
            kernels.gated_clamped(y, 1.702, 7),
            kernels.sigmoid_gate(y[:, 0], y[:, 1]),
            kernels.rotate(y[..., 130:], y[:, 0, :70] / 5),
            kernels.scale_add(y[:, 0], 0.3, y[:, 1]),
            kernels.weighted_sum(y, y[..., 0], y[:, 2]),
            kernels.weighted_sum(y, y[..., 0], None),
            kernels.scale_add_chosen(y, numbers, vector[:3], vector.repeat(3, 1).cumsum(0)),
            kernels.scale_add_chosen(y, numbers, vector[:3], None),
        ]

    for actual, expected in zip(results(kernels), results(reference), strict=True):
        assert_close(actual, expected, 1e-4)
        for view in (actual, actual[1:, ..., 3:]):
            assert torch.equal(rounded(view, torch.bfloat16), view.bfloat16())


@pytest.mark.parametrize(
    "routing",
    [Routing(1), Routing(5, 4, 2, True, True, 2.5), Routing(3, 6, 3), Routing(2, 24, 3, True)],
)
def test_routing(kernels, routing):
    logits, bias = torch.randn(7, 24), torch.randn(24) / 9
    logits[6] = torch.nan
    experts, weights = kernels.route(*to(kernels, logits, bias), routing)
    expected = reference.route(logits[:6], bias, routing)
    assert torch.equal(experts[:6].cpu(), expected[0])
    assert_close(weights[:6], expected[1], 1e-5)
    assert len(set(experts[6].tolist()) & set(range(24))) == routing.top_k


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8], ids=str)
def test_the_cache_is_rounded_as_torch_rounds(kernels, dtype):
    """Every fp8 value, each midpoint, the floats next to those, and some beyond the range."""
    values = torch.arange(127).byte().view(FP8).float()
    values = torch.cat([values, (values[1:] + values[:-1]) / 2, torch.tensor([464, 1e9, 1e-30])])
    values = torch.cat([values, values.nextafter(values + 1), values.nextafter(values / 2)])
    values = torch.stack([values, -values, torch.randn_like(values)])
    cache = torch.zeros(values.shape, dtype=dtype, device=kernels.device)
    store.store_latents(cache, *to(kernels, torch.arange(3) * values.shape[1], values))
    assert torch.equal(cache.cpu().view(torch.uint8), narrow(values, dtype).view(torch.uint8))


@pytest.mark.parametrize(("heads", "key_size", "value_size"), [(128, 192, 128), (3, 64, 64)])
def test_pieces_merge_into_the_whole(kernels, flashinfer, heads, key_size, value_size):
    queries, keys = torch.randn(5, heads, key_size), torch.randn(14, heads, key_size)
    values = torch.randn(14, heads, value_size + 8)[..., 8:]
    merged = []
    for back_end in (kernels, reference):
        q, k, v = to(back_end, queries, keys, values)
        nothing = [back_end.attend_piece(q, k[:0], v[:0], 0.1, False) for _ in range(2)]
        state = back_end.merge(*nothing)
        assert not state[0].any() and state[1].isneginf().all()
        for piece, causal in ((slice(9, 14), True), (slice(2), False), (slice(2, 9), True)):
            state = back_end.merge(state, back_end.attend_piece(q, k[piece], v[piece], 0.1, causal))
        merged.append(state)
    for actual, expected in zip(*merged, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(("vocab_size", "count"), [(1, 1), (5, 9), (1024, 1), (1025, 4), (5000, 3)])
def test_sample(kernels, vocab_size, count):
    rng = random.Random(vocab_size)
    temperatures = [0, 1, 0.3, 1e-6, 50, 0, 0.7, 1]
    keys = [0, 2**64 - 1, 2**63, *(rng.getrandbits(64) for _ in range(5))]
    logits = 3 * torch.randn(8, vocab_size)
    logits[5] = logits[5].clamp(max=1)  # ties
    logits[6, :-1] = -torch.inf  # fewer allowed than are asked for
    logits[7] = 0  # the noise alone
    ids, scores = kernels.sample(*to(kernels, logits), temperatures, keys, count)
    expected = reference.sample(logits, temperatures, keys, count)
    assert torch.equal(ids.cpu(), expected[0])
    assert_close(scores, expected[1], 1e-6)


def test_filters(kernels):
    settings = [(1, 0.05, 0, 1), (1e9, 0, 7, 1), (0.7, 0, 0, 0.9), (9, 0.5, 900, 0.5), (1, 0, 0, 0)]
    settings += [(1e-300, 0, 0, 0.5), (1, 0, 3, 1), (1, 0, 40, 0.99)]
    filters = {row + 1: Filter(*each) for row, each in enumerate(settings)}
    logits = 3 * torch.randn(9, 1500)
    logits[6:8] = logits[6:8].round().clamp(max=0)  # ties, of both zeros
    logits[8, 5:] = -torch.inf  # fewer than top_k
    actual = logits.to(kernels.device, copy=True)
    kernels.filter(actual, filters)
    reference.filter(logits, filters)
    assert torch.equal(actual.cpu(), logits) and logits[1:].isinf().any(1).all()


def test_sample_gives_real_ids_for_nan(kernels):
    logits = torch.full((2, 1500), torch.nan, device=kernels.device)
    assert kernels.sample(logits, [0, 1], [1, 2], 2)[0].tolist() == [[0, 1], [0, 1]]
