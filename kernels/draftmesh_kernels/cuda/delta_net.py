"""The Triton kernels of the gated delta net, and of Mamba-2, which lacks its delta rule.

A step is all that a token does to a layer's state: the convolution's input, its result with the
queries and keys normalised, each value head's decay, and each one's beta. Mamba-2 normalises
nothing, and has its step's length for beta.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftmesh_kernels.cuda.fused import store_both
from draftmesh_kernels.cuda.rounding import result_and_copy
from draftmesh_kernels.interface import DeltaNetWeights, MambaWeights, StateShape
from draftmesh_kernels.reference_states import L2_EPS, Weights

_COLUMNS = 32  # of a head's state, which a program holds in registers
_CHANNELS = 1024  # of a history, a program
_GATED_HEADS = 8  # a program
_L2_EPS = tl.constexpr(L2_EPS)


@triton.jit
def _store_step(step, saved, is_saved, index, values, exists):
    tl.store(step + index, values, exists)
    tl.store(saved + index, values, exists & is_saved)


@triton.jit
def steps_kernel(
    x,
    histories,
    sources,
    convolution,
    convolution_bias,
    rates,
    step_bias,
    steps,
    saved,
    y,
    slot_stride,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    delta_rule: tl.constexpr,
    width: tl.constexpr,
    tile: tl.constexpr,
):
    """A program has one row's query, key or value of one head."""
    keys: tl.constexpr = 2 * key_heads * key_dim
    channels: tl.constexpr = keys + heads * value_dim
    inputs: tl.constexpr = channels + heads * value_dim + (1 + delta_rule) * heads
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head = part - 2 * key_heads
    within = tl.arange(0, tile)
    channel = tl.where(head < 0, part * key_dim, keys + head * value_dim) + within
    exists = within < tl.where(head < 0, key_dim, value_dim)

    sources += row * (width + 2)
    history_end = histories + tl.load(sources) * slot_stride
    history_end += (width - 1) * channels
    mixed = tl.zeros([tile], tl.float32)
    for back in tl.static_range(width):
        source = tl.load(sources + 2 + back)
        value = tl.load(x + source * inputs + channel, exists & (source >= 0), 0.0)
        value += tl.load(history_end + source * channels + channel, exists & (source < 0), 0.0)
        mixed += value * tl.load(convolution + (width - 1 - back) * channels + channel, exists, 0.0)
    if convolution_bias is not None:
        mixed += tl.load(convolution_bias + channel, exists, 0.0)
    mixed *= tl.sigmoid(mixed)
    if delta_rule:
        length = tl.where(part < key_heads, key_dim**-0.5, 1.0)
        mixed *= tl.where(head < 0, length * tl.rsqrt(tl.sum(mixed * mixed, 0) + _L2_EPS), 1.0)

    step, saved_row = steps + row * 2 * (channels + heads), tl.load(sources + 1)
    saved, is_saved = saved + saved_row * 2 * (channels + heads), saved_row >= 0
    _store_step(step, saved, is_saved, channel, tl.load(x + row * inputs + channel, exists), exists)
    _store_step(step, saved, is_saved, channels + channel, mixed, exists)
    if head >= 0:
        tl.store(y + (row * heads + head) * value_dim + within, 0.0, exists)  # no run has padding
        a = tl.load(x + (row + 1) * inputs - heads + head) + tl.load(step_bias + head)
        # Mamba-2's steps are short enough that `log(1 + small)` would lose their digits.
        small = tl.exp(-tl.abs(a))
        grown = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        softplus = tl.maximum(a, 0.0) + (tl.log(1 + small) if delta_rule else grown)
        decay = tl.exp(-tl.load(rates + head) * softplus)
        _store_step(step, saved, is_saved, 2 * channels + head, decay, head >= 0)
        beta = softplus
        if delta_rule:
            beta = tl.sigmoid(tl.load(x + (row + 1) * inputs - 2 * heads + head))
        _store_step(step, saved, is_saved, 2 * channels + heads + head, beta, head >= 0)


