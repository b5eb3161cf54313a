"""The gated delta net: a layer that keeps a state of fixed size in place of keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftmesh.model.layers.attention import SelfAttention
from draftmesh.model.layers.passes import Segment
from draftmesh.model.spec import CachePlace, DeltaNetSpec, LinearSpec, RecurrentSpec
from draftmesh.model.weights.loader import Loader
from draftmesh_kernels import DeltaNetWeights, elementary


class Recurrent(SelfAttention):
    """What Mamba-2 has too. Each rank has some value heads, and the key heads that they use."""

    def __init__(
        self, spec: RecurrentSpec, load: Loader, place: CachePlace, by_head: Sequence[LinearSpec]
    ) -> None:
        """`by_head` are the matrices with an output for each value head."""
        super().__init__(spec, load, place)
        state, share = spec.cache, self._sharing.share
        keys, heads = share(state.key_heads, state.key_dim), share(state.value_heads)
        values = share(state.value_heads, state.value_dim)
        self._convolved = [(spec.query, keys), (spec.key, keys), (spec.value, values)]
        parts = [*self._convolved, (spec.gate, values), *((each, heads) for each in by_head)]
        self._input = load.linear(*(load.projection(*part) for part in parts))
        self._output = load.last_linear(spec.output, self._sharing)
        self._stored_order = spec.convolved

        taps = load.vector(spec.convolution, state.channels, 1, state.conv_width)[:, 0]
        self._shared_weights = (
            self._own_channels(taps).T.flatten(),
            elementary.exp(load.vector(spec.log_rates, state.value_heads)[heads]).float(),
            load.vector(spec.step_bias, state.value_heads)[heads],
        )

    def _own_channels(self, stored: Tensor) -> Tensor:
        """This rank's rows of a tensor of the convolution, in the kernels' order."""
        sizes = [matrix.outputs for matrix in self._stored_order]
        by_matrix = dict(zip(self._stored_order, torch.split(stored, sizes), strict=True))
        return torch.cat([by_matrix[matrix][own] for matrix, own in self._convolved])

    def _project(self, x: Tensor, segment: Segment) -> Tensor:
        return self._input(x, adapters=segment.adapters)


class DeltaNet(Recurrent):
    def __init__(
        self, spec: DeltaNetSpec, load: Loader, place: CachePlace, norm: Tensor | None
    ) -> None:
        super().__init__(spec, load, place, [spec.beta, spec.step])
        weight = load.norm(spec.norm).weight
        self._weights = DeltaNetWeights(*self._shared_weights, weight, spec.norm.eps)

    def _attend(self, x: Tensor, segment: Segment) -> Tensor:
        assert segment.recurrence
        return segment.recurrence.delta_net(self._index, self._project(x, segment), self._weights)
