"""Safetensors files with narrow matrices: AWQ, GPTQ, compressed-tensors, ModelOpt and fp8."""

import re

import torch
from torch import Tensor

from draftmesh.model.checkpoint.files import Files
from draftmesh.model.checkpoint.unused import split_stack
from draftmesh.model.spec import Storage
from draftmesh.model.weights import fp4
from draftmesh.model.weights.reader import ALL, EXPERT, Weights
from draftmesh_kernels import Quantized, Weight
from draftmesh_kernels.formats import RUN, BitField, BlockFp8, Grouped

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # which nibble of a word each of its eight outputs has
_EXPERTS_TENSOR = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.(\w+)")


class QuantizedWeights(Weights):
    """A layer's own tensors tell its format, since any layer may have been left as floats."""

    def __init__(self, files: Files, storage: Storage) -> None:
        super().__init__(files)
        self._storage, self.method = storage, storage.method
        self.original = storage.method == "fp8" and bool(storage.fp8_block)
        # By their experts' module, matrix and part. `Weights` reads the stacks of plain floats.
        stacks = {key: name for name in self if (key := split_stack(name))}
        narrow = {key[:2] for key in stacks if key[2] != "weight"}
        self._stacks = {key: name for key, name in stacks.items() if key[:2] in narrow}

    def __contains__(self, name: str) -> bool:
        return super().__contains__(name) or bool(self._in_stack(name))

    def stored(self, name: str) -> Tensor:
        """An expert's share of a stack goes by the name that it would have alone."""
        if not (place := self._in_stack(name)):
            return super().stored(name)
        key, number = place
        stack = super().stored(self._stacks[key])
        if stack.dim() == 0 or number >= len(stack):
            raise self._mismatch(f"{self._stacks[key]} lacks expert {number}")
        transposed = stack.dim() == 3 and self._lie_transposed(key[0])
        return stack[number].T if transposed else stack[number]

    def matrix(
        self, layer: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL
    ) -> Weight:
        expert, both = EXPERT.fullmatch(layer), f"{layer.rpartition('.')[0]}.gate_up_proj"
        if expert and expert[3] != "down" and self._is_narrow(both):
            first = shape[0] if expert[3] == "up" else 0
            own = range(first, first + shape[0])[rows]
            return self.matrix(both, (2 * shape[0], shape[1]), slice(own.start, own.stop), columns)
        if len(shape) != 2 or not self._is_narrow(layer):
            return super().matrix(layer, shape, rows, columns)
        if f"{layer}.qweight" in self:
            whole = (self._awq if self.method == "awq" else self._gptq)(layer, *shape)
        elif self._dtype(f"{layer}.weight") == torch.float8_e4m3fn:
            return self._fp8(layer, shape, rows, columns)
        elif self._dtype(f"{layer}.weight_scale") == torch.float8_e4m3fn:
            whole = self._nvfp4(layer, *shape)
        elif self._dtype(f"{layer}.weight_scale") == torch.uint8:
            whole = self._mxfp4(layer, *shape)
        else:
            whole = self._compressed(layer, *shape)
        return whole[rows].columns(columns)

    def _is_narrow(self, layer: str) -> bool:
        return any(f"{layer}.{n}" in self for n in ("weight_scale", "weight_scale_inv", "qweight"))

    def _in_stack(self, name: str) -> tuple[tuple[str, str, str], int] | None:
        """The stack that has an expert's tensor, and the expert's number."""
        own = _EXPERTS_TENSOR.fullmatch(name)
        if not own or (key := (own[1], own[3], own[4])) not in self._stacks:
            return None
        return key, int(own[2])

    def _lie_transposed(self, experts: str) -> bool:
        """Qwen3-VL's fp8 stacks do, as its floats do, and their scales with them."""
        names = (self._stacks.get((experts, f"{n}_proj", "weight")) for n in ("gate_up", "down"))
        gate_up, down = (self._infos[name].shape if name else () for name in names)
        return len(down) == 3 and gate_up[1:] == (down[2], 2 * down[1])

    def _fp8(self, layer: str, shape: tuple[int, ...], rows: slice, columns: slice) -> Quantized:
        values = self._checked(f"{layer}.weight", shape)[rows].view(torch.uint8)
        name = f"{layer}.weight_scale" + "_inv" * (f"{layer}.weight_scale_inv" in self)
        # One scale for each block, for each output or for all.
        blocks = [self._storage.fp8_block or shape, (1, shape[1]), shape]
        by_shape = {
            tuple(-(-n // k) for n, k in zip(shape, b, strict=True)): b for b in blocks[::-1]
        }
        scales = self._checked(name, *reversed(by_shape), shape[:1], (1,), ())
        if not scales.is_floating_point():
            raise self._mismatch(f"{name} is {scales.dtype}, not floats")
        scales = scales.float() if scales.dim() == 2 else scales.float().view(-1, 1)
        height, width = by_shape[scales.shape]
        scales = scales[torch.arange(shape[0])[rows] // height]
        return BlockFp8(width).cut({"values": values, "scales": scales}, range(shape[1])[columns])

    def _nvfp4(self, layer: str, outputs: int, inputs: int) -> Quantized:
        """ModelOpt stores the matrix's scale, and compressed-tensors its reciprocal."""
        inverted = f"{layer}.weight_packed" in self
        name = f"{layer}.weight_global_scale" if inverted else f"{layer}.weight_scale_2"
        scale = self._checked(name, (), (1,)).float()
        codes, factors = self._fp4(layer, outputs, inputs, fp4.NVFP4_GROUP)
        return fp4.nvfp4(1 / scale if inverted else scale, factors, codes)

    def _mxfp4(self, layer: str, outputs: int, inputs: int) -> Quantized:
        codes, exponents = self._fp4(layer, outputs, inputs, RUN)
        return fp4.mxfp4(exponents, codes.view(outputs, -1, RUN // 2), inputs)

    def _fp4(self, layer: str, outputs: int, inputs: int, group: int) -> tuple[Tensor, Tensor]:
        """Two codes a byte, and a byte for each group."""
        if inputs % group:
            raise self._mismatch(f"the {inputs} inputs of {layer} are not whole groups of {group}")
        name = f"{layer}.weight" + "_packed" * (f"{layer}.weight_packed" in self)
        if (codes := self._checked(name, (outputs, inputs // 2))).dtype != torch.uint8:
            raise self._mismatch(f"{name} is {codes.dtype}, not uint8")
        return codes, self._checked(f"{layer}.weight_scale", (outputs, inputs // group))

    def _awq(self, layer: str, outputs: int, inputs: int) -> Quantized:
        """Words hold eight outputs each."""
        stored = (*self.shape(f"{layer}.scales"), 1)[0]
        group = self._storage.group or -(-inputs // max(1, stored))
        groups = -(-inputs // group)

        def codes(name: str, columns: int) -> Tensor:
            words = self._words(f"{layer}.{name}", (columns, outputs // 8)).T.contiguous()
            nibbles = _unpacked(words, 4).view(-1, columns, 8)
            return torch.stack([nibbles[..., n] for n in _AWQ_NIBBLES], 1).flatten(0, 1)

        scales = self.read(f"{layer}.scales", (groups, outputs)).T
        zeros, group_of = codes("qzeros", groups), torch.arange(inputs) // group
        return _grouped(codes("qweight", inputs), 4, scales, zeros, group_of)

    def _gptq(self, layer: str, outputs: int, inputs: int) -> Quantized:
        """A word of weights holds neighbouring inputs; one of zero points, outputs."""
        words = self._words(f"{layer}.qweight", (inputs // 8, outputs), (inputs // 4, outputs))
        bits, groups = 32 * len(words) // inputs, (*self.shape(f"{layer}.scales"), 1)[0]
        scales = self.read(f"{layer}.scales", (groups, outputs)).T
        zeros = _unpacked(self._words(f"{layer}.qzeros", (groups, outputs * bits // 32)), bits).T
        if self.method != "gptq_v2":  # they are stored less one
            zeros = zeros + 1 & (1 << bits) - 1
        group_of = self._groups(f"{layer}.g_idx", inputs, groups, self._storage.group)
        return _grouped(_unpacked(words.T, bits), bits, scales, zeros, group_of)

    def _compressed(self, layer: str, outputs: int, inputs: int) -> Quantized:
        """Its integers are signed, and packed ones have had half their range added."""
        if f"{layer}.weight_packed" in self:
            shapes = [(outputs, -(-inputs // each)) for each in (8, 4)]
            words = self._words(f"{layer}.weight_packed", *shapes)
            bits = 4 if words.shape == shapes[0] else 8
            codes = _unpacked(words, bits)[:, :inputs]
        else:
            signed = self._checked(f"{layer}.weight", (outputs, inputs))
            if signed.dtype != torch.int8:
                raise self._mismatch(f"{layer}.weight has scales, and is {signed.dtype}")
            bits, codes = 8, signed.view(torch.uint8) ^ 128
        name = f"{layer}.weight_scale"
        groups = (1, *self.shape(name))[-1]
        scales = self._checked(name, (outputs, groups), (1,), ())
        zeros, name = torch.tensor(1 << bits - 1), f"{layer}.weight_zero_point"
        if self._dtype(name) == torch.int32:
            words = self._words(name, (-(-outputs * bits // 32), groups))
            zeros = _unpacked(words.T, bits).T[:outputs]
        elif name in self:
            zeros = zeros + self._checked(name, scales.shape).long()
        group_of = self._groups(f"{layer}.weight_g_idx", inputs, groups)
        return _grouped(codes, bits, scales.expand(outputs, groups), zeros, group_of)

    def _groups(self, name: str, inputs: int, groups: int, size: int = 0) -> Tensor:
        """Each input's group. Activation order scatters them."""
        in_order = torch.arange(inputs) // (size or -(-inputs // groups))
        group_of = self.integers(name, inputs) if name in self else in_order
        if group_of.min() < 0 or group_of.max() >= groups:
            raise self._mismatch(f"{name} names groups that have no scale")
        return group_of

    def _dtype(self, name: str) -> torch.dtype | None:
        return self.stored(name).dtype if name in self else None

    def _words(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        if (words := self._checked(name, *shapes)).dtype != torch.int32:
            raise self._mismatch(f"{name} is {words.dtype}, not int32")
        return words


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """A byte for each code, from each word's low bits up."""
    data = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], 2).flatten(1)


def _grouped(
    codes: Tensor, bits: int, scales: Tensor, zeros: Tensor, group_of: Tensor
) -> Quantized:
    """`scale * (code - zero)`. Each group's columns are gathered, and padded to whole runs."""
    inputs, sizes = codes.shape[1], group_of.bincount(minlength=scales.shape[1])
    block = -(-int(sizes.max()) // RUN) * RUN
    met = torch.full((len(sizes), block), -1)
    met[torch.arange(block) < sizes[:, None]] = group_of.argsort(stable=True)
    met = met.flatten()
    in_place = torch.equal(met[:inputs], torch.arange(inputs))
    tensors = {
        "codes": codes if in_place and len(met) == inputs else codes[:, met],
        "scales": scales,
    }
    zero = int(zeros.flatten()[0])
    if (zeros != zero).any():  # in float32, where the product is exact
        zero, tensors["offsets"] = 0, -scales.float() * zeros
    order = () if in_place else tuple(met.tolist())
    return Quantized(
        Grouped(bits, (BitField("codes", 8, RUN),), zero, order=order), inputs, tensors
    )
