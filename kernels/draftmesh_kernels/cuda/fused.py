"""The operations between a layer's matrices, each in one launch. Rows do not affect one another."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftmesh_kernels.cuda.rounding import result_and_copy

_TILE = 2048  # values of a program


@triton.jit
def store_both(y, copy, index, values, mask):
    """Fills what `result_and_copy` gave."""
    tl.store(y + index, values, mask)
    tl.store(copy + index, values.to(tl.bfloat16), mask)


@triton.jit
def _tile(rows, size: tl.constexpr, tile: tl.constexpr):
    """A program's indices into `[rows, size]`, their rows and columns, and which of them exist."""
    index = tl.program_id(0) * tile + tl.arange(0, tile)
    return index, (index // size).to(tl.int64), index % size, index // size < rows


# An aligned x would be read in wider vectors, and summed in another order.
@triton.jit(do_not_specialize=["stride", "count"], do_not_specialize_on_alignment=["x"])
def norm_kernel(
    x,
    weight,
    y,
    copy,
    stride,
    count,
    eps,
    heads: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
):
    """A program has `height` of the `count` vectors. A row of x has `heads` of them."""
    vector = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    column = tl.arange(0, width)[None, :]
    exists = (vector < count) & (column < size)
    values = tl.load(x + vector // heads * stride + vector % heads * size + column, exists, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / size + eps)
    weights = tl.load(weight + column, column < size, 0.0)
    store_both(y, copy, vector * size + column, values * scale * weights, exists)


@triton.jit(do_not_specialize=["rows"])
def gated_kernel(
    gates,
    ups,
    y,
    copy,
    gates_stride,
    ups_stride,
    rows,
    alpha,
    limit,
    kind: tl.constexpr,
    size: tl.constexpr,
    tile: tl.constexpr,
):
    index, row, column, exists = _tile(rows, size, tile)
    gate = tl.load(gates + row * gates_stride + column, exists, 0.0)
    up = tl.load(ups + row * ups_stride + column, exists, 0.0)
    if kind == "silu":
        values = gate * tl.sigmoid(gate) * up
    elif kind == "gelu":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        values = gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate)) * up
    elif kind == "clamped":
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        values = gate * tl.sigmoid(alpha * gate) * (tl.minimum(tl.maximum(up, -limit), limit) + 1)
    else:
        values = tl.sigmoid(gate) * up
    store_both(y, copy, index, values, exists)


