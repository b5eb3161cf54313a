"""GGUF's tensor types, each told as one of the kernels' formats. No value changes."""

from collections.abc import Callable

import torch
from torch import Tensor

from draftmesh_kernels.formats import BitField, Grouped, Tensors

# Each takes uint8 `[outputs, blocks, bytes]`, and gives tensors that are `[outputs, blocks, n]`.
Split = Callable[[Tensor], Tensors]

_NIBBLES = BitField("low", 4, 16)
_K_NIBBLES = BitField("low", 4, 32)
_K_PAIRS = BitField("low", 2, 32)
_FIFTH, _K_HIGH_BIT = BitField("high", 1, 1), BitField("high", 1, 32)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # e2m1, doubled


def _parts(blocks: Tensor, **sizes: int) -> Tensors:
    """A block's fields in their order, by their bytes. Scales and offsets are float16."""
    pieces = zip(sizes, torch.split(blocks, list(sizes.values()), 2), strict=True)
    return {
        name: piece.view(torch.float16) if name in ("scales", "offsets") else piece
        for name, piece in pieces
    }


def _plain(**sizes: int) -> Split:
    return lambda blocks: _parts(blocks, **sizes)


def _bits(data: Tensor, width: int, run: int) -> Tensor:
    return BitField("", width, run).unpack(data.flatten(1)).view(*data.shape[:2], -1)


def _q8_0(blocks: Tensor) -> Tensors:
    parts = _parts(blocks, scales=2, low=32)
    return parts | {"low": parts["low"] ^ 128}


def _less_minimums(parts: Tensors, scales: Tensor, minimums: Tensor) -> Tensors:
    return parts | {
        "offsets": -parts["offsets"],
        "scale_factors": scales.view(torch.int8),
        "offset_factors": minimums.view(torch.int8),
    }


def _q2_k(blocks: Tensor) -> Tensors:
    parts = _parts(blocks, factors=16, low=64, scales=2, offsets=2)
    factors = parts.pop("factors")
    return _less_minimums(parts, factors & 15, factors >> 4)


def _q3_k(blocks: Tensor) -> Tensors:
    parts = _parts(blocks, high=32, low=64, nibbles=8, pairs=4, scales=2)
    factors = _bits(parts.pop("nibbles"), 4, 8) | _bits(parts.pop("pairs"), 2, 4) << 4
    return parts | {"scale_factors": factors.view(torch.int8) - 32}


def _q4_k(blocks: Tensor, **codes: int) -> Tensors:
    """Of its eight 6-bit factors of each kind, the last four borrow the first four's top bits."""
    parts = _parts(blocks, scales=2, offsets=2, factors=12, **codes)
    words = parts.pop("factors").view(torch.int32)  # four at a time
    *firsts, lasts = (each.contiguous() for each in words.unbind(2))
    factors = [
        torch.stack([first & 0x3F3F3F3F, lasts >> shift & 0x0F0F0F0F | first >> 2 & 0x30303030], 2)
        for first, shift in zip(firsts, (0, 4), strict=True)
    ]
    return _less_minimums(parts, *factors)


def _q6_k(blocks: Tensor) -> Tensors:
    parts = _parts(blocks, low=128, high=64, scale_factors=16, scales=2)
    return parts | {"scale_factors": parts["scale_factors"].view(torch.int8)}


def _iq4_xs(blocks: Tensor) -> Tensors:
    parts = _parts(blocks, scales=2, pairs=2, nibbles=4, low=128)
    factors = _bits(parts.pop("nibbles"), 4, 1) | _bits(parts.pop("pairs"), 2, 1) << 4
    return parts | {"scale_factors": factors.view(torch.int8) - 32}


def _mxfp4(blocks: Tensor) -> Tensors:
    parts = _parts(blocks, exponents=1, low=16)
    halved = (2.0 ** torch.arange(-128, 128, dtype=torch.float64)).bfloat16()
    return {"low": parts["low"], "scales": halved[parts["exponents"].int()]}


def _with_table(values: tuple[int, ...]) -> Grouped:
    return Grouped(4, (_NIBBLES,), -min(values), tuple(value - min(values) for value in values))


BLOCKS: dict[str, tuple[Grouped, Split]] = {
    "Q4_0": (Grouped(4, (_NIBBLES,), 8), _plain(scales=2, low=16)),
    "Q4_1": (Grouped(4, (_NIBBLES,)), _plain(scales=2, offsets=2, low=16)),
    "Q5_0": (Grouped(5, (_NIBBLES, _FIFTH), 16), _plain(scales=2, high=4, low=16)),
    "Q5_1": (Grouped(5, (_NIBBLES, _FIFTH)), _plain(scales=2, offsets=2, high=4, low=16)),
    "Q8_0": (Grouped(8, (BitField("low", 8, 32),), 128), _q8_0),
    "Q2_K": (Grouped(2, (_K_PAIRS,)), _q2_k),
    "Q3_K": (Grouped(3, (_K_PAIRS, _K_HIGH_BIT), 4), _q3_k),
    "Q4_K": (Grouped(4, (_K_NIBBLES,)), lambda blocks: _q4_k(blocks, low=128)),
    "Q5_K": (Grouped(5, (_K_NIBBLES, _K_HIGH_BIT)), lambda blocks: _q4_k(blocks, high=32, low=128)),
    "Q6_K": (Grouped(6, (BitField("low", 4, 64), BitField("high", 2, 32)), 32), _q6_k),
    "IQ4_NL": (_with_table(_IQ4), _plain(scales=2, low=16)),
    "IQ4_XS": (_with_table(_IQ4), _iq4_xs),
    "MXFP4": (_with_table(_FP4), _mxfp4),
}