# One binary serves prefill, trees and commits, so that all three round alike.
@triton.jit(do_not_specialize=["steps_stride", "answers"])
def advance_kernel(
    states,
    steps,
    runs,
    y,
    slot_stride,
    layer_stride,
    steps_stride,
    answers,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    delta_rule: tl.constexpr,
    key_tile: tl.constexpr,
    tile: tl.constexpr,
):
    """A program takes some columns of one head's state through one run of rows."""
    keys: tl.constexpr = key_heads * key_dim
    channels: tl.constexpr = 2 * keys + heads * value_dim
    run = runs + 4 * tl.program_id(0)
    at, settled, end = tl.load(run + 1), tl.load(run + 2), tl.load(run + 3)
    layer, head = (tl.program_id(1) // heads).to(tl.int64), tl.program_id(1) % heads
    i, j = tl.arange(0, key_tile), tl.program_id(2) * tile + tl.arange(0, tile)
    own = states + tl.load(run) * slot_stride + layer * layer_stride
    own += (head * key_dim + i[:, None]) * value_dim + j[None, :]
    exists = (i[:, None] < key_dim) & (j[None, :] < value_dim)
    state = tl.load(own, exists & (at < end), 0.0)
    committed = state
    key_at, value_at = head // (heads // key_heads) * key_dim + i, head * value_dim + j
    while at < end:
        row = tl.load(runs + at)
        if row < 0:
            state, row = committed, -1 - row
        step = steps + layer * steps_stride + row * 2 * (channels + heads) + channels
        key = tl.load(step + keys + key_at, i < key_dim, 0.0)[:, None]
        state *= tl.load(step + channels + head)
        error = tl.load(step + 2 * keys + value_at, j < value_dim, 0.0)
        if delta_rule:
            error -= tl.sum(state * key, 0)
        state += key * (error * tl.load(step + channels + heads + head))[None, :]
        if answers != 0:
            query = tl.load(step + key_at, i < key_dim, 0.0)[:, None]
            result = tl.sum(state * query, 0)
            tl.store(y + row * heads * value_dim + value_at, result, j < value_dim)
        at += 1
        if at == settled:
            committed = state
            tl.store(own, state, exists)


@triton.jit
def shift_kernel(
    histories,
    steps,
    runs,
    slot_stride,
    layer_stride,
    steps_stride,
    step_size: tl.constexpr,
    channels: tl.constexpr,
    length: tl.constexpr,
    tile: tl.constexpr,
):
    """Appends a run's committed inputs to its history."""
    run, layer = runs + 4 * tl.program_id(0), tl.program_id(1).to(tl.int64)
    channel = tl.program_id(2) * tile + tl.arange(0, tile)
    history = histories + tl.load(run) * slot_stride + layer * layer_stride + channel
    first, end = tl.load(run + 1), tl.load(run + 2)
    exists = (channel < channels) & (first < end)
    for place in tl.static_range(length):
        at = end - length + place
        row = tl.load(runs + at, at >= first, 0)
        new = steps + layer * steps_stride + row * step_size + channel
        old = history + (place + end - first) * channels
        value = tl.load(new, exists & (at >= first), 0.0)
        value += tl.load(old, exists & (at < first), 0.0)
        tl.store(history + place * channels, value, exists)


@triton.jit
def gate_kernel(
    y,
    copy,
    gates,
    norm,
    skip,
    values,
    gates_stride,
    values_stride,
    eps,
    heads: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
):
    """In place, on one row's results of some heads. They are normalised, or get Mamba-2's skip."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, width)[None, :]
    head = tl.program_id(1) * height + tl.arange(0, height)[:, None]
    within, exists = head * size + column, (head < heads) & (column < size)
    x = tl.load(y + row * heads * size + within, exists, 0.0)
    gate = tl.load(gates + row * gates_stride + within, exists, 0.0)
    if skip is None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / size + eps)
        x *= scale * tl.load(norm + column, column < size, 0.0)
    else:
        value = tl.load(values + row * values_stride + within, exists, 0.0)
        x += value * tl.load(skip + head, head < heads, 0.0)
    store_both(y, copy, row * heads * size + within, x * gate * tl.sigmoid(gate), exists)


def step_size(shape: StateShape) -> int:
    return 2 * (shape.channels + shape.value_heads)


def layer(
    shape: StateShape,
    states: Tensor,
    saved: Tensor,
    x: Tensor,
    weights: Weights,
    sources: Tensor,
    runs: Tensor,
    count: int,
) -> Tensor:
    """`states` is `[slots, 1, a layer's values]`, and `saved` `[rows, step_size]`.

    `sources` has each row's slot, its row in `saved` or -1, and then the rows of its convolution
    from itself backwards. Negative ones count back from the end of the slot's history.
    """
    y, copy = result_and_copy(x, len(x), shape.value_heads * shape.value_dim)
    steps = x.new_empty(1, len(x), step_size(shape))
    with torch.cuda.device(x.get_device()):
        steps_kernel[(len(x), 2 * shape.key_heads + shape.value_heads)](
            x,
            _histories(shape, states),
            sources,
            weights.convolution,
            weights.convolution_bias if isinstance(weights, MambaWeights) else None,
            weights.rates,
            weights.step_bias,
            steps,
            saved,
            y,
            states.stride(0),
            **_sizes(shape),
            width=shape.conv_width,
            tile=triton.next_power_of_2(max(shape.key_dim, shape.value_dim)),
        )
        advance(shape, states, steps, runs, count, y)
        gate_kernel[(len(y), triton.cdiv(shape.value_heads, _GATED_HEADS))](
            y,
            copy,
            x[:, shape.channels :],
            weights.norm if isinstance(weights, DeltaNetWeights) else None,
            weights.skip if isinstance(weights, MambaWeights) else None,
            steps[0, :, 2 * shape.channels - y.shape[1] :],
            x.stride(0),
            steps.stride(1),
            weights.eps if isinstance(weights, DeltaNetWeights) else 0.0,
            heads=shape.value_heads,
            size=shape.value_dim,
            height=_GATED_HEADS,
            width=triton.next_power_of_2(shape.value_dim),
        )
    return y


def advance(
    shape: StateShape,
    states: Tensor,
    steps: Tensor,
    runs: Tensor,
    count: int,
    y: Tensor | None,
) -> None:
    """Takes `states` `[slots, layers, values]` through `steps` `[layers, rows, step_size]`.

    `runs` starts with four numbers for each of `count`: a slot, and where in `runs` its rows begin,
    where the committed ones end, and where all end. Row `-1 - r` is r after the committed ones.
    """
    layers, strides = len(steps), (*states.stride()[:2], steps.stride(0))
    grid = (count, layers * shape.value_heads, triton.cdiv(shape.value_dim, _COLUMNS))
    with torch.cuda.device(steps.get_device()):
        advance_kernel[grid](
            states,
            steps,
            runs,
            steps if y is None else y,
            *strides,
            int(y is not None),
            **_sizes(shape),
            key_tile=triton.next_power_of_2(shape.key_dim),
            tile=_COLUMNS,
        )
        shift_kernel[(count, layers, triton.cdiv(shape.channels, _CHANNELS))](
            _histories(shape, states),
            steps,
            runs,
            *strides,
            step_size=step_size(shape),
            channels=shape.channels,
            length=shape.conv_width - 1,
            tile=_CHANNELS,
        )


def _histories(shape: StateShape, states: Tensor) -> Tensor:
    return states[..., shape.value_heads * shape.key_dim * shape.value_dim :]


def _sizes(shape: StateShape) -> dict[str, int]:
    heads = {"key_heads": shape.key_heads, "heads": shape.value_heads}
    sizes = {"key_dim": shape.key_dim, "value_dim": shape.value_dim}
    return heads | sizes | {"delta_rule": int(shape.delta_rule)}
