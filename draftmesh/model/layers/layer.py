"""A decoder layer, built from its spec."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

from torch import Tensor

from draftmesh.model.layers.attention import GroupedAttention, SelfAttention, SharingAttention
from draftmesh.model.layers.delta_net import DeltaNet
from draftmesh.model.layers.latent import LatentAttention
from draftmesh.model.layers.mamba import Mamba
from draftmesh.model.layers.mlp import FeedForward, Mlp, experts
from draftmesh.model.layers.passes import Segment, adapters_of
from draftmesh.model.layers.per_layer import LayerEmbedding
from draftmesh.model.spec import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LatentAttentionSpec,
    MambaSpec,
    MlpSpec,
    ModelConfig,
)
from draftmesh.model.weights.loader import Loader, Norm

_ATTENTIONS: dict[type, Callable[..., SelfAttention]] = {
    AttentionSpec: GroupedAttention,
    DeltaNetSpec: DeltaNet,
    LatentAttentionSpec: LatentAttention,
    MambaSpec: Mamba,
}
_MLPS: dict[type, Callable[[Any, Loader], FeedForward]] = {MlpSpec: Mlp, ExpertsSpec: experts}


class Layer:
    def __init__(
        self,
        config: ModelConfig,
        number: int,
        load: Loader,
        input_norm: Tensor | None = None,
        earlier: Sequence["Layer"] = (),
    ) -> None:
        """`input_norm` is for a caller that normalises attention's input itself: its weight.

        `earlier` are the layers before it, if it may share the cache of one.
        """
        spec = config.layers[number]
        self._kernels, self._scale = load.kernels, spec.residual_scale
        norms = (spec.before_attention, spec.after_attention, spec.before_mlp, spec.after_mlp)
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            load.replaceable_norm(each) if each else None for each in norms
        )
        if self._before_attention:
            input_norm = self._before_attention.weight
        places = config.cache_places()
        self._attention: SelfAttention | None = None
        if isinstance(spec.attention, AttentionSpec) and spec.attention.shares is not None:
            source = cast(GroupedAttention, earlier[spec.attention.shares]._attention)
            self._attention = SharingAttention(spec.attention, load, places[number], source)
        elif spec.attention:
            self._attention = _ATTENTIONS[type(spec.attention)](
                spec.attention, load, places[number], input_norm
            )
        self._mlp = _MLPS[type(spec.mlp)](spec.mlp, load) if spec.mlp else None
        self._embedding = spec.embedding and LayerEmbedding(spec.embedding, load)
        self._output_scale = float(load.vector(spec.output_scale, 1)) if spec.output_scale else 1

    def __call__(
        self,
        x: Tensor,
        segments: list[Segment],
        residual: Tensor | None = None,
        embedded: Tensor | None = None,
    ) -> Tensor:
        """Attention's result is added to `residual`, which by default is x.

        `embedded` has the rows' per-layer embeddings for this layer.
        """
        adapters, residual = adapters_of(segments), x if residual is None else residual
        if self._attention:
            normed = _normed(self._before_attention, x, adapters)
            attention = partial(self._attention, normed, segments=segments)
            x = self._add(attention, self._after_attention, residual, adapters)
        if self._mlp:
            feed = partial(self._mlp, _normed(self._before_mlp, x, adapters), adapters=adapters)
            x = self._add(feed, self._after_mlp, x, adapters)
        if self._embedding and embedded is not None:
            x = self._embedding(x, embedded, adapters)
        return x if self._output_scale == 1 else self._kernels.scale_add(x, self._output_scale)

    def store(self, x: Tensor, segment: Segment) -> None:
        """Only caches the keys and values of x, which is normalised already."""
        assert isinstance(self._attention, GroupedAttention)
        self._attention.store(x, segment)

    def cache(self, x: Tensor, segment: Segment) -> None:
        """The same for the layer's input."""
        self.store(_normed(self._before_attention, x, segment.adapters), segment)

    def _add(
        self,
        block: Callable[[Tensor | None], Tensor],
        after: Norm | None,
        residual: Tensor,
        adapters: Tensor | None,
    ) -> Tensor:
        if after is None and self._scale == 1:
            return block(residual)  # its last matrix adds it, which saves a kernel
        return self._kernels.scale_add(_normed(after, block(None), adapters), self._scale, residual)


def _normed(norm: Norm | None, x: Tensor, adapters: Tensor | None) -> Tensor:
    return norm(x, adapters) if norm else x
