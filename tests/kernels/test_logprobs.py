"""The C++ filters and logprobs, against torch's."""

import math

import pytest
import torch

import draftmesh_kernels
from draftmesh_kernels import Filter
from draftmesh_kernels.logprobs import in_torch, logprobs_of

FILTERS = [
    Filter(temperature, min_p, top_k, top_p)
    for temperature in (1e-30, 0.7, 5)
    for min_p in (0, 0.01, 1)
    for top_k in (0, 1, 40)
    for top_p in (0, 0.31, 0.993, 1)
]


def filtered(name, logits, filters):
    logits = logits.clone()
    draftmesh_kernels.load(name, threads=2).filter(logits, dict(enumerate(filters)))
    return logits


@pytest.mark.parametrize("size", [41, 3001])
@pytest.mark.parametrize("tied", [False, True])
def test_filters_drop_what_the_references_do(size, tied):
    logits = 3 * torch.randn(len(FILTERS) + 1, size, generator=torch.manual_seed(size))
    logits[:, ::7] = -math.inf
    logits = logits.round() if tied else logits
    # The reference cannot tell apart the weights that underflow, and neither can be sampled.
    kept, expected = (filtered(name, logits, FILTERS) for name in ("portable", "reference"))
    warm = [row for row, each in enumerate(FILTERS) if each.temperature > 1e-30]
    assert torch.equal(kept[warm], expected[warm])
    assert torch.equal(kept.amax(1), logits.amax(1)) and torch.equal(kept[-1], logits[-1])


@pytest.mark.parametrize("odd", [-math.inf, math.inf])
def test_a_row_without_a_finite_best_is_not_filtered(odd):
    logits = torch.tensor([[odd, -math.inf, odd]])
    assert torch.equal(filtered("portable", logits, [Filter(1, 0.5, 1, 0.5)]), logits)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(("size", "alternatives"), [(1, 1), (37, 0), (37, 37), (5000, 20)])
def test_logprobs_are_torchs_in_float64(size, alternatives, raw):
    logits = 8 * torch.randn(5, size, generator=torch.manual_seed(size))
    tokens = torch.randint(size, (5, 1))
    expected = in_torch(logits.double(), tokens, alternatives, raw)
    for ours, its in zip(logprobs_of(logits, tokens, alternatives, raw), expected, strict=True):
        torch.testing.assert_close(ours, its.to(ours.dtype), rtol=1.2e-7, atol=1e-7)


def test_equal_alternatives_are_in_the_order_of_their_ids_and_share_a_rank():
    logits = (torch.arange(300.0) % 3)[None]
    for count in (1, 7, 150):
        _, rank, ids, _ = logprobs_of(logits, torch.tensor([[4]]), count, False)
        assert ids[0].tolist() == [*range(2, 300, 3), *range(1, 300, 3)][:count]
        assert rank == 101


@pytest.mark.parametrize(("token", "alternatives"), [(-1, 0), (3, 0), (0, 4)])
def test_what_lies_outside_the_logits_is_refused(token, alternatives):
    with pytest.raises(ValueError, match=r"out of range|more alternatives"):
        logprobs_of(torch.zeros(1, 3), torch.tensor([[token]]), alternatives, False)
