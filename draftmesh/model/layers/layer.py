"""A decoder layer, built from its spec."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from draftmesh.model.layers.attention import GroupedAttention, SelfAttention
from draftmesh.model.layers.latent import LatentAttention
from draftmesh.model.layers.mlp import Experts, Mlp
from draftmesh.model.layers.passes import Segment, adapters_of
from draftmesh.model.spec import (
    AttentionSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    MlpSpec,
    ModelConfig,
)
from draftmesh.model.weights.loader import Loader, Norm

_ATTENTIONS: dict[type, Callable[..., SelfAttention]] = {
    AttentionSpec: GroupedAttention,
    LatentAttentionSpec: LatentAttention,
}
_MLPS: dict[type, Callable[[Any, Loader], Mlp | Experts]] = {MlpSpec: Mlp, ExpertsSpec: Experts}


class Layer:
    def __init__(
        self, config: ModelConfig, number: int, load: Loader, input_norm: Tensor | None = None
    ) -> None:
        """`input_norm` is for a caller that normalises attention's input itself: its weight."""
        spec = config.layers[number]
        self._kernels, self._group, self._scale = load.kernels, load.group, spec.residual_scale
        norms = (spec.before_attention, spec.after_attention, spec.before_mlp, spec.after_mlp)
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            load.norm(each) if each else None for each in norms
        )
        if self._before_attention:
            input_norm = self._before_attention.weight
        place = config.cache_places()[number]
        self._attention = _ATTENTIONS[type(spec.attention)](spec.attention, load, place, input_norm)
        self._mlp = _MLPS[type(spec.mlp)](spec.mlp, load)

    def __call__(
        self, x: Tensor, segments: list[Segment], residual: Tensor | None = None
    ) -> Tensor:
        """Attention's result is added to `residual`, which by default is x."""
        attention = partial(self._attention, _normed(self._before_attention, x), segments=segments)
        x = self._add(attention, self._after_attention, x if residual is None else residual)
        feed = partial(self._feed, _normed(self._before_mlp, x), adapters_of(segments))
        return self._add(feed, self._after_mlp, x)

    def store(self, x: Tensor, segment: Segment) -> None:
        """Only caches the keys and values of x, which is normalised already."""
        assert isinstance(self._attention, GroupedAttention)
        self._attention.store(x, segment)

    def _feed(self, x: Tensor, adapters: Tensor | None, residual: Tensor | None) -> Tensor:
        return self._group.sum(self._mlp(x, self._group.once(residual), adapters))

    def _add(
        self, block: Callable[[Tensor | None], Tensor], after: Norm | None, residual: Tensor
    ) -> Tensor:
        if after is None and self._scale == 1:
            return block(residual)  # its last matrix adds it, which saves a kernel
        return self._kernels.scale_add(_normed(after, block(None)), self._scale, residual)


def _normed(norm: Norm | None, x: Tensor) -> Tensor:
    return norm(x) if norm else x
