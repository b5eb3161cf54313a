"""Prepares a pass over some spans: positions, and which rows attend in which way."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from torch import Tensor

from draftmesh.model import sharding
from draftmesh.model.checkpoint.config import ModelConfig
from draftmesh.model.layers.rope import Rotations
from draftmesh.model.weights.loader import DTYPES, Settings
from draftmesh_kernels import Attention, CacheShape, KVCache, Span

# Expanding costs a projection of the whole context, and saves two thirds of each row's attention.
_ROWS_WORTH_EXPANDING = 160


@dataclass(frozen=True)
class Part:
    """Consecutive rows of a pass."""

    rotations: Tensor
    attention: Attention | None  # None: they are another rank's
    expanded: tuple[KVCache, Span] | None = None  # one span, in MLA's expanded form


class Passes:
    """Runs `layers(parts, *inputs)` for a model or a head."""

    def __init__(
        self,
        config: ModelConfig,
        settings: Settings,
        layers: Callable[..., Tensor],
        first_slot: int = 0,
    ) -> None:
        self._config, self._settings, self._layers = config, settings, layers
        self._first_slot = first_slot
        self._rotations = Rotations(config.rope, config.rope_dim, settings.kernels.device)
        # The two forms differ in rounding, which an fp8 cache would magnify to whole steps.
        by_default = math.inf if settings.cache_dtype == "fp8" else _ROWS_WORTH_EXPANDING
        least = {"auto": by_default, "expanded": 2, "absorbed": math.inf}[settings.mla_prefill]
        self._least_expanded = least if config.latent else math.inf

    def cache_shape(self, block_size: int) -> CacheShape:
        own = sharding.of_rank(self._settings.group.parallelism, self._config)
        sizes = (own.layers, own.heads, own.kv_heads, own.head_dim, block_size)
        dtype = DTYPES[self._settings.cache_dtype]
        return CacheShape(*sizes, dtype, own.latent.rank if own.latent else 0, self._first_slot)

    def __call__(self, spans: Sequence[Span], cache: KVCache, *inputs: Tensor) -> Tensor:
        group, parts = self._settings.group, []
        if group.size == 1 and not any(map(self._expanded, spans)):
            return cache.run(spans, self._whole, self._rotations_of(spans), *inputs)
        for (own, alone), run in groupby(spans, lambda s: (group.owns(s.rank), self._expanded(s))):
            for its in [[span] for span in run] if alone else [list(run)]:
                attention = cache.attention(its) if own else None
                parts.append(
                    Part(self._rotations_of(its), attention, (cache, its[0]) if alone else None)
                )
        return self._layers(parts, *inputs)

    def _whole(self, attention: Attention, rotations: Tensor, *inputs: Tensor) -> Tensor:
        return self._layers([Part(rotations, attention)], *inputs)

    def _expanded(self, span: Span) -> bool:
        return not span.parents and span.end - span.start >= self._least_expanded

    def _rotations_of(self, spans: Sequence[Span]) -> Tensor:
        return self._rotations.at([position for span in spans for position in span.positions()])
