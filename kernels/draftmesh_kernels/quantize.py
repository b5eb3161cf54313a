"""Rounds float weights to a narrow format, as `--quantization` asks."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from draftmesh_kernels.formats import RUN, BitField, Grouped, Int8, Quantized, joined

_ROWS = 1024  # widened to float32 at a time


def _to_int8(weight: Tensor) -> Quantized:
    """One scale for each output."""
    scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    values = (weight / scales).round().to(torch.int8)
    return Quantized(Int8(), weight.shape[1], {"values": values, "scales": scales})


def _to_int4(weight: Tensor) -> Quantized:
    """A bfloat16 scale for each run. Its sign gives the run's largest weight the extra code, -8."""
    runs = functional.pad(weight, (0, -weight.shape[1] % RUN)).view(len(weight), -1, RUN)
    least, most = runs.amin(2), runs.amax(2)
    scales = (torch.where(most > -least, most, least) / -8).bfloat16()
    steps = scales.float().where(scales != 0, 1)[..., None]
    codes = (runs / steps).add_(8.5).clamp_(0, 15).to(torch.uint8)
    packed = (codes[..., : RUN // 2] | codes[..., RUN // 2 :] << 4).flatten(1)
    nibbles = Grouped(4, (BitField("codes", 4, RUN // 2),), zero=8)
    return Quantized(nibbles, weight.shape[1], {"codes": packed, "scales": scales})


_ROUNDINGS: dict[str, Callable[[Tensor], Quantized]] = {"int8": _to_int8, "int4": _to_int4}


def quantize(weight: Tensor, quantization: str) -> Quantized:
    pieces = [_ROUNDINGS[quantization](rows.float()) for rows in torch.split(weight, _ROWS)]
    return next(joined(pieces))
