"""The back end of `--exact`. It leaves no sum to torch, whose order depends on the batch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from draftmesh_kernels.cuda import CudaKernels


@triton.jit(do_not_specialize_on_alignment=["x"])
def sum_kernel(x, y, size: tl.constexpr, tile: tl.constexpr):
    """An aligned x would be read in wider vectors, and summed in another order."""
    column, row = tl.arange(0, tile), tl.program_id(0).to(tl.int64)
    tl.store(y + row, tl.sum(tl.load(x + row * size + column, column < size, 0.0), 0))


class ExactKernels(CudaKernels):
    exact = True

    def __init__(self, device: torch.device, graphs: bool = True) -> None:
        super().__init__(device, graphs)
        # Another architecture or compiler may round otherwise.
        major, minor = torch.cuda.get_device_capability(self.device)
        versions = f"Triton {triton.__version__}, torch {torch.__version__}"
        self.name = f"exact cuda (sm_{major}{minor}, {versions})"

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        rows = x.reshape(-1, len(weight))
        centred = rows - self.row_sums(rows) / len(weight)
        return (self.rms_norm(centred, weight, eps) + bias).view(x.shape)

    def row_sums(self, x: Tensor) -> Tensor:
        y, size = x.new_empty(len(x), 1), x.shape[1]
        with torch.cuda.device(x.get_device()):
            sum_kernel[(len(x),)](x.contiguous(), y, size, triton.next_power_of_2(size))
        return y
