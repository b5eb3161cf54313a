import pytest
import torch
from torch.testing import assert_close

from draftmesh_kernels import Routing
from draftmesh_kernels.quantize import quantize


@pytest.mark.parametrize(
    "routing",
    [
        Routing(1),
        Routing(6, normalize=True),
        Routing(4, 8, 3, scale=16),
        Routing(8, 4, 2, True, True, 2.5),
    ],
)
def test_routing_matches_the_reference(native, reference, routing):
    logits, bias = torch.randn(50, 32), 0.1 * routing.sigmoid * torch.randn(32)
    assert_close(native.route(logits, bias, routing), reference.route(logits, bias, routing))
    experts, _ = native.route(torch.full((1, 32), torch.nan), bias, routing)
    assert 0 <= experts.min() <= experts.max() < 32


@pytest.mark.parametrize("int8", [False, True])
def test_a_stack_gives_each_row_the_bits_of_its_own_matrix(native, reference, dtype, int8):
    weights = [[quantize(w, "int8") if int8 else w] for w in torch.randn(5, 37, 21).to(dtype)]
    stack, matrices = native.stack(weights, 5), [native.matrix(*parts) for parts in weights]
    for rows in (1, 7, 600):
        x, which = torch.randn(rows, 21), torch.randint(-1, 7, (rows,), dtype=torch.int32)
        expected = [
            matrices[index].linear(row[None])[0] if 0 <= index < 5 else torch.zeros(37)
            for row, index in zip(x, which.tolist(), strict=True)
        ]
        assert torch.equal(stack.chosen(x, which), torch.stack(expected))
    x, theirs = torch.randn(3, 5, 21).to(dtype).float(), reference.stack(weights, 5)
    assert_close(stack.each(x), theirs.each(x), atol=2e-3, rtol=0)
    assert_close(stack.chosen(x[0], which[:5]), theirs.chosen(x[0], which[:5]), atol=2e-3, rtol=0)
