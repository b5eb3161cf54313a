"""Turns named tensors into what the kernels compute with."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor

from draftmesh.model.ranks import RankGroup
from draftmesh.model.spec import LinearSpec, NormSpec
from draftmesh.model.weights.adapters import (
    AdapterSlot,
    AdapterWeights,
    Deltas,
    Lora,
    Packed,
    SavedNorms,
    pack_lora,
)
from draftmesh.model.weights.reader import ALL, Weights
from draftmesh.model.weights.staging import Staging
from draftmesh_kernels import Kernels, Matrix, Quantized, Stack, Weight
from draftmesh_kernels.formats import Floats, as_floats, joined
from draftmesh_kernels.quantize import quantize

DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32, "fp8": torch.float8_e4m3fn}


@dataclass(frozen=True)
class Settings:
    """With the weights and the config, these decide every bit of a pass."""

    kernels: Kernels
    dtype: str
    cache_dtype: str
    quantization: str = "none"  # what float weights are rounded to
    mla_prefill: str = "auto"
    group: RankGroup = field(default_factory=RankGroup)
    max_model_len: int | None = None  # LongRoPE has other frequencies for a long context
    keeps_float16: bool = True  # where `dtype` is bfloat16, which would round it


@dataclass(frozen=True)
class Norm:
    kernels: Kernels
    weight: Tensor
    eps: float
    slot: AdapterSlot[SavedNorms] | None = None

    def __call__(self, x: Tensor, adapters: Tensor | None = None) -> Tensor:
        normed = self.kernels.rms_norm(x, self.weight, self.eps)
        if adapters is not None and self.slot and self.slot.packed:
            return self.slot.packed.replace(x, normed, adapters)
        return normed


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: Tensor | None
    slot: AdapterSlot[Lora] | None = None

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, adapters: Tensor | None = None
    ) -> Tensor:
        """`adapters` is as in a Segment."""
        if adapters is not None and self.slot and self.slot.packed:
            residual = self.slot.packed.add(x, adapters, residual)
        return self.matrix.linear(x, self.bias, residual)


@dataclass(frozen=True)
class GatheringLinear:
    """Gathers the ranks' shares of its inputs, computes `own` outputs, and gathers those."""

    own: Linear
    spec: LinearSpec
    group: RankGroup
    kernels: Kernels

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, adapters: Tensor | None = None
    ) -> Tensor:
        group, outputs = self.group, self.spec.outputs
        if residual is not None:
            sizes = [each.stop - each.start for each in group.shares(outputs)]
            residual = self.kernels.split(residual, sizes)[group.rank]
        y = self.own(group.gather(x, self.spec.inputs), residual, adapters)
        return group.gather(y, outputs)


@dataclass(frozen=True)
class Projection:
    """A linear layer's weights, on the CPU, before the kernels take them."""

    weight: Weight
    bias: Tensor | None = None
    deltas: Deltas = field(default_factory=Deltas)

    def times(self, factor: float | Tensor) -> "Projection":
        """One factor, or one for each output."""
        factors = torch.as_tensor(factor).expand(len(self.weight))
        if (factors == 1).all():
            return self
        bias = None if self.bias is None else self.bias * factors
        deltas = self.deltas.each(lambda delta: delta.times(factors))
        if isinstance(self.weight, Quantized):
            return Projection(self.weight.times(factors), bias, deltas)
        return Projection(self.weight.float() * factors[:, None], bias, deltas)

    def taking(self, factor: float) -> "Projection":
        """The same layer, for inputs that have been multiplied by `factor`."""
        return replace(self.times(1 / factor), bias=self.bias)

    def reordered(self, outputs: Tensor) -> "Projection":
        bias = None if self.bias is None else self.bias[outputs]
        return Projection(self.weight[outputs], bias, self.deltas.each(lambda d: d.rows(outputs)))

    def with_heads_in(self, order: Tensor) -> "Projection":
        """Puts each head's outputs in that order."""
        if torch.equal(order, torch.arange(len(order))):
            return self
        return self.reordered(
            torch.arange(len(self.weight)).view(-1, len(order))[:, order].flatten()
        )


