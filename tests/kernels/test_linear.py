import pytest
import torch
from torch.testing import assert_close

import draftmesh_kernels
from draftmesh_kernels.quantize import quantize

SHAPES = [(1, 1), (16, 2), (33, 7), (100, 64), (64, 577)]


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_linear_matches_the_reference_to_rounding(native, reference, dtype, outputs, inputs):
    weight = torch.randn(outputs, inputs).to(dtype)
    ours, theirs = native.matrix(weight), reference.matrix(weight)
    for rows in (1, 5, 13, 110):
        x = torch.randn(rows, inputs).to(dtype).float()  # exact in AVX-512 BF16's inputs too
        bias, residual = torch.randn(outputs), torch.randn(rows, outputs)
        for extras in ((), (bias,), (None, residual), (bias, residual)):
            assert_close(ours.linear(x, *extras), theirs.linear(x, *extras), atol=2e-4, rtol=1e-5)


@pytest.mark.parametrize(("outputs", "inputs"), [*SHAPES, (20, 9000)])
def test_int8_matches_the_reference_to_the_inputs_rounding(native, reference, outputs, inputs):
    weight, x = (
        torch.randn(outputs, inputs),
        torch.randn(14, inputs) * torch.logspace(-3, 3, 14)[:, None],
    )
    weight[0], x[0], x[1] = 1, 1, 0  # the largest sum that there can be, and a row with no scale
    ours, theirs = (k.matrix(quantize(weight, "int8")) for k in (native, reference))
    size = x.norm(dim=1, keepdim=True).clamp(min=1e-9)
    assert_close(ours.linear(x) / size, theirs.linear(x) / size, atol=3e-3, rtol=0)
    assert torch.equal(ours.embed(range(outputs)), theirs.embed(range(outputs)))
    assert_close(ours.embed(range(outputs)), weight, atol=float(weight.abs().max()) / 253, rtol=0)


@pytest.mark.parametrize("int8", [False, True])
def test_a_row_of_linear_depends_on_that_row_alone(native, dtype, int8):
    weight = torch.randn(70, 131).to(dtype)
    matrix = native.matrix(quantize(weight, "int8") if int8 else weight)
    x = torch.randn(120, 131)
    alone = torch.cat([matrix.linear(row) for row in x.split(1)])
    for threads in (1, 2, 5):
        draftmesh_kernels.load(native.name, threads)
        for rows in [*range(2, 35), 49, 97, 120]:
            assert torch.equal(matrix.linear(x[-rows:]), alone[-rows:])


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_embed_returns_the_weights_exactly(native, dtype, outputs, inputs):
    weight = torch.randn(outputs, inputs).to(dtype)
    ids = torch.randperm(outputs).tolist()
    assert torch.equal(native.matrix(weight).embed(ids), weight[ids].float())


def test_wrong_shapes_are_refused(native):
    matrix = native.matrix(torch.randn(4, 6))
    with pytest.raises(ValueError, match=r"x must have shape \[2, 6\]"):
        matrix.linear(torch.randn(2, 5))
    with pytest.raises(ValueError, match="bias"):
        matrix.linear(torch.randn(2, 6), torch.randn(3))
    with pytest.raises(ValueError, match="residual"):
        matrix.linear(torch.randn(2, 6), None, torch.randn(1, 4))
    with pytest.raises(ValueError, match="token id"):
        matrix.embed([4])
    with pytest.raises(ValueError, match="bfloat16 or float32"):
        native.matrix(torch.randn(4, 6).double())
