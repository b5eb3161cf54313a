"""Products with packed weights, in Triton. Narrow ones are widened a tile at a time, in registers.

An output is summed over fixed tiles of its inputs, in order and by one program. So with a fixed
`tile_rows`, a row's result has the same bits in any batch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftmesh_kernels.cuda.packing import TILE, Packed
from draftmesh_kernels.cuda.store import e4m3

_EMBEDDED_ROWS = 16  # a program


@triton.jit
def _codes(words, row, start, width: tl.constexpr, columns: tl.constexpr, tile: tl.constexpr):
    each: tl.constexpr = 32 // width
    word = tl.load(words + row * (columns // each) + start // each + tl.arange(0, tile // each))
    codes = word[:, :, None] >> (tl.arange(0, each) * width)[None, None, :]
    return tl.reshape(codes & ((1 << width) - 1), (row.shape[0], tile))


@triton.jit
def _looked_up(tensors, row, start, layout: tl.constexpr, tile: tl.constexpr):
    """The low bits of the codes; see `formats.Codebook`."""
    each: tl.constexpr = 32 // layout.span  # indices of a run
    run_bytes: tl.constexpr = each * (8 + layout.high_bits) // 8
    entry = start // layout.span + tl.arange(0, tile // layout.span)[None, :]
    run = tensors[0] + (row * (layout.columns // 32) + entry // each) * run_bytes
    index = tl.load(run + entry % each).to(tl.int32)
    if layout.high_bits > 0:
        bit = entry % each * layout.high_bits
        high = tl.load(run + each + bit // 8).to(tl.int32) >> bit % 8
        index |= (high & ((1 << layout.high_bits) - 1)) << 8
    place = tl.arange(0, layout.span)[None, None, :]
    codes = tl.load(tensors[6] + index)[:, :, None] >> (place % 4 * 8 + place // 4 * 4)
    return tl.reshape(codes & 7, (row.shape[0], tile))


@triton.jit
def _spread(values, row, start, each: tl.constexpr, count: tl.constexpr, tile: tl.constexpr):
    """A row has `count` values, each for `each` columns. Gives one for each column of a tile."""
    step: tl.constexpr = (each | tile) & -(each | tile)  # their greatest common divisor
    index = (start + tl.arange(0, tile // step)[None, :] * step) // each
    loaded = tl.load(values + row * count + index, index < count, 0).to(tl.float32)
    repeated = tl.broadcast_to(loaded[:, :, None], (row.shape[0], tile // step, step))
    return tl.reshape(repeated, (row.shape[0], tile))


@triton.jit
def _unscaled(tensors, row, start, layout: tl.constexpr, tile: tl.constexpr):
    """Narrow weights before their scales, in float32. bfloat16 holds them too."""
    if layout.span > 0:
        code = _looked_up(tensors, row, start, layout, tile)
    else:
        code = _codes(tensors[0], row, start, layout.low, layout.columns, tile)
    if layout.high > 0:
        code |= _codes(tensors[1], row, start, layout.high, layout.columns, tile) << layout.low
    if layout.table_end > 0:
        first = tl.full((1, 1), layout.table_start, tl.uint64)
        half = tl.where(code < 8, first, tl.full((1, 1), layout.table_end, tl.uint64))
        code = ((half >> ((code & 7) * 8).to(tl.uint64)) & 255).to(tl.int32)
    if layout.fp8:
        values = e4m3(code)
    else:  # as the mantissa of 2**23, since a GPU converts integers slowly
        values = (code | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + layout.zero)
    return values


@triton.jit
def _weights(tensors, row, start, layout: tl.constexpr, tile: tl.constexpr):
    """The columns from `start` on of the rows `[n, 1]`."""
    if layout.low == 0:
        column = start + tl.arange(0, tile)[None, :]
        values = tl.load(tensors[0] + row * layout.columns + column, column < layout.columns, 0.0)
    else:
        scale = _spread(tensors[2], row, start, layout.block, layout.blocks, tile)
        if tensors[4] is not None:
            factor = _spread(tensors[4], row, start, layout.group, layout.groups, tile)
            if layout.fp8_factors:
                factor = e4m3(factor.to(tl.int32))
            scale *= factor
        values = scale * _unscaled(tensors, row, start, layout, tile)
        if tensors[3] is not None:
            offset = _spread(tensors[3], row, start, layout.block, layout.blocks, tile)
            if tensors[5] is not None:
                offset *= _spread(tensors[5], row, start, layout.group, layout.groups, tile)
            values += offset
    return values


@triton.jit
def _multiply(
    x,
    y,
    y_stride,
    tensors,
    matrix,
    row,
    real,
    layout: tl.constexpr,
    scale_sums: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile: tl.constexpr,
):
    """The weights are the left operand, which tensor cores can take from registers."""
    row, real = row.to(tl.int64)[None, :], real[None, :]
    output = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)[:, None]
    held = matrix.to(tl.int64) * layout.outputs + tl.minimum(output, layout.outputs - 1)
    total = tl.zeros((tile_outputs, row.shape[1]), tl.float32)
    for start in range(0, layout.inputs, tile):
        k = start + tl.arange(0, tile)[:, None]
        inputs = tl.load(x + row * layout.inputs + k, real & (k < layout.inputs), 0.0)
        if scale_sums:
            codes = _unscaled(tensors, held, start, layout, tile).to(inputs.dtype)
            scale = tl.load(tensors[2] + held * layout.blocks + start // layout.block)
            total += tl.dot(codes, inputs) * scale.to(tl.float32)
        else:
            weights = _weights(tensors, held, start, layout, tile).to(inputs.dtype)
            total = tl.dot(weights, inputs, total, input_precision="ieee")
    tl.store(y + row * y_stride + output, total, real & (output < layout.outputs))


@triton.jit(do_not_specialize=["rows"])
def product_kernel(
    x,
    y,
    y_stride,
    tensors,
    rows,
    layout: tl.constexpr,
    scale_sums: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile: tl.constexpr,
):
    row = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    only = tl.zeros((1, 1), tl.int32)
    _multiply(
        x, y, y_stride, tensors, only, row, row < rows, layout, scale_sums, tile_outputs, tile
    )


@triton.jit(do_not_specialize=["count"])
def grouped_kernel(
    x,
    y,
    y_stride,
    tensors,
    order,
    bounds,
    count,
    slots: tl.constexpr,
    layout: tl.constexpr,
    scale_sums: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile: tl.constexpr,
):
    """Expert e has the rows `order[bounds[e] : bounds[e + 1]]`. Tiles go expert by expert."""
    each = tl.arange(0, slots)
    starts = tl.load(bounds + each, each < count, 0)
    ends = tl.load(bounds + each + 1, each < count, 0)
    tiles = (ends - starts + tile_rows - 1) // tile_rows
    before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(before.to(tl.int32), 0)
    if expert < count:
        own = tl.program_id(0) - tl.sum(tl.where(before, tiles, 0), 0)
        rank = tl.load(bounds + expert) + own * tile_rows + tl.arange(0, tile_rows)
        real = rank < tl.load(bounds + expert + 1)
        row = tl.load(order + rank, real, 0)
        _multiply(
            x, y, y_stride, tensors, expert, row, real, layout, scale_sums, tile_outputs, tile
        )


@triton.jit(do_not_specialize=["rows"])
def embed_kernel(
    ids, y, tensors, rows, layout: tl.constexpr, tile_rows: tl.constexpr, tile: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    start = tl.program_id(1) * tile
    values = _weights(tensors, tl.load(ids + row, row < rows, 0), start, layout, tile)
    column = start + tl.arange(0, tile)[None, :]
    tl.store(y + row * layout.inputs + column, values, (row < rows) & (column < layout.inputs))


def _constants(packed: Packed, few_rows: bool) -> dict[str, Any]:
    layout, wide = packed.layout, packed.input_type == torch.float32
    # A scale that holds for a whole tile multiplies its sum, so no weight is rounded.
    one_scale = layout.block % TILE == 0 and all(each is None for each in packed.tensors[3:])
    return {
        "layout": layout,
        "scale_sums": bool(layout.low) and one_scale,
        "tile_rows": 16 if few_rows or wide else 64,
        "tile_outputs": 32 if wide else 64,
        "tile": TILE if layout.low else 64,
    }


def product(x: Tensor, packed: Packed, y: Tensor, exact: bool) -> None:
    """Writes `x @ weight.T` to y. x has the matrix's input type, and a value for each column."""
    constants = _constants(packed, len(x) <= 16 and not exact)
    across = triton.cdiv(packed.layout.outputs, constants["tile_outputs"])
    with torch.cuda.device(x.get_device()):
        product_kernel[(triton.cdiv(len(x), constants["tile_rows"]), across)](
            x, y, y.stride(0), packed.arguments, len(x), **constants
        )


def grouped_product(
    x: Tensor, packed: Packed, y: Tensor, order: Tensor, bounds: Tensor, exact: bool
) -> None:
    """The same for the rows that each matrix has, with no count ever read by the host."""
    count = len(packed.first)
    constants = _constants(packed, len(x) <= 16 * count and not exact)
    most_tiles = len(x) // constants["tile_rows"] + min(count, len(x))
    slots = max(2, triton.next_power_of_2(count))
    with torch.cuda.device(x.get_device()):
        grouped_kernel[(most_tiles, triton.cdiv(packed.layout.outputs, constants["tile_outputs"]))](
            x, y, y.stride(0), packed.arguments, order, bounds, count, slots=slots, **constants
        )


def embed(ids: Tensor, packed: Packed) -> Tensor:
    """Those rows of a narrow matrix, column by column."""
    y = ids.new_empty(len(ids), packed.layout.inputs, dtype=torch.float32)
    with torch.cuda.device(ids.get_device()):
        embed_kernel[(triton.cdiv(len(ids), _EMBEDDED_ROWS), triton.cdiv(y.shape[1], TILE))](
            ids, y, packed.arguments, len(ids), packed.layout, _EMBEDDED_ROWS, TILE
        )
    return y
