"""Products with weights as they are stored. Inputs are rounded to match, and sums are float32.

Floats go through cuBLAS, unless the sums must be `exact`: in one order for any batch.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from draftmesh_kernels.cuda import product
from draftmesh_kernels.cuda.packing import Packed, pack, stacked
from draftmesh_kernels.formats import Weight
from draftmesh_kernels.indexing import upload


def _inputs(x: Tensor, packed: Packed, which: Tensor | None = None) -> Tensor:
    """Each row in the order of its matrix's columns."""
    x = x.to(packed.input_type)
    if (order := packed.order) is None:
        return x.contiguous()
    order = order.expand(len(x), -1) if which is None else order[which.clamp(0, len(order) - 1)]
    return functional.pad(x, (0, 1)).gather(1, order)


class CudaMatrix:
    def __init__(self, parts: Sequence[Weight], device: torch.device, exact: bool) -> None:
        self._parts, self._exact = [pack(part, device) for part in parts], exact
        self._sizes, self._inputs = [len(part) for part in parts], parts[0].shape[1]

    def linear(
        self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        only = self._parts[0]
        if self._exact or only.layout.low or len(self._parts) > 1:
            y = x.new_empty(len(x), sum(self._sizes))
            for part, its in zip(self._parts, torch.split(y, self._sizes, 1), strict=True):
                product.product(_inputs(x, part), part, its, self._exact)
        elif only.input_type == torch.float32:
            y = torch.mm(x, only.first[0].T)
        else:
            y = torch.mm(x.to(only.input_type), only.first[0].T, out_dtype=torch.float32)
        for term in (bias, residual):
            if term is not None:
                y += term
        return y

    def embed(self, ids: Sequence[int]) -> Tensor:
        [whole] = self._parts
        rows = upload(np.array(ids, np.int64), whole.first.device)
        if not whole.layout.low:
            return whole.first[0][rows].float()
        columns = product.embed(rows, whole)
        if whole.order is None:
            return columns
        return columns[:, whole.order[0].argsort()[: self._inputs]]


class CudaStack:
    def __init__(
        self, matrices: Iterable[Sequence[Weight]], device: torch.device, exact: bool
    ) -> None:
        by_matrix = [[pack(part, device) for part in parts] for parts in matrices]
        self._count, self._exact = len(by_matrix), exact
        sizes = [part.layout.outputs for part in by_matrix[0]]
        *firsts, self._outputs = accumulate(sizes, initial=0)
        # A part's first output, and a run of matrices in which it has one layout, with its first.
        self._runs: list[tuple[int, int, Packed]] = []
        for output, parts in zip(firsts, zip(*by_matrix, strict=True), strict=True):
            matrix = 0
            for _, alike in groupby(parts, Packed.kind):
                self._runs.append((output, matrix, run := stacked(list(alike))))
                matrix += len(run.first)
        self._numbers = torch.arange(self._count + 1, dtype=torch.int32, device=device)

    def chosen(self, x: Tensor, which: Tensor) -> Tensor:
        rows, numbers = x.expand(*which.shape, -1).flatten(0, -2).contiguous(), which.flatten()
        y = x.new_zeros(len(rows), self._outputs)
        ranked, order = numbers.sort()
        bounds = torch.searchsorted(ranked, self._numbers, out_int32=True)
        for output, matrix, run in self._runs:
            inputs = _inputs(rows, run, None if run.order is None else numbers - matrix)
            product.grouped_product(inputs, run, y[:, output:], order, bounds[matrix:], self._exact)
        return y.view(*which.shape, self._outputs)

    def each(self, x: Tensor) -> Tensor:
        only = self._runs[0][2]
        if self._exact or only.layout.low or len(self._runs) > 1:
            return self.chosen(x, self._numbers[:-1].repeat(len(x), 1))
        x, weights = x.to(only.input_type).transpose(0, 1), only.first.mT
        if weights.dtype == torch.float32:
            y = torch.bmm(x, weights)
        else:
            y = torch.bmm(x, weights, out_dtype=torch.float32)
        return y.transpose(0, 1).contiguous()
