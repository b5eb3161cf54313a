"""Chooses each row's experts, and lists each expert's rows. Neither needs a sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftmesh_kernels.interface import Routing

_ROWS = 4  # a program routes so many
_MATRICES, _CHOICES = 4, 1024  # a program lists the rows of so many, from so many at a time


@triton.jit
def _best(merits, among, column):
    """`[rows, 1]`: the lowest column with the highest merit."""
    top = tl.max(tl.where(among, merits, float("-inf")), 1, keep_dims=True)
    return tl.min(tl.where(among & (merits == top), column, 1 << 30), 1, keep_dims=True)


@triton.jit
def _at(values, column, own):
    return tl.sum(tl.where(column == own, values, 0.0), 1, keep_dims=True)


# Aligned logits would be read in wider vectors, and summed in another order.
@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["logits"])
def route_kernel(
    logits,
    bias,
    experts,
    weights,
    rows,
    routing: tl.constexpr,
    count: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    places: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    column = tl.broadcast_to(tl.arange(0, width)[None, :], (height, width))
    free = column < count
    x = tl.load(logits + tl.minimum(row, rows - 1) * count + column, free, float("-inf"))
    if routing.sigmoid:
        scores = tl.sigmoid(x)
    else:
        scores = tl.exp(x - tl.max(x, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    merits = scores + tl.load(bias + column, free, 0.0)
    merits = tl.where(merits == merits, merits, float("-inf"))  # NaN still gets real experts

    if routing.top_groups < routing.groups:
        size: tl.constexpr = count // routing.groups
        group, worth = column // size, tl.zeros((height, width), tl.float32)
        for number in range(routing.groups):
            own = group == number
            leader = _best(merits, own, column)
            total = _at(merits, column, leader)
            if routing.sigmoid and size > 1:
                total += _at(merits, column, _best(merits, own & (column != leader), column))
            worth = tl.where(own, total, worth)
        closed = free
        for _ in range(routing.top_groups):
            closed = closed & (group != _best(worth, closed, column) // size)
        merits = tl.where(closed, float("-inf"), merits)

    place = tl.arange(0, places)[None, :]
    chosen, shares = tl.zeros((height, places), tl.int32), tl.zeros((height, places), tl.float32)
    for rank in range(routing.top_k):
        expert = _best(merits, free, column)
        free = free & (column != expert)
        chosen = tl.where(place == rank, expert, chosen)
        shares = tl.where(place == rank, _at(scores, column, expert), shares)
    if routing.normalize:
        shares /= tl.sum(shares, 1, keep_dims=True) + 1e-20
    index, exists = row * routing.top_k + place, (row < rows) & (place < routing.top_k)
    tl.store(experts + index, chosen, exists)
    tl.store(weights + index, shares * routing.scale, exists)


@triton.jit
def _numbers(which, index, total, count):
    """`count` stands for no matrix. What lies past the end belongs to no list."""
    number = tl.load(which + index, index < total, 0)
    number = tl.where((number < 0) | (number >= count), count, number)
    return tl.where(index < total, number, 1 << 30)


@triton.jit(do_not_specialize=["total", "count"])
def group_kernel(which, order, bounds, total, count, height: tl.constexpr, tile: tl.constexpr):
    matrix = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    before = tl.zeros((height, 1), tl.int32)
    for start in range(0, total, tile):
        number = _numbers(which, start + tl.arange(0, tile)[None, :], total, count)
        before += tl.sum((number < matrix).to(tl.int32), 1, keep_dims=True)
    tl.store(bounds + matrix, before, matrix <= count + 1)
    for start in range(0, total, tile):
        index = start + tl.arange(0, tile)[None, :]
        own = (_numbers(which, index, total, count) == matrix).to(tl.int32)
        tl.store(order + before + tl.cumsum(own, 1) - 1, index, own != 0)
        before += tl.sum(own, 1, keep_dims=True)


def route(logits: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    (rows, count), top_k = logits.shape, routing.top_k
    experts, weights = (
        logits.new_empty(rows, top_k, dtype=t) for t in (torch.int32, torch.float32)
    )
    widths = map(triton.next_power_of_2, (count, top_k))
    with torch.cuda.device(logits.get_device()):
        route_kernel[(triton.cdiv(rows, _ROWS),)](
            logits.contiguous(), bias, experts, weights, rows, routing, count, _ROWS, *widths
        )
    return experts, weights


def group(which: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns `order` and `bounds`: matrix m has the rows `order[bounds[m] : bounds[m + 1]]`.

    The rows that name no matrix come last, as if they were those of matrix `count`.
    """
    order, bounds = which.new_empty(len(which)), which.new_empty(count + 2)
    with torch.cuda.device(which.get_device()):
        group_kernel[(triton.cdiv(count + 2, _MATRICES),)](
            which.contiguous(), order, bounds, len(which), count, _MATRICES, _CHOICES
        )
    return order, bounds
