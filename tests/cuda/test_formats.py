"""Every format of weights stays narrow on the device, and gives the reference's products."""

import pytest
import torch

from draftmesh_kernels import Quantized
from draftmesh_kernels.cuda.packing import pack
from draftmesh_kernels.formats import Floats
from draftmesh_kernels.reference import ReferenceKernels
from support.formats import KINDS, any_weight

reference = ReferenceKernels()
NARROW = [kind for kind in KINDS if "float" not in kind]


def assert_product(actual, expected, x, weights):
    """Rounding a weight to bfloat16 changes it by at most 2**-8 of itself."""
    bound = x.abs().flatten(0, -2) @ weights.abs().T * 2**-8 + 1e-20
    assert ((actual.cpu() - expected).abs().flatten(0, -2) <= bound).all()
    assert (actual.cpu() - expected).norm() < 0.004 * expected.norm()


def inputs(*shape):
    return torch.randn(*shape).bfloat16().float()


@pytest.mark.parametrize("kind", NARROW)
def test_no_value_changes_and_products_are_right(kernels, kind):
    weight, x = any_weight(kind, 70, 512), inputs(3, 512)
    matrix, values = kernels.matrix(weight), weight.float()
    assert torch.equal(matrix.embed([69, 0, 33]).cpu(), values[[69, 0, 33]])
    assert_product(matrix.linear(x.to(kernels.device)), x @ values.T, x, values)


@pytest.mark.parametrize("kind", NARROW)
def test_a_weight_takes_no_more_bytes_than_it_came_in(kind):
    weight = any_weight(kind, 8, 2560)
    held = sum(t.nbytes for t in pack(weight, torch.device("cpu")).tensors if t is not None)
    assert held <= weight.nbytes * (0.6 if kind in ("awq", "reordered") else 1)  # a byte a code


@pytest.mark.parametrize("kind", ["fp8", "Q4_K", "int8", "awq"])
def test_a_ranks_share_of_the_inputs(kernels, kind):
    weight, x = any_weight(kind, 20, 512).columns(slice(176, 376)), inputs(19, 200)
    actual = kernels.matrix(weight).linear(x.to(kernels.device))
    assert_product(actual, x @ weight.float().T, x, weight.float())


def test_fp8s_scales_multiply_the_sums_so_that_no_weight_is_rounded(kernels):
    weight, x = any_weight("fp8", 20, 300), inputs(2, 300)
    weight.tensors["values"][0, :254] = torch.tensor([n for n in range(256) if n & 127 < 127])
    actual = kernels.matrix(weight).linear(x.to(kernels.device))
    torch.testing.assert_close(actual.cpu(), x @ weight.float().T, atol=1e-5, rtol=1e-5)


def test_parts_of_several_formats_lie_side_by_side(kernels):
    parts = [any_weight(kind, 24, 256) for kind in ("Q6_K", "bfloat16", "float16")]
    assert isinstance(parts[2], Quantized) and isinstance(parts[2].format, Floats)
    x, values = inputs(2, 256), torch.cat([part.float() for part in parts])
    assert_product(kernels.matrix(*parts).linear(x.to(kernels.device)), x @ values.T, x, values)


@pytest.mark.parametrize(
    "kinds", [["fp8"] * 3, ["MXFP4"] * 3, ["reordered"] * 3, ["int4", "awq", "awq"]], ids="-".join
)
def test_experts(kernels, kinds):
    matrices = [[any_weight(kind, 24, 256), any_weight("Q4_K", 8, 256)] for kind in kinds]
    stack, expected = (each.stack(matrices, 3) for each in (kernels, reference))
    x, which = inputs(5, 2, 256), torch.tensor([[0, 2], [2, 1], [-1, 0], [3, 2], [1, 0]]).int()
    largest = torch.stack([torch.cat([p.float().abs() for p in ps]) for ps in matrices]).amax(0)
    actual = stack.chosen(x.to(kernels.device), which.to(kernels.device))
    assert_product(actual, expected.chosen(x, which), x, largest)
    x = inputs(2, 3, 256)
    assert_product(stack.each(x.to(kernels.device)), expected.each(x), x, largest)


def test_float16_keeps_its_values_and_its_size(kernels):
    weight, x = any_weight("float16", 20, 256), inputs(3, 256)
    matrix, values = kernels.matrix(weight), weight.float()
    assert pack(weight, torch.device("cpu")).first.nbytes == weight.nbytes
    assert torch.equal(matrix.embed(range(20)).cpu(), values)
    stack, on_device = kernels.stack([[weight]], 1), x.to(kernels.device)
    chosen = stack.chosen(on_device[:, None], on_device.new_zeros(3, 1, dtype=torch.int32))
    for actual in (matrix.linear(on_device), stack.each(on_device[:, None]), chosen):
        torch.testing.assert_close(actual.cpu().view(3, 20), x @ values.T, atol=1e-4, rtol=1e-5)
