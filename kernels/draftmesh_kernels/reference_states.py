"""The reference's recurrent layers."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from draftmesh_kernels.interface import DeltaNetWeights, MambaWeights, Recurrence, Span, StateShape

L2_EPS = 1e-6
Weights = DeltaNetWeights | MambaWeights


def advance(shape: StateShape, state: Tensor, x: Tensor, weights: Weights) -> Tensor:
    """One token. Updates a layer's state in place, and returns the token's result."""
    heads, keys = shape.value_heads, shape.key_heads * shape.key_dim
    values = heads * shape.value_dim
    mixed, gate, b, a = torch.split(x, [2 * keys + values, values, heads * shape.delta_rule, heads])
    memory = state[: values * shape.key_dim].view(heads, shape.key_dim, -1)
    history = state[values * shape.key_dim :]

    window = torch.cat([history, mixed])
    history.copy_(window[len(mixed) :])
    bias = weights.convolution_bias if isinstance(weights, MambaWeights) else 0
    mixed = functional.silu((window * weights.convolution).view(-1, len(mixed)).sum(0) + bias)
    both = mixed[: 2 * keys].view(2, shape.key_heads, -1, 1)
    both, value = (
        both.repeat_interleave(heads // shape.key_heads, 1),
        mixed[2 * keys :].view(heads, -1),
    )
    step = functional.softplus(a + weights.step_bias)
    memory *= torch.exp(-weights.rates * step)[:, None, None]

    y: Tensor
    if isinstance(weights, MambaWeights):
        query, key = both
        memory += key * (step[:, None] * value)[:, None]
        y = (memory * query).sum(1) + weights.skip[:, None] * value
    else:
        query, key = both * torch.rsqrt(both.square().sum(2, keepdim=True) + L2_EPS)
        memory += key * (b.sigmoid()[:, None] * (value - (memory * key).sum(1)))[:, None]
        y = (memory * query).sum(1) * shape.key_dim**-0.5
        y = functional.rms_norm(y, weights.norm.shape, weights.norm, weights.eps)
    return y.flatten() * functional.silu(gate)


class ReferenceStates:
    trees = True

    def __init__(self, memory: Tensor, shape: StateShape) -> None:
        self.shape, self.data = shape, torch.unflatten(memory, 1, (shape.layers, -1))
        self.inputs: dict[tuple[int, int], tuple[Tensor, Weights]] = {}  # by slot and layer

    def attention(self, spans: Sequence[Span]) -> Recurrence:
        return ReferenceRecurrence(self, spans)

    def commit(self, paths: Sequence[tuple[int, Sequence[int]]]) -> None:
        for slot, rows in paths:
            for layer, state in enumerate(self.data[slot]):
                x, weights = self.inputs[slot, layer]
                for row in rows:
                    advance(self.shape, state, x[row], weights)


class ReferenceRecurrence:
    def __init__(self, cache: ReferenceStates, spans: Sequence[Span]) -> None:
        self._cache, self._spans = cache, [(span, span.row_parents()) for span in spans]

    def delta_net(self, layer: int, x: Tensor, weights: Weights) -> Tensor:
        cache, results = self._cache, []
        by_span = torch.split(x, [len(parents) for _, parents in self._spans])
        for (span, parents), rows in zip(self._spans, by_span, strict=True):
            cache.inputs[span.state, layer] = rows, weights
            after = {-1: cache.data[span.state, layer]}
            if span.start == 0:
                after[-1].zero_()
            for row, parent in enumerate(parents):
                after[row] = after[parent] if row < span.committed_rows else after[parent].clone()
                results.append(advance(cache.shape, after[row], rows[row], weights))
        return torch.stack(results)

    mamba = delta_net