class Loader:
    def __init__(self, weights: Weights, settings: Settings) -> None:
        self.weights, self.settings = weights, settings
        self.slots: list[AdapterSlot[Any]] = []  # of all that it and its inner loaders have made
        self.kernels, self.group = settings.kernels, settings.group
        self._dtype, self._staging = DTYPES[settings.dtype], Staging()
        self.prefix = ""

    def within(self, name: str) -> Self:
        """A loader for the names under that one."""
        inner = copy.copy(self)
        inner.prefix += f"{name}."
        return inner

    def for_tokens(self) -> Self:
        """Embeddings and the output layer lose most by rounding, so they keep 8 bits."""
        inner, rounding = copy.copy(self), self.settings.quantization
        inner.settings = replace(self.settings, quantization=rounding.replace("int4", "int8"))
        inner._staging = Staging()  # they are the largest matrices, so their buffers must not last
        return inner

    def vector(self, name: str, *shape: int) -> Tensor:
        stored = self.weights.read(self.prefix + name, shape)
        return stored.to(self.kernels.device, torch.float32, copy=True)

    def norm(self, spec: NormSpec) -> Norm:
        weight = self.vector(f"{spec.name}.weight", spec.size)
        return Norm(self.kernels, weight + 1 if spec.plus_one else weight, spec.eps)

    def replaceable_norm(self, spec: NormSpec) -> Norm:
        """One for which an adapter may have a weight of its own."""
        whole = replace(spec, name=self.prefix + spec.name)
        slot = self.slot_for(partial(_saved_norms, self.settings, whole))
        return replace(self.norm(spec), slot=slot)

    def projection(self, spec: LinearSpec, rows: slice = ALL, columns: slice = ALL) -> Projection:
        """Of ranks that share the columns, and so add up their results, the first has the bias."""
        if spec.fused_groups > 1:
            groups = torch.arange(spec.fused_outputs).view(spec.fused_groups, -1)
            own = groups.narrow(1, spec.first_output, spec.outputs // len(groups)).flatten()[rows]
            whole = replace(spec, outputs=spec.fused_outputs, first_output=0, fused_groups=1)
            around = slice(int(own[0]), int(own[-1]) + 1)
            return self.projection(whole, around, columns).reordered(own - around.start)
        name, (outputs, rows) = self.prefix + spec.name, _stored_rows(spec, rows)
        weight = self.unrounded(self.weights.matrix(name, (outputs, spec.inputs), rows, columns))
        shape = (outputs, spec.inputs)
        deltas = Deltas(lambda adapters: [a.delta(name, shape, rows, columns) for a in adapters])
        if not spec.bias or columns.start:
            return Projection(weight, None, deltas)
        bias = self.weights.read(f"{name}.bias", (outputs,), rows).float()
        return Projection(weight, bias, deltas)

    def expert(self, spec: LinearSpec, number: int) -> Weight:
        name, (outputs, rows) = self.prefix + spec.name, _stored_rows(spec, ALL)
        shape: tuple[int, ...] = (outputs, spec.inputs)
        if spec.stacked:
            shape = (spec.stacked, *shape)
            rows = slice(number * outputs + rows.start, number * outputs + rows.stop)
        return self.unrounded(self.weights.matrix(name.format(number), shape, rows))

    def unrounded(self, weight: Weight) -> Weight:
        """Has float16 weights keep their type, and the fingerprint say so."""
        settings = self.settings
        rounds = settings.dtype == "bfloat16" and settings.quantization == "none"
        match weight:
            case Tensor(dtype=torch.float16) if rounds and settings.keeps_float16:
                self.weights.note("float16")
                return Quantized(Floats(), weight.shape[1], {"values": weight})
            case Quantized(Floats(), tensors={"values": Tensor(dtype=torch.float16)}):
                # A GGUF file's. Builds whose GPUs round them must have another fingerprint.
                self.weights.note("float16" if "cuda" in self.kernels.name else "")
        return weight

    def linear(self, *parts: Projection) -> Linear:
        """One layer that computes all the parts, side by side."""
        weights = self._held([part.weight for part in parts])
        if all(isinstance(weight, Quantized) for weight in weights):
            weights = list(joined(cast(list[Quantized], weights), self._staging.joined))
        matrix, slot = self.kernels.matrix(*weights), self.slot(*(part.deltas for part in parts))
        if all(part.bias is None for part in parts):
            return Linear(matrix, None, slot)
        biases = [torch.zeros(len(p.weight)) if p.bias is None else p.bias for p in parts]
        return Linear(matrix, torch.cat(biases).to(self.kernels.device), slot)

    def last_linear(
        self, spec: LinearSpec, group: RankGroup, factor: float = 1
    ) -> Linear | GatheringLinear:
        """A block's last matrix. Each rank has a share of its inputs, multiplied by `factor`."""
        if group.size == 1 or group.sums:
            columns = group.share(spec.inputs)
            return self.linear(self.projection(spec, columns=columns).taking(factor))
        own = self.projection(spec, group.share(spec.outputs)).taking(factor)
        return GatheringLinear(self.linear(own), spec, group, self.kernels)

    def slot(self, *parts: Deltas) -> AdapterSlot[Lora]:
        return self.slot_for(partial(pack_lora, self.kernels, self._dtype, parts))

    def slot_for(
        self, pack: Callable[[Sequence[AdapterWeights]], Packed | None]
    ) -> AdapterSlot[Packed]:
        self.slots.append(slot := AdapterSlot(pack))
        return slot

    def stack(self, matrices: Iterable[Sequence[Weight]], count: int) -> Stack:
        """Each matrix is given as parts. Quantised ones stay apart, as not all may be joinable."""
        return self.kernels.stack(map(self._held, matrices), count)

    def _held(self, parts: Sequence[Weight]) -> list[Weight]:
        """Floats get the dtype and the quantization. What came quantised stays as it is."""
        self._staging.expect(sum(part.nbytes for part in parts))
        rounding = self.settings.quantization
        if rounding != "none":
            parts = [as_floats(part) if _holds_floats(part) else part for part in parts]
        floats = [part for part in parts if isinstance(part, Tensor)]
        if len(floats) == len(parts):
            parts = [self._staging.joined(floats, "floats", self._dtype)]
        else:
            parts = [p.to(self._dtype) if isinstance(p, Tensor) else p for p in parts]
        return [
            quantize(part, rounding) if rounding != "none" and isinstance(part, Tensor) else part
            for part in parts
        ]


def _saved_norms(
    settings: Settings, spec: NormSpec, adapters: Sequence[AdapterWeights]
) -> SavedNorms | None:
    weights = [
        Loader(each, settings).norm(spec).weight if spec.name in each.checkpoint.saved else None
        for each in adapters
    ]
    replaced = any(weight is not None for weight in weights)
    return SavedNorms(settings.kernels, weights, spec.eps) if replaced else None


def _holds_floats(weight: Weight) -> bool:
    return isinstance(weight, Quantized) and isinstance(weight.format, Floats)


def _stored_rows(spec: LinearSpec, rows: slice) -> tuple[int, slice]:
    """How many rows the stored tensor has, and where some of the matrix's lie among them."""
    stored = range(spec.first_output, spec.first_output + spec.outputs)[rows]
    return spec.fused_outputs or spec.outputs, slice(stored.start, stored.stop)