@triton.jit(do_not_specialize=["row_stride", "head_stride", "rows"])
def rotate_kernel(
    x,
    rotations,
    y,
    copy,
    row_stride,
    head_stride,
    rows,
    heads: tl.constexpr,
    half: tl.constexpr,
    tile: tl.constexpr,
):
    index, row, column, exists = _tile(rows, heads * 2 * half, tile)
    pair = x + row * row_stride + column // (2 * half) * head_stride + column % half
    turn = rotations + row * 2 * half + column % half
    a, b = tl.load(pair, exists, 0.0), tl.load(pair + half, exists, 0.0)
    cos, sin = tl.load(turn, exists, 0.0), tl.load(turn + half, exists, 0.0)
    values = tl.where(column // half % 2 == 0, a * cos - b * sin, b * cos + a * sin)
    store_both(y, copy, index, values, exists)


@triton.jit(do_not_specialize=["rows"])
def real_rows_kernel(x, places, y, copy, rows, size: tl.constexpr, tile: tl.constexpr):
    index, row, _, exists = _tile(rows, size, tile)
    values = tl.load(x + index, tl.load(places + row, exists, -1) >= 0, 0.0)
    store_both(y, copy, index, values.to(tl.float32), exists)


@triton.jit(do_not_specialize=["rows"])
def weighted_sum_kernel(
    x, weights, residual, y, rows, terms: tl.constexpr, size: tl.constexpr, tile: tl.constexpr
):
    index, row, column, exists = _tile(rows, size, tile)
    total = tl.zeros([tile], tl.float32)
    for term in tl.static_range(terms):
        weight = tl.load(weights + row * terms + term, exists, 0.0)
        total += weight * tl.load(x + (row * terms + term) * size + column, exists, 0.0)
    if residual is not None:
        total += tl.load(residual + index, exists, 0.0)
    tl.store(y + index, total, exists)


@triton.jit(do_not_specialize=["rows", "count"])
def scale_chosen_kernel(
    x, which, scales, biases, y, rows, count, size: tl.constexpr, tile: tl.constexpr
):
    index, row, column, exists = _tile(rows, size, tile)
    number = tl.load(which + row, exists, -1)
    held = (number >= 0) & (number < count)
    values = tl.load(x + index, held, 0.0) * tl.load(scales + number, held, 0.0)
    if biases is not None:
        values += tl.load(biases + number * size + column, held, 0.0)
    tl.store(y + index, values, exists)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    (y, copy), size = result_and_copy(x, *x.shape), x.shape[-1]
    rows, width = (
        dense_rows(x.flatten(1) if x.dim() > 1 else x[None]),
        triton.next_power_of_2(size),
    )
    count, height = x.numel() // size, max(1, _TILE // width)
    with torch.cuda.device(x.get_device()):
        norm_kernel[(triton.cdiv(count, height),)](
            rows,
            weight,
            y,
            copy,
            rows.stride(0),
            count,
            eps,
            rows.shape[1] // size,
            size,
            height,
            width,
        )
    return y


def gated(kind: str, gates: Tensor, ups: Tensor, alpha: float = 0, limit: float = 0) -> Tensor:
    """`kind` is silu, gelu, clamped or sigmoid."""
    y, copy = result_and_copy(ups, *ups.shape)
    gates, ups = (dense_rows(each.flatten(0, -2)) for each in (gates, ups))
    strides, factors = (gates.stride(0), ups.stride(0)), (float(alpha), float(limit))
    with torch.cuda.device(y.get_device()):
        gated_kernel[_grid(y)](
            gates, ups, y, copy, *strides, len(ups), *factors, kind, ups.shape[1], _TILE
        )
    return y


def rotate(heads: Tensor, rotations: Tensor) -> Tensor:
    (y, copy), x = result_and_copy(heads, *heads.shape), dense_rows(heads)
    sizes = *x.stride()[:2], *x.shape[:2], x.shape[2] // 2
    with torch.cuda.device(x.get_device()):
        rotate_kernel[_grid(y)](x, rotations.contiguous(), y, copy, *sizes, _TILE)
    return y


def real_rows(x: Tensor, places: Tensor) -> Tensor:
    """x in float32, with zeros in the rows whose place is negative, whatever they held."""
    y, copy = result_and_copy(x, *x.shape)
    with torch.cuda.device(x.get_device()):
        real_rows_kernel[_grid(y)](x.contiguous(), places, y, copy, *x.shape, _TILE)
    return y


def weighted_sum(x: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    y = x.new_empty(len(x), x.shape[2])
    added = None if residual is None else residual.contiguous()
    with torch.cuda.device(x.get_device()):
        weighted_sum_kernel[_grid(y)](
            x.contiguous(), weights.contiguous(), added, y, *x.shape, _TILE
        )
    return y


def scale_add_chosen(x: Tensor, which: Tensor, scales: Tensor, biases: Tensor | None) -> Tensor:
    y, sizes = x.new_empty(x.shape), (which.numel(), len(scales), x.shape[-1])
    with torch.cuda.device(x.get_device()):
        scale_chosen_kernel[_grid(y)](
            x.contiguous(), which.contiguous(), scales, biases, y, *sizes, _TILE
        )
    return y


def dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _grid(y: Tensor) -> tuple[int]:
    return (triton.cdiv(y.numel(), _TILE),)
