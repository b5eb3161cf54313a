"""The formats that weights are held in. Each says what its tensors mean, and how they are cut."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

RUN = 32  # inputs that the grouped kernel rounds to int8 with one scale
_NIBBLE_SHIFTS = (0, 8, 16, 24, 4, 12, 20, 28)  # of the codes in a codebook's word

Tensors = dict[str, Tensor]  # each is `[outputs, ...]`


class Format(ABC):
    @abstractmethod
    def dequantize(self, tensors: Tensors, inputs: int) -> Tensor:
        """The reference: float32 `[outputs, inputs]`."""

    @abstractmethod
    def cut(self, tensors: Tensors, inputs: range) -> "Quantized":
        """Keeps those inputs, and changes no value."""

    def times(self, tensors: Tensors, factors: Tensor) -> Tensors:
        return tensors | {
            name: tensors[name].float() * factors
            for name in ("scales", "offsets")
            if name in tensors
        }


@dataclass(frozen=True, eq=False)
class Quantized:
    """Weights `[outputs, inputs]` in some format. Indexing takes outputs, as a tensor's does."""

    format: Format
    inputs: int
    tensors: Tensors

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def __getitem__(self, outputs: slice | Tensor) -> "Quantized":
        return replace(self, tensors={name: t[outputs] for name, t in self.tensors.items()})

    def columns(self, inputs: slice) -> "Quantized":
        kept = range(self.inputs)[inputs]
        return self if len(kept) == self.inputs else self.format.cut(self.tensors, kept)

    def times(self, factors: Tensor) -> "Quantized":
        """One for each output. Exact for powers of two."""
        return replace(self, tensors=self.format.times(self.tensors, factors[:, None]))

    def float(self) -> Tensor:
        return self.format.dequantize(self.tensors, self.inputs)

    def _kind(self) -> object:
        return self.format, [(name, t.dtype, t.shape[1:]) for name, t in self.tensors.items()]


Weight = Tensor | Quantized


def joined(
    parts: Sequence[Quantized],
    join: Callable[[list[Tensor], Hashable], Tensor] = lambda tensors, _: torch.cat(tensors),
) -> Iterator[Quantized]:
    """Makes one of each run of parts that are alike, so that one kernel call serves it.

    `join` gets the parts of one tensor, and a key that no other of the call's tensors has.
    """
    start = 0
    for end in range(1, len(parts) + 1):
        if end == len(parts) or parts[end]._kind() != parts[start]._kind():
            first, run, start = parts[start], parts[start:end], end
            tensors = {
                name: join([part.tensors[name] for part in run], (end, name))
                for name in first.tensors
            }
            yield replace(first, tensors=tensors)


@dataclass(frozen=True)
class Floats(Format):
    """`values` that keep their type, whatever the model's other floats are rounded to."""

    def dequantize(self, tensors: Tensors, inputs: int) -> Tensor:
        return tensors["values"].float()

    def cut(self, tensors: Tensors, inputs: range) -> Quantized:
        values = tensors["values"][:, inputs.start : inputs.stop]
        return Quantized(self, len(inputs), {"values": values})

    def times(self, tensors: Tensors, factors: Tensor) -> Tensors:
        return {"values": tensors["values"].float() * factors}  # float16 could overflow


def as_floats(weight: Weight) -> Tensor:
    """Floats in the type that they have, and any other format's values in float32."""
    if isinstance(weight, Tensor):
        return weight
    return weight.tensors["values"] if isinstance(weight.format, Floats) else weight.float()


@dataclass(frozen=True)
class Int8(Format):
    """int8 `values`, and float32 `scales` `[outputs, 1]`. Meets inputs of 16 bits."""

    def dequantize(self, tensors: Tensors, inputs: int) -> Tensor:
        return tensors["values"] * tensors["scales"]

    def cut(self, tensors: Tensors, inputs: range) -> Quantized:
        values = tensors["values"][:, inputs.start : inputs.stop]
        return Quantized(self, len(inputs), tensors | {"values": values})


