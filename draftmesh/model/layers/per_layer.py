"""Per-layer embeddings: a token has a small one for each layer, which a gate lets in."""

import math
from collections.abc import Sequence

from torch import Tensor

from draftmesh.model.layers.mlp import gated
from draftmesh.model.spec import LayerEmbeddingSpec, PerLayerSpec
from draftmesh.model.weights.loader import Loader


class PerLayerInputs:
    """Mixes the table's rows with a projection of the ordinary embeddings, at equal variance."""

    def __init__(self, spec: PerLayerSpec, load: Loader) -> None:
        self._spec, self._kernels = spec, load.kernels
        self._projection = load.linear(load.projection(spec.projection))
        self._norm = load.norm(spec.norm)

    def __call__(self, x: Tensor, looked_up: Tensor, adapters: Tensor | None) -> Sequence[Tensor]:
        """Returns `[rows, size]` for each layer."""
        kernels, spec, size = self._kernels, self._spec, self._spec.norm.size
        projected = self._projection(x, adapters=adapters)
        projected = kernels.scale_add(projected, 1 / math.sqrt(spec.projection.inputs))
        normed = self._norm(projected.view(len(x), -1, size)).view(len(x), -1)
        both = kernels.scale_add(looked_up, math.sqrt(size), normed)
        both = kernels.scale_add(both, math.sqrt(0.5))
        return kernels.split(both, [size] * (spec.table.inputs // size))


class LayerEmbedding:
    """A layer's third block. It is small, so every rank computes all of it."""

    def __init__(self, spec: LayerEmbeddingSpec, load: Loader) -> None:
        self._activation, self._kernels = spec.activation, load.kernels
        self._norm = load.norm(spec.norm)
        self._gate, self._up = (load.linear(load.projection(each)) for each in (spec.gate, spec.up))

    def __call__(self, x: Tensor, embedded: Tensor, adapters: Tensor | None) -> Tensor:
        kernels = self._kernels
        both = kernels.concat([self._gate(x, adapters=adapters), embedded])
        widened = self._up(gated(kernels, self._activation, both), adapters=adapters)
        return kernels.scale_add(self._norm(widened), 1, x)
