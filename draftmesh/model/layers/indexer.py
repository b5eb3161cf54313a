"""Sparse MLA's indexer: a small attention whose scores choose the keys that the real one sees."""

import torch
from torch import Tensor

from draftmesh.model.layers.fp8_scales import ROTATED, scale_for
from draftmesh.model.layers.passes import Segment
from draftmesh.model.layers.rope import head_order
from draftmesh.model.spec import IndexerSpec
from draftmesh.model.weights.loader import Loader


class Indexer:
    """Every rank computes all of it. Only the scores' order counts, so no scale is applied."""

    def __init__(self, spec: IndexerSpec, load: Loader) -> None:
        self._spec, self._kernels, norm = spec, load.kernels, spec.key_norm
        order = torch.cat([head_order(spec.rope), torch.arange(spec.rope.size, norm.size)])
        self._query = load.linear(load.projection(spec.query).with_heads_in(order))
        key = load.projection(spec.key).with_heads_in(order)
        self._key_and_weights = load.linear(key, load.projection(spec.head_weights))
        weight, bias = (load.vector(f"{norm.name}.{n}", norm.size) for n in ("weight", "bias"))
        scale = scale_for(load, weight.abs() + bias.abs(), None, ROTATED)
        self._norm = weight[order] * scale, bias[order] * scale, norm.eps

    def __call__(
        self, x: Tensor, low_rank_query: Tensor, rotations: Tensor, segment: Segment
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rows' index keys, their queries, and the weights of those."""
        spec, kernels, adapters = self._spec, self._kernels, segment.adapters
        both = self._key_and_weights(x, adapters=adapters)
        key, weights = kernels.split(both, [spec.key.outputs, spec.head_weights.outputs])
        key = self._rotated(kernels.layer_norm(key, *self._norm), rotations)
        return (
            key,
            self._rotated(self._query(low_rank_query, adapters=adapters), rotations),
            weights,
        )

    def _rotated(self, x: Tensor, rotations: Tensor) -> Tensor:
        """Rope turns the start of each head."""
        kernels, size, turning = self._kernels, self._spec.key.outputs, self._spec.rope.size
        first, rest = kernels.split(x.view(len(x), -1, size), [turning, size - turning])
        return kernels.concat([kernels.rotate(first, rotations), rest]).view(len(x), -1)
