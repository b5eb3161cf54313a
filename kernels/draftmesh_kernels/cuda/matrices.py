"""Products with weights as they are stored. Inputs are rounded to match, and sums are float32.

A single matrix of floats goes through cuBLAS, unless the sums must be `exact`: in one order for any
batch. Nor do a few rows with a bias or a residual, for which cuBLAS would need another launch.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from draftmesh_kernels.cuda import product, routing
from draftmesh_kernels.cuda.packing import Packed, pack, stacked
from draftmesh_kernels.cuda.rounding import rounded
from draftmesh_kernels.formats import Weight
from draftmesh_kernels.indexing import upload


def _inputs(x: Tensor, packed: Packed, which: Tensor | None = None) -> Tensor:
    """Each row in the order of its matrix's columns."""
    x = rounded(x, packed.input_type)
    if (order := packed.order) is None:
        return x.contiguous()
    order = order.expand(len(x), -1) if which is None else order[which.clamp(0, len(order) - 1)]
    return functional.pad(x, (0, 1)).gather(1, order)


class CudaMatrix:
    def __init__(self, parts: Sequence[Weight], device: torch.device, exact: bool) -> None:
        self._parts, self._exact = [pack(part, device) for part in parts], exact
        self._sizes, self._inputs = [len(part) for part in parts], parts[0].shape[1]
        self._arrivals = product.new_arrivals(device)

    def linear(
        self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        only, adds = self._parts[0], bias is not None or residual is not None
        fuses = adds and len(x) <= product.MOST_ROWS
        if self._exact or fuses or only.layout.low or len(self._parts) > 1:
            return self._in_triton(x, bias, None if residual is None else residual.contiguous())
        if only.input_type == torch.float32:
            y = torch.mm(x, only.first[0].T)
        else:
            y = torch.mm(rounded(x, only.input_type), only.first[0].T, out_dtype=torch.float32)
        for term in (bias, residual):
            if term is not None:
                y += term
        return y

    def _in_triton(self, x: Tensor, bias: Tensor | None, residual: Tensor | None) -> Tensor:
        y = x.new_empty(len(x), sum(self._sizes))
        for part, size, end in zip(self._parts, self._sizes, accumulate(self._sizes), strict=True):
            own = slice(end - size, end)
            terms = (
                None if bias is None else bias[own],
                None if residual is None else residual[:, own],
            )
            product.product(_inputs(x, part), part, y[:, own], *terms, self._arrivals, self._exact)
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
        self._numbers = torch.arange(self._count, dtype=torch.int32, device=device)

    def chosen(self, x: Tensor, which: Tensor) -> Tensor:
        rows, numbers = x.flatten(0, -2), which.flatten()
        y = x.new_empty(len(numbers), self._outputs)
        order, bounds = routing.group(numbers, self._count)
        for output, matrix, run in self._runs:
            if run.order is None:
                inputs = _inputs(rows, run)
            else:  # each matrix takes a row in an order of its own
                inputs = _inputs(x.expand(*which.shape, -1).flatten(0, -2), run, numbers - matrix)
            end = matrix + len(run.first)
            own = bounds[matrix : end + 1 + (end == self._count)]  # the last run writes the zeros
            product.grouped_product(inputs, run, y[:, output:], order, own, self._exact)
        return y.view(*which.shape, self._outputs)

    def each(self, x: Tensor) -> Tensor:
        only = self._runs[0][2]
        if len(self._runs) > 1 or only.order is not None:
            return self.chosen(x, self._numbers.repeat(len(x), 1))
        return product.each_product(x, only, self._exact)
