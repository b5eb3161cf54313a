"""The gated delta net: a layer that keeps a state of fixed size in place of keys and values."""

import torch
from torch import Tensor

from draftmesh.model.layers.attention import SelfAttention
from draftmesh.model.layers.passes import Segment
from draftmesh.model.spec import CachePlace, DeltaNetSpec
from draftmesh.model.weights.loader import Loader
from draftmesh_kernels import DeltaNetWeights, elementary


class DeltaNet(SelfAttention):
    """Each rank has some of the value heads, and the key heads that they use."""

    def __init__(
        self, spec: DeltaNetSpec, load: Loader, place: CachePlace, norm: Tensor | None
    ) -> None:
        super().__init__(spec, load, place)
        state, share = spec.cache, self._sharing.share
        keys, heads = share(state.key_heads, state.key_dim), share(state.value_heads)
        values = share(state.value_heads, state.value_dim)
        convolved = [(spec.query, keys), (spec.key, keys), (spec.value, values)]
        parts = [*convolved, (spec.gate, values), (spec.beta, heads), (spec.step, heads)]
        self._input = load.linear(*(load.projection(*part) for part in parts))
        self._output = load.last_linear(spec.output, self._sharing)

        taps = load.vector(spec.convolution, state.channels, 1, state.conv_width)[:, 0]
        by_part = torch.split(taps, [matrix.outputs for matrix, _ in convolved])
        taps = torch.cat([its[own] for its, (_, own) in zip(by_part, convolved, strict=True)])
        self._weights = DeltaNetWeights(
            taps.T.flatten(),
            elementary.exp(load.vector(spec.log_rates, state.value_heads)[heads]).float(),
            load.vector(spec.step_bias, state.value_heads)[heads],
            load.norm(spec.norm).weight,
            spec.norm.eps,
        )

    def _attend(self, x: Tensor, segment: Segment) -> Tensor:
        assert segment.recurrence
        projected = self._input(x, adapters=segment.adapters)
        return segment.recurrence.delta_net(self._index, projected, self._weights)
