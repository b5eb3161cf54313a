"""Builds the verifier's heads on trainable parameters, so training and serving share code."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from draftmesh.model.spec import LinearSpec
from draftmesh.model.weights.loader import Linear, Loader, Projection, Settings
from draftmesh.model.weights.reader import ALL, HeldWeights
from draftmesh_kernels.reference import ReferenceKernels

SPREAD = 0.02  # of a new matrix's elements


class _Matrix:
    def __init__(self, parts: list[Tensor]) -> None:
        self._parts = parts

    def _whole(self) -> Tensor:
        return self._parts[0] if len(self._parts) == 1 else torch.cat(self._parts)

    def linear(
        self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = functional.linear(x, self._whole(), bias).float()
        return y if residual is None else y + residual

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self._whole()[list(ids)]


class TrainableLoader(Loader):
    """Makes a new parameter for each tensor that is asked for, but for the `fixed` ones."""

    def __init__(self, fixed: dict[str, Tensor], device: torch.device) -> None:
        super().__init__(
            HeldWeights("the head", fixed), Settings(ReferenceKernels(device), "float32", "float32")
        )
        self.parameters: dict[str, Tensor] = {}
        self.fixed = fixed

    def vector(self, name: str, *shape: int) -> Tensor:
        if (given := self.fixed.get(self.prefix + name)) is not None:
            return given.to(self.kernels.device)
        return self._parameter(self.prefix + name, torch.ones(shape))

    def projection(self, spec: LinearSpec, rows: slice = ALL, columns: slice = ALL) -> Projection:
        name = f"{self.prefix}{spec.name}.weight"
        if (given := self.fixed.get(name)) is not None:
            return Projection(given.to(self.kernels.device))
        weight = self._parameter(name, SPREAD * torch.randn(spec.outputs, spec.inputs))
        return Projection(weight, self.fixed.get(f"{self.prefix}{spec.name}.bias"))

    def linear(self, *parts: Projection) -> Linear:
        matrix = _Matrix([cast(Tensor, part.weight) for part in parts])
        biases = [part.bias for part in parts if part.bias is not None]
        return Linear(matrix, torch.cat(biases).to(self.kernels.device) if biases else None)

    def _parameter(self, name: str, value: Tensor) -> Tensor:
        self.parameters[name] = value.to(self.kernels.device).requires_grad_()
        return self.parameters[name]
