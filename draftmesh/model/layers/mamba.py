"""Mamba-2: a layer that keeps a state of fixed size in place of keys and values."""

from dataclasses import replace

import torch
from torch import Tensor

from draftmesh.model.layers.delta_net import Recurrent
from draftmesh.model.layers.passes import Segment
from draftmesh.model.ranks import RankGroup
from draftmesh.model.spec import CachePlace, MambaSpec
from draftmesh.model.weights.loader import Loader
from draftmesh_kernels import MambaWeights


class Mamba(Recurrent):
    def __init__(
        self, spec: MambaSpec, load: Loader, place: CachePlace, norm: Tensor | None
    ) -> None:
        super().__init__(spec, load, place, [spec.step])
        state, share = spec.cache, self._sharing.share
        bias = torch.zeros(state.channels, device=load.kernels.device)
        if spec.convolution_bias:
            bias = load.vector(spec.convolution_bias, state.channels)
        skip = load.vector(spec.skip, state.value_heads)[share(state.value_heads)]
        self._weights = MambaWeights(*self._shared_weights, self._own_channels(bias), skip)

        # Each group of heads has one norm, so ranks that share a group gather their results.
        whole = load.norm(spec.norm)
        self._across, weight = self._sharing, whole.weight
        if self._sharing.size <= state.key_heads:
            self._across, weight = RankGroup(), weight[share(len(weight))]
        groups = torch.split(weight, len(whole.weight) // state.key_heads)
        self._norms = [replace(whole, weight=each.clone()) for each in groups]

    def _attend(self, x: Tensor, segment: Segment) -> Tensor:
        assert segment.recurrence
        kernels, ranks, projected = self._kernels, self._across, self._project(x, segment)
        gated = segment.recurrence.mamba(self._index, projected, self._weights)
        width, sizes = gated.shape[1], [len(norm.weight) for norm in self._norms]
        groups = kernels.split(ranks.gather(gated, ranks.size, width), sizes)
        normed = kernels.concat([norm(y) for norm, y in zip(self._norms, groups, strict=True)])
        return kernels.split(normed, [width] * ranks.size)[ranks.rank] if ranks.size > 1 else normed
