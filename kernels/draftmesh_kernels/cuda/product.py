"""Products with packed weights, in Triton. Narrow ones are widened a tile at a time, in registers.

A matrix's inputs are split at places that its shape alone decides. Each part is summed tile by
tile, and the parts are added in order, by one program or by several. So with a fixed `tile_rows`,
a row's result has the same bits in any batch.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftmesh_kernels.cuda.fused import dense_rows, store_both
from draftmesh_kernels.cuda.packing import TILE, Packed
from draftmesh_kernels.cuda.rounding import result_and_copy
from draftmesh_kernels.cuda.store import e4m3

MOST_ROWS = 64  # of a tile
_EMBEDDED_ROWS = 16  # a program
_PROGRAMS = 256  # about two for each multiprocessor of an H100
_MOST_PARTS, _LEAST_PART = 8, 512  # the latter in inputs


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
def _sum(
    x,
    tensors,
    held,
    real,
    begin,
    end,
    layout: tl.constexpr,
    scale_sums: tl.constexpr,
    tile: tl.constexpr,
):
    """Over the inputs `[begin, end)`, of the weights' rows `[n, 1]` and the rows at x `[1, m]`.

    The weights are the left operand, which tensor cores can take from registers.
    """
    total = tl.zeros((held.shape[0], x.shape[1]), tl.float32)
    for start in range(begin, end, tile):
        k = start + tl.arange(0, tile)[:, None]
        inputs = tl.load(x + k, real & (k < layout.inputs), 0.0)
        inputs = inputs.to(tl.bfloat16 if layout.low else tensors[0].dtype.element_ty)
        if scale_sums:
            codes = _unscaled(tensors, held, start, layout, tile).to(inputs.dtype)
            scale = tl.load(tensors[2] + held * layout.blocks + start // layout.block)
            total += tl.dot(codes, inputs) * scale.to(tl.float32)
        else:
            weights = _weights(tensors, held, start, layout, tile).to(inputs.dtype)
            total = tl.dot(weights, inputs, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["rows", "own_parts"])
def product_kernel(
    x,
    y,
    y_stride,
    bias,
    residual,
    tensors,
    partials,
    arrivals,
    rows,
    own_parts,
    parts: tl.constexpr,
    part_inputs: tl.constexpr,
    layout: tl.constexpr,
    scale_sums: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile: tl.constexpr,
):
    """A program sums all parts, or one. Then the last of a tile's to arrive adds them up."""
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[None, :]
    output = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)[:, None]
    held = tl.minimum(output, layout.outputs - 1).to(tl.int64)
    own, real, first = x + row * layout.inputs, row < rows, tl.program_id(2)
    exists = real & (output < layout.outputs)
    total = tl.zeros((tile_outputs, tile_rows), tl.float32)
    for part in range(first, first + own_parts):
        begin = part * part_inputs
        end = tl.minimum(begin + part_inputs, layout.inputs)
        total += _sum(own, tensors, held, real, begin, end, layout, scale_sums, tile)
    if own_parts < parts:
        sums = partials + row * parts * layout.outputs + output
        tl.store(sums + first * layout.outputs, total, exists)
        tl.debug_barrier()  # so that one thread's release covers the stores of all
        is_last = tl.atomic_add(arrivals + tl.program_id(1), 1, sem="acq_rel") == parts - 1
        tl.store(arrivals + tl.program_id(1), 0, is_last)
        exists = exists & is_last
        total = tl.zeros((tile_outputs, tile_rows), tl.float32)
        for each in tl.static_range(parts):
            total += tl.load(sums + each * layout.outputs, exists, 0.0, cache_modifier=".cg")
    if bias is not None:
        total += tl.load(bias + held)
    if residual is not None:
        total += tl.load(residual + row * y_stride + output, exists, 0.0)
    tl.store(y + row * y_stride + output, total, exists)


