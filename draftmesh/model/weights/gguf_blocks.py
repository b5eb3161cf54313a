"""GGUF's tensor types, each told as one of the kernels' formats. No value changes."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from draftmesh.model.weights.block_fields import Split, bits_of, fields_of
from draftmesh.model.weights.gguf_codebooks import CODEBOOK_BLOCKS
from draftmesh_kernels.formats import BitField, Grouped, Tensors

_NIBBLES = BitField("low", 4, 16)
_K_NIBBLES = BitField("low", 4, 32)
_K_PAIRS = BitField("low", 2, 32)
_FIFTH, _K_HIGH_BIT = BitField("high", 1, 1), BitField("high", 1, 32)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # e2m1, doubled


def _plain(**sizes: int) -> Split:
    return lambda blocks: fields_of(blocks, **sizes)


def _q8_0(blocks: Tensor) -> Tensors:
    parts = fields_of(blocks, scales=2, low=32)
    return parts | {"low": parts["low"] ^ 128}


def _less_minimums(parts: Tensors, scales: Tensor, minimums: Tensor) -> Tensors:
    return parts | {
        "offsets": -parts["offsets"],
        "scale_factors": scales.view(torch.int8),
        "offset_factors": minimums.view(torch.int8),
    }


def _q2_k(blocks: Tensor) -> Tensors:
    parts = fields_of(blocks, factors=16, low=64, scales=2, offsets=2)
    factors = parts.pop("factors")
    return _less_minimums(parts, factors & 15, factors >> 4)


def _q3_k(blocks: Tensor) -> Tensors:
    parts = fields_of(blocks, high=32, low=64, nibbles=8, pairs=4, scales=2)
    factors = bits_of(parts.pop("nibbles"), 4, 8) | bits_of(parts.pop("pairs"), 2, 4) << 4
    return parts | {"scale_factors": factors.view(torch.int8) - 32}


def _q4_k(blocks: Tensor, **codes: int) -> Tensors:
    """Of its eight 6-bit factors of each kind, the last four borrow the first four's top bits."""
    parts = fields_of(blocks, scales=2, offsets=2, factors=12, **codes)
    words = parts.pop("factors").view(torch.int32)  # four at a time
    *firsts, lasts = (each.contiguous() for each in words.unbind(2))
    factors = [
        torch.stack([first & 0x3F3F3F3F, lasts >> shift & 0x0F0F0F0F | first >> 2 & 0x30303030], 2)
        for first, shift in zip(firsts, (0, 4), strict=True)
    ]
    return _less_minimums(parts, *factors)


def _q6_k(blocks: Tensor) -> Tensors:
    parts = fields_of(blocks, low=128, high=64, scale_factors=16, scales=2)
    return parts | {"scale_factors": parts["scale_factors"].view(torch.int8)}


def _iq4_xs(blocks: Tensor) -> Tensors:
    parts = fields_of(blocks, scales=2, pairs=2, nibbles=4, low=128)
    factors = bits_of(parts.pop("nibbles"), 4, 1) | bits_of(parts.pop("pairs"), 2, 1) << 4
    return parts | {"scale_factors": factors.view(torch.int8) - 32}


def _mxfp4(blocks: Tensor) -> Tensors:
    parts = fields_of(blocks, exponents=1, low=16)
    halved = (2.0 ** torch.arange(-128, 128, dtype=torch.float64)).bfloat16()
    return {"low": parts["low"], "scales": halved[parts["exponents"].int()]}


def nvfp4_scales(scale: Tensor, outputs: int, columns: int) -> Tensor:
    """A matrix's one scale, halved for the doubled table. Its columns are cut at these blocks."""
    return (scale.float() / 2).expand(outputs, columns // math.gcd(columns, 256)).contiguous()


def _nvfp4(blocks: Tensor) -> Tensors:
    """Its factors have no sign, and the code for NaN stands for 0."""
    parts = fields_of(blocks, factors=4, low=32)
    factors = parts.pop("factors") & 127
    scales = nvfp4_scales(torch.ones(()), len(blocks), 64 * blocks.shape[1])
    return parts | {"scales": scales, "scale_factors": (factors % 127).view(torch.int8)}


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
    "NVFP4": (
        replace(_with_table(_FP4), fields=(BitField("low", 4, 8),), fp8_factors=True),
        _nvfp4,
    ),
    **CODEBOOK_BLOCKS,
}
