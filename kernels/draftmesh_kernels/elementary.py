"""Functions with the same bits on any processor, which torch's have not. Results are float64."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from draftmesh_kernels import _cpu
from draftmesh_kernels.tape import call


def _of_each(function: Callable[..., None], x: Tensor) -> Tensor:
    return call(function, torch.empty(x.shape, dtype=torch.float64).copy_(x)).to(x.device)


exp, log = partial(_of_each, _cpu.exp), partial(_of_each, _cpu.log)
sin, cos = partial(_of_each, _cpu.sin), partial(_of_each, _cpu.cos)
