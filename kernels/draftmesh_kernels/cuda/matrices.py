"""Products with weights as they are stored. Inputs are rounded to match, and sums are float32."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from draftmesh_kernels.cuda.experts import grouped_product
from draftmesh_kernels.cuda.transfer import upload
from draftmesh_kernels.formats import Weight
from draftmesh_kernels.reference import dense


def widened(parts: Sequence[Weight]) -> Tensor:
    """There is no kernel here for narrow formats, so they become bfloat16."""
    return dense([part if isinstance(part, Tensor) else part.float().bfloat16() for part in parts])


class CudaMatrix:
    def __init__(self, weight: Tensor) -> None:
        self._weight = weight

    def linear(
        self, x: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if self._weight.dtype == torch.float32:
            y = torch.mm(x, self._weight.T)
        else:
            y = torch.mm(x.to(self._weight.dtype), self._weight.T, out_dtype=torch.float32)
        for term in (bias, residual):
            if term is not None:
                y += term
        return y

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self._weight[upload(np.array(ids, np.int64), self._weight.device)].float()


class CudaStack:
    def __init__(self, weights: Iterable[Tensor], count: int, device: torch.device) -> None:
        for index, weight in enumerate(weights):
            if index == 0:
                self._weights = weight.new_empty(count, *weight.shape, device=device)
            self._weights[index].copy_(weight)

    def chosen(self, x: Tensor, which: Tensor) -> Tensor:
        rows = x.to(self._weights.dtype).flatten(0, -2)
        y = grouped_product(rows, which.flatten(), self._weights)
        return y.view(*which.shape, y.shape[1])

    def each(self, x: Tensor) -> Tensor:
        x, weights = x.to(self._weights.dtype).transpose(0, 1), self._weights.mT
        if weights.dtype == torch.float32:
            y = torch.bmm(x, weights)
        else:
            y = torch.bmm(x, weights, out_dtype=torch.float32)
        return y.transpose(0, 1).contiguous()