@triton.jit(do_not_specialize=["count", "lists", "repeats"])
def grouped_kernel(
    x,
    y,
    y_stride,
    tensors,
    order,
    bounds,
    count,
    lists,
    repeats,
    slots: tl.constexpr,
    layout: tl.constexpr,
    scale_sums: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile: tl.constexpr,
):
    """Tiles go through `routing.group`'s lists in turn. A list past the matrices gets zeros."""
    each = tl.arange(0, slots)
    starts = tl.load(bounds + each, each < lists, 0)
    ends = tl.load(bounds + each + 1, each < lists, 0)
    tiles = (ends - starts + tile_rows - 1) // tile_rows
    before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(before.to(tl.int32), 0)
    if expert < lists:
        number = tl.program_id(0) - tl.sum(tl.where(before, tiles, 0), 0)
        rank = tl.load(bounds + expert) + number * tile_rows + tl.arange(0, tile_rows)[None, :]
        real = rank < tl.load(bounds + expert + 1)
        row = tl.load(order + rank, real, 0)
        output = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)[:, None]
        held = expert.to(tl.int64) * layout.outputs + tl.minimum(output, layout.outputs - 1)
        own = x + (row // repeats).to(tl.int64) * layout.inputs
        end = tl.where(expert < count, layout.inputs, 0)
        total = _sum(own, tensors, held, real, 0, end, layout, scale_sums, tile)
        tl.store(y + row.to(tl.int64) * y_stride + output, total, real & (output < layout.outputs))


@triton.jit(do_not_specialize=["rows"])
def each_kernel(
    x,
    y,
    copy,
    row_stride,
    matrix_stride,
    tensors,
    rows,
    layout: tl.constexpr,
    scale_sums: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[None, :]
    output = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)[:, None]
    matrix, real = tl.program_id(2).to(tl.int64), row < rows
    held = matrix * layout.outputs + tl.minimum(output, layout.outputs - 1)
    own = x + row * row_stride + matrix * matrix_stride
    total = _sum(own, tensors, held, real, 0, layout.inputs, layout, scale_sums, tile)
    index = (row * tl.num_programs(2) + matrix) * layout.outputs + output
    store_both(y, copy, index, total, real & (output < layout.outputs))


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
        "tile_rows": 16 if few_rows or wide else MOST_ROWS,
        "tile_outputs": 32 if wide else 64,
        "tile": TILE if layout.low else 64,
    }


def _part_inputs(inputs: int, across: int) -> int:
    """Enough parts that a decoding pass, with its one tile of rows, fills a GPU."""
    parts = max(1, min(_MOST_PARTS, triton.cdiv(_PROGRAMS, across), inputs // _LEAST_PART))
    return int(triton.cdiv(inputs, parts * TILE) * TILE)


def new_arrivals(device: torch.device) -> Tensor:
    """The counters of `product`, which leaves them at zero."""
    return torch.zeros(_PROGRAMS, dtype=torch.int32, device=device)


def product(
    x: Tensor,
    packed: Packed,
    y: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    arrivals: Tensor,
    exact: bool,
) -> None:
    """Writes `x @ weight.T + bias + residual` to y, whose strides the residual has too.

    x has the matrix's input type, and a value for each column.
    """
    layout, constants = packed.layout, _constants(packed, len(x) <= 16 and not exact)
    down = triton.cdiv(len(x), constants["tile_rows"])
    across = triton.cdiv(layout.outputs, constants["tile_outputs"])
    parts = triton.cdiv(layout.inputs, part_inputs := _part_inputs(layout.inputs, across))
    deep = parts if down == 1 else 1
    partials = y.new_empty(len(x) * parts * layout.outputs if deep > 1 else 1)
    with torch.cuda.device(x.get_device()):
        product_kernel[(down, across, deep)](
            x,
            y,
            y.stride(0),
            bias,
            residual,
            packed.arguments,
            partials,
            arrivals,
            len(x),
            parts // deep,
            parts,
            part_inputs,
            **constants,
        )


def grouped_product(
    x: Tensor, packed: Packed, y: Tensor, order: Tensor, bounds: Tensor, exact: bool
) -> None:
    """`x @ weight.T` for the rows that each matrix has, with no count ever read by the host.

    If y has more rows than x, each row of x is the input of that many in turn.
    """
    count, lists, rows = len(packed.first), len(bounds) - 1, len(y)
    constants = _constants(packed, rows <= 16 * count and not exact)
    most_tiles = rows // constants["tile_rows"] + min(lists, rows)
    sizes = count, lists, rows // max(1, len(x)), triton.next_power_of_2(count + 1)
    with torch.cuda.device(x.get_device()):
        grouped_kernel[(most_tiles, triton.cdiv(packed.layout.outputs, constants["tile_outputs"]))](
            x, y, y.stride(0), packed.arguments, order, bounds, *sizes, **constants
        )


def each_product(x: Tensor, packed: Packed, exact: bool) -> Tensor:
    """See `Stack.each`. The kernel reads a view of x where it lies, and rounds it."""
    x, (rows, count, _), outputs = dense_rows(x), x.shape, packed.layout.outputs
    y, copy = result_and_copy(x, rows, count, outputs)
    # More stages of float32 inputs would not fit in every GPU's shared memory.
    constants = _constants(packed, rows <= 16 and not exact) | {"num_stages": 2}
    down = triton.cdiv(rows, constants["tile_rows"])
    with torch.cuda.device(x.get_device()):
        each_kernel[(down, triton.cdiv(outputs, constants["tile_outputs"]), count)](
            x, y, copy, *x.stride()[:2], packed.arguments, rows, **constants
        )
    return y


def embed(ids: Tensor, packed: Packed) -> Tensor:
    """Those rows of a narrow matrix, column by column."""
    y = ids.new_empty(len(ids), packed.layout.inputs, dtype=torch.float32)
    with torch.cuda.device(ids.get_device()):
        embed_kernel[(triton.cdiv(len(ids), _EMBEDDED_ROWS), triton.cdiv(y.shape[1], TILE))](
            ids, y, packed.arguments, len(ids), packed.layout, _EMBEDDED_ROWS, TILE
        )
    return y
