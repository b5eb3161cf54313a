"""Weights of every format in one layout on the device, as narrow as they came. No value changes."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from draftmesh_kernels.formats import (
    BlockFp8,
    Codebook,
    Grouped,
    Int8,
    Quantized,
    Weight,
    as_floats,
)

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
    fp8_factors: bool = False
    span: int = 0  # with a codebook, whose indices take the low plane's place
    high_bits: int = 0


@dataclass(frozen=True)
class Packed:
    """Matrices of one layout. Each tensor has an entry for each of them."""

    layout: Layout
    tensors: tuple[Tensor | None, ...]  # the floats or the low plane, the high one, and `_SCALING`
    order: Tensor | None = None  # the input that each column meets; one past the last for none
    codebook: Tensor | None = None  # one for all matrices of its format

    @property
    def arguments(self) -> tuple[Tensor | None, ...]:
        """The kernels' `tensors`."""
        return (*self.tensors, self.codebook)

    @property
    def first(self) -> Tensor:
        assert self.tensors[0] is not None
        return self.tensors[0]

    @property
    def input_type(self) -> torch.dtype:
        return torch.bfloat16 if self.layout.low else self.first.dtype

    def kind(self) -> object:
        types = [each is None or each.dtype for each in (*self.tensors, self.order)]
        return self.layout, types, id(self.codebook)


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
    tensors = tuple(map(join, *(each.tensors for each in alike)))
    return replace(alike[0], tensors=tensors, order=order)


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
        layout = _grouped_layout(stored, tensors, layout)
        if stored.order:
            order = torch.tensor([stored.order], device=tensors["scales"].device) % (inputs + 1)
        if book := stored.codebook:  # its columns are whole tiles
            indices = tensors["indices"].flatten(1).contiguous()[None]
            signs = next((_plane(f.unpack(tensors[f.name]), 1) for f in stored.fields), None)
            held = (indices, signs, *map(scaling.get, _SCALING))
            return Packed(layout, held, order, _on_device(book, indices.device))
        codes = stored.codes(tensors)
    codes = functional.pad(codes, (0, -codes.shape[1] % TILE))
    high = _plane(codes >> layout.low, layout.high) if layout.high else None
    planes = _plane(codes & (1 << layout.low) - 1, layout.low), high
    layout = replace(layout, columns=codes.shape[1])
    return Packed(layout, (*planes, *map(scaling.get, _SCALING)), order)


def _grouped_layout(stored: Grouped, tensors: dict[str, Tensor], layout: Layout) -> Layout:
    book, columns, table = stored.codebook, stored.columns(tensors), bytes(stored.table)
    low = Codebook.BITS if book else _LOW_BITS[stored.bits]
    groups = tensors.get("scale_factors", tensors["scales"])[0].numel()
    return replace(
        layout,
        inputs=len(stored.order) or layout.inputs,
        columns=columns,
        low=low,
        high=len(stored.fields) if book else stored.bits - low,
        zero=stored.zero,
        table_start=int.from_bytes(table[:8], "little"),
        table_end=int.from_bytes(table[8:], "little"),
        block=columns // layout.blocks,
        group=columns // groups,
        groups=groups,
        fp8_factors=stored.fp8_factors,
        span=book.span if book else 0,
        high_bits=book.high_bits if book else 0,
    )


@cache
def _on_device(codebook: Codebook, device: torch.device) -> Tensor:
    return torch.tensor(codebook.words, dtype=torch.int32, device=device)


def _plane(codes: Tensor, width: int) -> Tensor:
    """Words that each hold consecutive codes, from their low bits up."""
    packed = codes[:, :: 8 // width].clone(memory_format=torch.contiguous_format)
    for index in range(1, 8 // width):
        packed |= codes[:, index :: 8 // width] << index * width
    return packed.view(torch.int32)[None]
