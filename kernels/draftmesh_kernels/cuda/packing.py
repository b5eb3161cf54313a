"""Weights of every format in one layout on the device, as narrow as they came. No value changes."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from draftmesh_kernels.formats import BlockFp8, Grouped, Int8, Quantized, Weight, as_floats

TILE = 128  # the columns of narrow weights that a kernel unpacks at a time
_LOW_BITS = {2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 8: 8}  # by a code's bits; the rest are a second plane
_SCALING = ("scales", "offsets", "scale_factors", "offset_factors")


@dataclass(frozen=True)
class Layout:
    """What the kernels are compiled for. The names are those of `formats.Grouped`."""

    outputs: int
    inputs: int  # the columns that meet an input
    columns: int  # with the padding
    low: int = 0  # the bits of a code in each plane of int32 words; none for floats
    high: int = 0
    zero: int = 0
    fp8: bool = False
    table_start: int = 0  # its first eight bytes as an integer, and its last eight
    table_end: int = 0
    block: int = 0  # the columns of a scale, and a row's number of them
    blocks: int = 0
    group: int = 0  # the same for the factors
    groups: int = 0


@dataclass(frozen=True)
class Packed:
    """Matrices of one layout. Each tensor has an entry for each of them."""

    layout: Layout
    tensors: tuple[Tensor | None, ...]  # the floats or the low plane, the high one, and `_SCALING`
    order: Tensor | None = None  # the input that each column meets; one past the last for none

    @property
    def first(self) -> Tensor:
        assert self.tensors[0] is not None
        return self.tensors[0]

    @property
    def input_type(self) -> torch.dtype:
        return torch.bfloat16 if self.layout.low else self.first.dtype

    def kind(self) -> object:
        return self.layout, [each is None or each.dtype for each in (*self.tensors, self.order)]


def pack(weight: Weight, device: torch.device) -> Packed:
    """A copy on the device, where the repacking is done too."""
    outputs, inputs = weight.shape
    match weight:
        case Quantized(Int8() | BlockFp8() | Grouped() as stored, _, tensors):
            on_device = {name: each.to(device, copy=True) for name, each in tensors.items()}
            return _narrow(stored, on_device, outputs, inputs)
        case Quantized():
            floats = as_floats(weight)
            weight = floats if floats.dtype == torch.float16 else floats.bfloat16()
    values = weight.to(device, copy=True).contiguous()
    return Packed(Layout(outputs, inputs, inputs), (values[None], *[None] * 5))


def stacked(alike: list[Packed]) -> Packed:
    def join(*tensors: Any) -> Tensor | None:
        return None if tensors[0] is None else torch.cat(tensors)

    order = join(*(each.order for each in alike))
    return Packed(alike[0].layout, tuple(map(join, *(each.tensors for each in alike))), order)


def _narrow(
    stored: Int8 | BlockFp8 | Grouped, tensors: dict[str, Tensor], outputs: int, inputs: int
) -> Packed:
    scaling = {n: tensors[n].flatten(1).contiguous()[None] for n in _SCALING if n in tensors}
    layout, order = Layout(outputs, inputs, 0, low=8, blocks=scaling["scales"].shape[2]), None
    if isinstance(stored, Int8):
        codes = tensors["values"].view(torch.uint8) ^ 128
        layout = replace(layout, zero=128, block=-(-inputs // TILE) * TILE)
    elif isinstance(stored, BlockFp8):
        codes, layout = tensors["values"], replace(layout, fp8=True, block=stored.block)
    else:
        codes, low, table = stored.codes(tensors), _LOW_BITS[stored.bits], bytes(stored.table)
        groups = scaling.get("scale_factors", scaling["scales"]).shape[2]
        layout = replace(
            layout,
            inputs=len(stored.order) or inputs,
            low=low,
            high=stored.bits - low,
            zero=stored.zero,
            table_start=int.from_bytes(table[:8], "little"),
            table_end=int.from_bytes(table[8:], "little"),
            block=codes.shape[1] // layout.blocks,
            group=codes.shape[1] // groups,
            groups=groups,
        )
        if stored.order:
            order = torch.tensor([stored.order], device=codes.device) % (inputs + 1)
    codes = functional.pad(codes, (0, -codes.shape[1] % TILE))
    high = _plane(codes >> layout.low, layout.high) if layout.high else None
    planes = _plane(codes & (1 << layout.low) - 1, layout.low), high
    layout = replace(layout, columns=codes.shape[1])
    return Packed(layout, (*planes, *map(scaling.get, _SCALING)), order)


def _plane(codes: Tensor, width: int) -> Tensor:
    """Words that each hold consecutive codes, from their low bits up."""
    packed = codes[:, :: 8 // width].clone(memory_format=torch.contiguous_format)
    for index in range(1, 8 // width):
        packed |= codes[:, index :: 8 // width] << index * width
    return packed.view(torch.int32)[None]
