"""Each narrow format against what its own library says it holds, on each instruction set."""

import pytest
import torch
from torch.testing import assert_close

import draftmesh_kernels
from draftmesh.model.checkpoint.gguf.header import TYPES
from draftmesh.model.weights.gguf_blocks import BLOCKS
from draftmesh_kernels import Quantized
from draftmesh_kernels.cpu import CpuKernels
from draftmesh_kernels.formats import RUN, BlockFp8, Floats, joined
from draftmesh_kernels.quantize import quantize
from support.gguf_files import random_weight

KINDS = [*BLOCKS, "int4", "fp8", "float16"]


def weight_of(kind, outputs=70, inputs=512):
    """And its values."""
    if kind in BLOCKS:
        return random_weight(kind, outputs, inputs)
    floats = torch.randn(outputs, inputs) / 8
    if kind == "float16":
        return Quantized(Floats(), inputs, {"values": floats.half()}), floats.half().float()
    if kind == "int4":
        return (weight := quantize(floats, kind)), weight.float()
    values, scales = (
        (floats * 400).to(torch.float8_e4m3fn),
        torch.rand(outputs, inputs // 128) / 400,
    )
    weight = Quantized(
        BlockFp8(128), inputs, {"values": values.view(torch.uint8), "scales": scales}
    )
    return weight, values.float() * scales.repeat_interleave(128, 1)


def exact_inputs(rows, inputs):
    """Rounding these to int8 changes nothing, so that a kernel's only error is float32's."""
    codes = torch.randint(-127, 128, (rows, inputs // RUN, RUN))
    codes[..., 5] = 127
    return (codes * torch.rand(rows, inputs // RUN, 1) / 127).flatten(1)


def assert_product(actual, x, values, error=1e-5):
    size = (x.abs() @ values.abs().T).clamp(min=1e-20)
    assert_close(actual / size, x @ values.T / size, atol=error, rtol=0)


def assert_rounded_product(actual, x, values):
    """Each input may be off by half a step of int8."""
    half_step = x.abs().amax(1, keepdim=True) / 254
    assert ((actual - x @ values.T).abs() <= half_step * values.abs().sum(1)).all()
    assert_product(actual, x, values, 1e-2)


def test_every_type_that_is_admitted_has_a_format():
    assert set(TYPES) == {"F32", "F16", "BF16", *BLOCKS}


@pytest.mark.parametrize("kind", KINDS)
def test_a_format_holds_its_values_and_multiplies_by_them(native, kind):
    weight, values = weight_of(kind)
    matrix = native.matrix(weight)
    assert torch.equal(weight.float(), values)
    assert torch.equal(matrix.embed(range(70)), values)
    x, bias, residual = exact_inputs(37, 512), torch.randn(70), torch.randn(37, 70)
    assert_product(matrix.linear(x), x, values)
    assert torch.equal(matrix.linear(x, bias, residual), matrix.linear(x) + bias + residual)
    x = torch.randn(3, 512) * torch.tensor([[1e-20], [0], [1e20]])
    assert_rounded_product(matrix.linear(x), x, values)


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_depends_on_that_row_alone(native, kind):
    matrix, x = native.matrix(weight_of(kind, 40, 256)[0]), torch.randn(140, 256)
    x[7, 3], x[9, 100] = torch.nan, torch.inf
    alone = torch.cat([matrix.linear(row) for row in x.split(1)])
    assert alone[7].isnan().all() and not alone[9].isfinite().any()
    for threads, counts in ((1, [*range(2, 19), 33, 140]), (3, (5, 65, 140))):
        draftmesh_kernels.load(native.name, threads)
        for rows in counts:
            assert_close(matrix.linear(x[-rows:]), alone[-rows:], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_weight_is_cut_scaled_and_joined_with_no_value_changed(native, kind):
    weight, values = weight_of(kind)
    rows, factors = torch.randperm(70)[:45], 2.0 ** torch.randint(-20, 20, (45,))
    for columns in (slice(256, 512), slice(0, 100), slice(96, 300), slice(301, 512)):
        cut, expected = weight[rows].columns(columns), values[rows][:, columns]
        cut, expected = cut.times(factors), expected * factors[:, None]
        assert torch.equal(cut.float(), expected)
        assert torch.equal(native.matrix(cut).embed(range(45)), expected)
        x = torch.randn(2, cut.inputs)
        assert_rounded_product(native.matrix(cut).linear(x), x, expected)
    [whole] = joined([weight[:9], weight[9:]])
    assert torch.equal(whole.float(), values)


def test_parts_of_any_formats_make_one_matrix_or_one_expert(native):
    parts = [weight_of("Q4_K", 40)[0], torch.randn(7, 512).bfloat16(), weight_of("Q6_K", 33)[0]]
    x, bias, residual = torch.randn(5, 512), torch.randn(80), torch.randn(5, 80)
    expected = torch.cat([native.matrix(part).linear(x) for part in parts], 1)
    assert torch.equal(native.matrix(*parts).linear(x, bias, residual), expected + bias + residual)
    others = [part[torch.arange(len(part)).flip(0)] for part in parts]
    chosen = native.stack([others, parts], 2).chosen(x, torch.tensor([1, 0, 1, 2, 1]).int())
    assert torch.equal(chosen[::2], expected[::2]) and not chosen[3].any()
    assert torch.equal(chosen[1:2], native.matrix(*others).linear(x[1:2]))


def test_int4_is_within_a_step_of_each_weight():
    weight = torch.randn(1030, 75)
    weight[3] = 0
    error = (quantize(weight, "int4").float() - weight).abs()
    assert (error <= weight.abs().amax(1, keepdim=True) / 7.9).all()
    assert error.norm() < 0.1 * weight.norm()


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (33, 7), (64, 577), (100, 2048)])
def test_bfloat16_in_12_bits_gives_the_same_bits(native, outputs, inputs):
    weight = (torch.randn(outputs, inputs) / 8).bfloat16()
    rare = torch.rand(outputs, inputs) < 3e-4
    weight[rare] = (torch.randn(outputs, inputs) * 1e-20).bfloat16()[rare]
    plain = CpuKernels(native.name, 2, compress=False).matrix(weight)
    compressed = native.matrix(weight)
    assert torch.equal(compressed.embed(range(outputs)), weight.float())
    for rows in (1, 4, 13, 110):
        x = torch.randn(rows, inputs)
        assert torch.equal(compressed.linear(x), plain.linear(x))
