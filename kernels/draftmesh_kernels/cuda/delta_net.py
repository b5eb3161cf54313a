"""The Triton kernels of the gated delta net, and of Mamba-2, which lacks its delta rule.

A step is all that a token does to a layer's state: the convolution's input, its result with the
queries and keys normalised, each value head's decay, and each one's beta. Mamba-2 normalises
nothing, and has its step's length for beta.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftmesh_kernels.interface import DeltaNetWeights, MambaWeights, StateShape
from draftmesh_kernels.reference_states import L2_EPS, Weights

_COLUMNS = 32  # of a head's state, which a program holds in registers
_CHANNELS = 1024  # of a history, a program
_L2_EPS = tl.constexpr(L2_EPS)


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

    history_end = histories + tl.load(sources + row * (width + 1)) * slot_stride
    history_end += (width - 1) * channels
    mixed = tl.zeros([tile], tl.float32)
    for back in tl.static_range(width):
        source = tl.load(sources + row * (width + 1) + 1 + back)
        value = tl.load(x + source * inputs + channel, exists & (source >= 0), 0.0)
        value += tl.load(history_end + source * channels + channel, exists & (source < 0), 0.0)
        mixed += value * tl.load(convolution + (width - 1 - back) * channels + channel, exists, 0.0)
    if convolution_bias is not None:
        mixed += tl.load(convolution_bias + channel, exists, 0.0)
    mixed *= tl.sigmoid(mixed)
    if delta_rule:
        length = tl.where(part < key_heads, key_dim**-0.5, 1.0)
        mixed *= tl.where(head < 0, length * tl.rsqrt(tl.sum(mixed * mixed, 0) + _L2_EPS), 1.0)

    step = steps + row * 2 * (channels + heads)
    tl.store(step + channel, tl.load(x + row * inputs + channel, exists), exists)
    tl.store(step + channels + channel, mixed, exists)
    if head >= 0:
        a = tl.load(x + (row + 1) * inputs - heads + head) + tl.load(step_bias + head)
        # Mamba-2's steps are short enough that `log(1 + small)` would lose their digits.
        small = tl.exp(-tl.abs(a))
        grown = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
        softplus = tl.maximum(a, 0.0) + (tl.log(1 + small) if delta_rule else grown)
        tl.store(step + 2 * channels + head, tl.exp(-tl.load(rates + head) * softplus))
        beta = softplus
        if delta_rule:
            beta = tl.sigmoid(tl.load(x + (row + 1) * inputs - 2 * heads + head))
        tl.store(step + 2 * channels + heads + head, beta)


# One binary serves prefill, trees and commits, so that all three round alike.
@triton.jit(do_not_specialize=["steps_stride", "writes", "answers"])
def advance_kernel(
    states,
    steps,
    runs,
    y,
    slot_stride,
    layer_stride,
    steps_stride,
    writes,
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
    run = runs + 3 * tl.program_id(0)
    layer, head = (tl.program_id(1) // heads).to(tl.int64), tl.program_id(1) % heads
    i, j = tl.arange(0, key_tile), tl.program_id(2) * tile + tl.arange(0, tile)
    own = states + tl.load(run) * slot_stride + layer * layer_stride
    own += (head * key_dim + i[:, None]) * value_dim + j[None, :]
    exists = (i[:, None] < key_dim) & (j[None, :] < value_dim)
    state = tl.load(own, exists, 0.0)
    key_at, value_at = head // (heads // key_heads) * key_dim + i, head * value_dim + j
    at, end = tl.load(run + 1), tl.load(run + 2)
    while at < end:
        row = tl.load(runs + at)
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
    if writes != 0:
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
    """Appends a run's inputs to its history."""
    run, layer = runs + 3 * tl.program_id(0), tl.program_id(1).to(tl.int64)
    channel = tl.program_id(2) * tile + tl.arange(0, tile)
    history = histories + tl.load(run) * slot_stride + layer * layer_stride + channel
    first, end = tl.load(run + 1), tl.load(run + 2)
    for place in tl.static_range(length):
        at = end - length + place
        row = tl.load(runs + tl.maximum(at, first))
        new = steps + layer * steps_stride + row * step_size + channel
        old = history + (place + end - first) * channels
        value = tl.load(new, (channel < channels) & (at >= first), 0.0)
        value += tl.load(old, (channel < channels) & (at < first), 0.0)
        tl.store(history + place * channels, value, channel < channels)


@triton.jit
def gated_norm_kernel(y, gates, norm, gates_stride, eps, size: tl.constexpr, tile: tl.constexpr):
    """In place, on one row's result of one head."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, tile)
    within = tl.program_id(1) * size + column
    own = y + row * tl.num_programs(1) * size + within
    x = tl.load(own, column < size, 0.0)
    gate = tl.load(gates + row * gates_stride + within, column < size, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 0) / size + eps) * tl.load(norm + column, column < size, 0.0)
    tl.store(own, x * gate * tl.sigmoid(gate), column < size)


def step_size(shape: StateShape) -> int:
    return 2 * (shape.channels + shape.value_heads)


def steps_of(
    shape: StateShape, states: Tensor, x: Tensor, sources: Tensor, weights: Weights
) -> Tensor:
    """`states` is `[slots, 1, a layer's values]`, and the result `[1, rows, step_size]`.

    `sources` has each row's slot, then the rows of its convolution from itself backwards.
    Negative ones count back from the end of the slot's history.
    """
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
            states.stride(0),
            **_sizes(shape),
            width=shape.conv_width,
            tile=triton.next_power_of_2(max(shape.key_dim, shape.value_dim)),
        )
    return steps


def advance(
    shape: StateShape,
    states: Tensor,
    steps: Tensor,
    runs: Tensor,
    count: int,
    y: Tensor | None,
    writes: bool,
) -> None:
    """Takes `states` `[slots, layers, values]` through `steps` `[layers, rows, step_size]`.

    `runs` starts with `count` triples: a slot, and where its rows begin and end in `runs`.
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
            int(writes),
            int(y is not None),
            **_sizes(shape),
            key_tile=triton.next_power_of_2(shape.key_dim),
            tile=_COLUMNS,
        )
        if writes:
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


def gated_norm(shape: StateShape, y: Tensor, x: Tensor, weights: DeltaNetWeights) -> None:
    """Of `y`, in place, with the gates that the layer's input `x` has."""
    size, gates = shape.value_dim, x[:, shape.channels :]
    with torch.cuda.device(x.get_device()):
        gated_norm_kernel[(len(y), shape.value_heads)](
            y,
            gates,
            weights.norm,
            x.stride(0),
            weights.eps,
            size=size,
            tile=triton.next_power_of_2(size),
        )


def skip_and_gate(shape: StateShape, y: Tensor, x: Tensor, steps: Tensor, skip: Tensor) -> Tensor:
    """Mamba-2's, in place of that."""
    size = y.shape[1]
    values = steps[0, :, 2 * shape.channels - size : 2 * shape.channels]
    skipped = torch.unflatten(values, 1, (shape.value_heads, -1)) * skip[:, None]
    return (y + skipped.flatten(1)) * torch.nn.functional.silu(x[:, shape.channels :][:, :size])


def _histories(shape: StateShape, states: Tensor) -> Tensor:
    return states[..., shape.value_heads * shape.key_dim * shape.value_dim :]


def _sizes(shape: StateShape) -> dict[str, int]:
    heads = {"key_heads": shape.key_heads, "heads": shape.value_heads}
    sizes = {"key_dim": shape.key_dim, "value_dim": shape.value_dim}
    return heads | sizes | {"delta_rule": int(shape.delta_rule)}