@dataclass(frozen=True)
class BlockFp8(Format):
    """e4m3 `values` as bytes, and float32 `scales` for each `block` inputs. Meets float32."""

    block: int

    def dequantize(self, tensors: Tensors, inputs: int) -> Tensor:
        scales = tensors["scales"][:, torch.arange(inputs) // self.block]
        return tensors["values"].view(torch.float8_e4m3fn).float() * scales

    def cut(self, tensors: Tensors, inputs: range) -> Quantized:
        """Also makes the block a power of two, as the kernel wants it."""
        whole = tensors["scales"].shape[1] == 1
        block = 1 << 20 if whole else math.gcd(self.block, inputs.start, 1 << 20)
        if block == 1:
            values = self.dequantize(tensors, tensors["values"].shape[1])
            return Floats().cut({"values": values}, inputs)
        firsts = torch.arange(inputs.start, inputs.stop, block)
        values = tensors["values"][:, inputs.start : inputs.stop]
        scales = tensors["scales"][:, firsts // self.block]
        return Quantized(BlockFp8(block), len(inputs), {"values": values, "scales": scales})


@dataclass(frozen=True)
class BitField:
    """`width` bits of each code, in the uint8 tensor of that name.

    In each `run` bytes, byte j holds those of codes j, j + run and so on, from its low bits up.
    An output's bytes may span several dimensions, so that the tensor can be a view of a file.
    """

    name: str
    width: int
    run: int = 1

    def unpack(self, data: Tensor) -> Tensor:
        runs = data.reshape(len(data), -1, 1, self.run)
        shifts = torch.arange(0, 8, self.width, dtype=torch.uint8, device=data.device)[:, None]
        return (runs >> shifts & (1 << self.width) - 1).flatten(1)


@dataclass(frozen=True)
class Codebook:
    """Gives the low three bits of `span` codes at a time, for an index of `8 + high_bits` bits.

    For each run, the uint8 tensor `indices` has the low bytes of its indices, and then their high
    bits, from each byte's low bits up.
    """

    BITS: ClassVar[int] = 3
    span: int  # 4 or 8
    high_bits: int
    words: tuple[int, ...]  # by index. Byte i has code i, and in its high nibble code 4 + i.

    @classmethod
    def of(cls, entries: Tensor, high_bits: int) -> "Codebook":
        """From codes `[indices, span]`. Any further indices give zeros."""
        span, unused = entries.shape[1], (256 << high_bits) - len(entries)
        words = (entries.long() << torch.tensor(_NIBBLE_SHIFTS[:span])).sum(1).tolist()
        return cls(span, high_bits, (*words, *[0] * unused))

    @property
    def run_bytes(self) -> int:
        return RUN // self.span * (8 + self.high_bits) // 8

    def unpack(self, data: Tensor) -> Tensor:
        runs, count = data.reshape(-1, self.run_bytes), RUN // self.span
        indices = runs[:, :count].int()
        if self.high_bits:
            indices |= BitField("", self.high_bits).unpack(runs[:, count:]).int() << 8
        entries = torch.tensor(self.words)[:, None] >> torch.tensor(_NIBBLE_SHIFTS[: self.span]) & 7
        return entries.to(torch.uint8)[indices].view(len(data), -1)


@dataclass(frozen=True)
class Grouped(Format):
    """Small integers in groups: `scale * (code - zero) + offset`. Meets int8 inputs.

    `scales`, and `offsets` if there are any, have one float for each block of columns. Where a
    block has several groups, int8 `scale_factors` and `offset_factors` multiply them for each.
    With offsets, `zero` must be 0.
    """

    bits: int
    fields: tuple[BitField, ...]  # from a code's low bits up
    zero: int = 0
    table: tuple[int, ...] = ()  # the code that each stored value stands for
    order: tuple[int, ...] = ()  # the input that each column meets, or -1; by default, its own
    codebook: Codebook | None = None  # gives the bits below the fields'
    fp8_factors: bool = False  # the bytes of `scale_factors` are e4m3 numbers

    def codes(self, tensors: Tensors) -> Tensor:
        """uint8 `[outputs, columns]`, as they are stored."""
        parts = [(field.unpack(tensors[field.name]), field.width) for field in self.fields]
        if self.codebook:
            parts.insert(0, (self.codebook.unpack(tensors["indices"]), Codebook.BITS))
        (codes, below), *higher = parts
        for bits, width in higher:
            codes |= bits << below
            below += width
        return codes

    def columns(self, tensors: Tensors) -> int:
        if self.codebook:
            return math.prod(tensors["indices"].shape[1:]) // self.codebook.run_bytes * RUN
        return math.prod(tensors[self.fields[0].name].shape[1:]) * 8 // self.fields[0].width

    def dequantize(self, tensors: Tensors, inputs: int) -> Tensor:
        codes = self.codes(tensors).int()
        codes = torch.tensor(self.table)[codes] if self.table else codes
        if self.fp8_factors:
            factors = tensors["scale_factors"].view(torch.float8_e4m3fn)
            tensors = tensors | {"scale_factors": factors}

        def spread(name: str) -> Tensor | float:
            if name not in tensors:
                return 0 if name == "offsets" else 1
            each = codes.shape[1] // tensors[name].shape[1]
            return tensors[name].float().repeat_interleave(each, 1)

        values: Tensor = spread("scales") * spread("scale_factors") * (codes - self.zero)
        values += spread("offsets") * spread("offset_factors")
        if not self.order:
            return values[:, :inputs]
        return values[:, torch.tensor(self.order).argsort()[-inputs:]]

    def cut(self, tensors: Tensors, inputs: range) -> Quantized:
        """Keeps whole units, and has the columns that are not wanted meet no input."""
        columns = self.columns(tensors)
        unit = columns // tensors["scales"].shape[1]
        unit = math.lcm(unit, *(field.run * 8 // field.width for field in self.fields))
        met = (torch.tensor(self.order) if self.order else torch.arange(columns)) - inputs.start
        met = met.where((met >= 0) & (met < len(inputs)), -1).view(-1, unit)
        kept = (met >= 0).any(1)
        order = met[kept].flatten().tolist()
        in_place = order[: len(inputs)] == list(range(len(inputs)))
        return Quantized(
            replace(self, order=() if in_place else tuple(order)),
            len(inputs),
            {n: t.reshape(len(t), len(kept), -1)[:, kept].flatten(1) for n, t in tensors.items()},
        )
