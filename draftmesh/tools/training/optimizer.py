"""Muon for matrices and Adam for vectors: a head gets few steps, and Muon makes more of each.

torch's own Muon computes in bfloat16, which is very slow on processors that lack it.
"""

import torch
from torch import Tensor

_MOMENTUM, _DECAY = 0.9, 0.05
_POLYNOMIAL = (3.4445, -4.7750, 2.0315)  # of Muon's Newton-Schulz iteration


def _orthogonalized(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    tall = matrix.shape[0] > matrix.shape[1]
    x: Tensor = ((matrix.T if tall else matrix) / (matrix.norm() + 1e-12)).to(dtype)
    linear, cubic, quintic = _POLYNOMIAL
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.T if tall else x


class Optimizer:
    def __init__(self, parameters: dict[str, Tensor], dtype: torch.dtype) -> None:
        self._parameters, self._dtype = parameters, dtype
        # What a resumed run needs beside the parameters:
        self.state = {f"{name}.momentum": torch.zeros_like(p) for name, p in parameters.items()}
        self.state |= {
            f"{name}.square": torch.zeros_like(p) for name, p in parameters.items() if p.dim() == 1
        }

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """`rate` is about the size of an element's change."""
        for name, parameter in self._parameters.items():
            gradient, parameter.grad = parameter.grad, None
            assert gradient is not None
            momentum = self.state[f"{name}.momentum"].lerp_(gradient, 1 - _MOMENTUM)
            if parameter.dim() == 1:
                square = self.state[f"{name}.square"].lerp_(gradient.square(), 0.01)
                parameter -= rate * momentum / (square.sqrt() + 1e-12)
            else:
                direction = _orthogonalized(gradient.lerp(momentum, _MOMENTUM), self._dtype)
                parameter *= 1 - rate * _DECAY
                parameter.add_(direction, alpha=-rate * 0.2 * max(parameter.shape) ** 0.5)
