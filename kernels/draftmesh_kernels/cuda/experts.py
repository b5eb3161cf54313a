"""Each row through its own expert, in Triton, with no count ever read by the host.

FlashInfer's grouped products give 16-bit results, and its fused layers do the routing's work too.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_OUTPUTS = _INPUTS = 64  # a tile's


@triton.jit(do_not_specialize=["count"])
def grouped_kernel(
    x,
    weights,
    y,
    order,
    bounds,
    count,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    slots: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
):
    """Expert e has the rows `order[bounds[e] : bounds[e + 1]]`. Tiles go expert by expert."""
    each = tl.arange(0, slots)
    starts = tl.load(bounds + each, each < count, 0)
    ends = tl.load(bounds + each + 1, each < count, 0)
    tiles = (ends - starts + tile_rows - 1) // tile_rows
    before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(before.to(tl.int32), 0)
    if expert < count:
        tile = tl.program_id(0) - tl.sum(tl.where(before, tiles, 0), 0)
        rank = tl.load(bounds + expert) + tile * tile_rows + tl.arange(0, tile_rows)
        real = rank < tl.load(bounds + expert + 1)
        row = tl.load(order + rank, real, 0)[:, None]
        output = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)[None, :]
        weight_rows = weights + (expert.to(tl.int64) * outputs + output) * inputs
        total = tl.zeros((tile_rows, tile_outputs), tl.float32)
        for start in range(0, inputs, tile_inputs):
            k = start + tl.arange(0, tile_inputs)
            a = tl.load(x + row * inputs + k[None, :], real[:, None] & (k[None, :] < inputs), 0.0)
            b = tl.load(weight_rows + k[:, None], (output < outputs) & (k[:, None] < inputs), 0.0)
            total = tl.dot(a, b, total, input_precision="ieee")
        tl.store(y + row * outputs + output, total, real[:, None] & (output < outputs))


def grouped_product(x: Tensor, which: Tensor, weights: Tensor) -> Tensor:
    """`weights[which[i]] @ x[i]` in float32, or zeros where there is no such matrix."""
    count, outputs, inputs = weights.shape
    y = x.new_zeros(len(x), outputs, dtype=torch.float32)
    if not len(x):
        return y
    experts, order = which.sort()
    bounds = torch.searchsorted(
        experts, torch.arange(count + 1, dtype=which.dtype, device=x.device), out_int32=True
    )
    tile_rows = 16 if len(x) <= 16 * count else 64
    most_tiles = len(x) // tile_rows + min(count, len(x))
    with torch.cuda.device(x.get_device()):
        grouped_kernel[(most_tiles, triton.cdiv(outputs, _OUTPUTS))](
            x.contiguous(),
            weights,
            y,
            order,
            bounds,
            count,
            outputs=outputs,
            inputs=inputs,
            slots=max(2, triton.next_power_of_2(count)),
            tile_rows=tile_rows,
            tile_outputs=_OUTPUTS,
            tile_inputs=_INPUTS,
        )
    return y
