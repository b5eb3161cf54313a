"""gpt-oss's safetensors files, which stack a layer's experts and alternate gate and up outputs."""

import re

import torch
from torch import Tensor

from draftmesh.model.checkpoint.files import Files
from draftmesh.model.checkpoint.tensors import has_tensor
from draftmesh.model.weights import fp4
from draftmesh.model.weights.reader import ALL, EXPERT, Weights
from draftmesh_kernels import Weight
from draftmesh_kernels.formats import RUN


def interleaves_experts(files: Files) -> bool:
    return has_tensor(files, "model.layers.0.mlp.experts.gate_up_proj_bias")


class InterleavedWeights(Weights):
    """Gives each expert's matrices and biases under names of their own. MXFP4 stays narrow."""

    def read(self, name: str, shape: tuple[int, ...], *part: slice) -> Tensor:
        if not (expert := EXPERT.fullmatch(name.removesuffix(".bias"))):
            return super().read(name, shape, *part)
        stack, sizes, own = self._find(expert, shape[0])
        return super().read(f"{stack}_bias", sizes, *own)[0][part]

    def matrix(
        self, layer: str, shape: tuple[int, ...], rows: slice = ALL, columns: slice = ALL
    ) -> Weight:
        if not (expert := EXPERT.fullmatch(layer)):
            return super().matrix(layer, shape, rows, columns)
        (stack, sizes, own), inputs = self._find(expert, shape[0]), shape[1]
        if f"{stack}_blocks" not in self:  # floats lie transposed
            stored = super().read(stack, (sizes[0], inputs, sizes[1]), own[0], ALL, own[1])
            return stored[0].T[rows, columns]
        scales = self._bytes(f"{stack}_scales", (*sizes, -(-inputs // RUN)), own)
        codes = self._bytes(f"{stack}_blocks", (*sizes, -(-inputs // RUN), RUN // 2), own)
        return fp4.mxfp4(scales, codes, inputs)[rows].columns(columns)

    def _find(
        self, expert: re.Match[str], outputs: int
    ) -> tuple[str, tuple[int, int], tuple[slice, slice]]:
        """The stack's name, its numbers of experts and outputs, and this matrix's part of both."""
        parts, number = ["down"] if expert[3] == "down" else ["gate", "up"], int(expert[2])
        stack = f"{expert[1]}.{'_'.join(parts)}_proj"
        count = max((*self.shape(f"{stack}_bias")[:1], number + 1))
        own = slice(number, number + 1), slice(parts.index(expert[3]), None, len(parts))
        return stack, (count, len(parts) * outputs), own

    def _bytes(self, name: str, shape: tuple[int, ...], part: tuple[slice, slice]) -> Tensor:
        if (stored := self._checked(name, shape)).dtype != torch.uint8:
            raise self._mismatch(f"{name} is {stored.dtype}, not uint8")
        return stored[part][0].contiguous()
