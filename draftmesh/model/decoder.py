"""A whole model: embeddings, the layers that its family describes, and the output layer."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from draftmesh.model.layers.cache import ModelCache
from draftmesh.model.layers.ends import Ends, TokenMatrix, by_adapter
from draftmesh.model.layers.images import ImageRows
from draftmesh.model.layers.layer import Layer
from draftmesh.model.layers.passes import Passes, ReadRows, Segment, adapters_of
from draftmesh.model.layers.per_layer import PerLayerInputs
from draftmesh.model.spec import AttentionSpec, ModelConfig
from draftmesh.model.weights.loader import Loader
from draftmesh_kernels import Kernels, Span
from draftmesh_kernels.indexing import indices, take


def scaled_logits(kernels: Kernels, logits: Tensor, config: ModelConfig) -> Tensor:
    """With the config's multiplier and cap."""
    if config.logit_scale != 1:
        logits = kernels.scale_add(logits, config.logit_scale)
    return kernels.soft_cap(logits, config.logit_cap) if config.logit_cap else logits


def _last_to_cache(config: ModelConfig) -> int | None:
    """The last layer that writes a cache, if it can do so and no more."""
    for number, layer in reversed(list(enumerate(config.layers))):
        if isinstance(layer.attention, AttentionSpec):
            if layer.attention.shares is None:
                return number
        elif layer.attention:
            break
    return None


class Decoder:
    def __init__(self, config: ModelConfig, load: Loader, taps: Sequence[int] = ()) -> None:
        """`taps` are layers whose inputs a head reads; their count stands for the output."""
        self.config, self.settings, self.kernels = config, load.settings, load.kernels
        self.progress = 0  # grows with each layer, so that a long pass can be told from a hang
        shape = (config.vocab_size, config.hidden_size)
        self.embeddings = self.output = TokenMatrix(load, "model.embed_tokens", *shape)
        if not config.tied_embeddings:
            self.output = TokenMatrix(load, "lm_head", *shape)
        self._tables, self._per_layer = [self.embeddings], None
        if spec := config.per_layer:
            self._tables.append(
                TokenMatrix(load, spec.table.name, spec.table.outputs, spec.table.inputs)
            )
            self._per_layer = PerLayerInputs(spec, load)
        self.layers: list[Layer] = []
        for n in range(len(config.layers)):
            own = load.within(f"model.layers.{n}")
            self.layers.append(Layer(config, n, own, earlier=self.layers))
        self.last_norm = load.norm(config.last_norm)
        self._ends = Ends(self.embeddings, self.last_norm, self.output)
        self._adapted_ends = load.slot_for(partial(self._ends.adapted, config, load.settings))
        self._taps = taps
        # A head reads every row, and a GPU's passes have graphs and fixed shapes.
        whole = taps or self.kernels.asynchronous or load.group.parallelism.data_parallel
        self._last_to_cache = None if whole else _last_to_cache(config)
        self.passes = Passes(config, load.settings, self._through_layers)

    def forward(
        self,
        tokens: Sequence[int],
        spans: Sequence[Span],
        cache: ModelCache,
        images: ImageRows | None = None,
        to_logits: bool = False,
    ) -> Tensor:
        """Computes the spans' slots from `tokens`, one a row.

        Returns each row's features: the last hidden state, then the tapped ones. With `to_logits`
        it returns their logits, from the same tape. No span may have an adapter or unread rows.
        """
        self.progress += 1
        x, *looked_up = [table.embed(tokens) for table in self._tables]
        if (ends := self._adapted_ends.packed) and any(span.adapter in ends for span in spans):
            adapters = [span.adapter for span in spans for _ in range(span.start, span.end)]
            x = by_adapter(
                self._ends, ends, adapters, lambda its, rows: its.embed([tokens[n] for n in rows])
            )
        unread = sum(span.unread for span in spans)
        if self._last_to_cache is not None and unread > self.kernels.taped_rows and not images:
            return self.passes.for_read_rows(spans, cache, x, *looked_up)
        then = self.logits if to_logits else None
        return self.passes(spans, cache, x, *looked_up, images=images, then=then)

    def normed(self, features: Tensor) -> Tensor:
        if features.shape[1] > self.config.hidden_size:
            features = features[:, : self.config.hidden_size]
        return self.last_norm(features.contiguous())

    def logits(self, features: Tensor, adapters: Sequence[int] = ()) -> Tensor:
        """`adapters` has each row's, if any row has one."""
        if not (ends := self._adapted_ends.packed) or ends.keys().isdisjoint(adapters):
            return self.output_logits(self.normed(features))
        hidden = features[:, : self.config.hidden_size]
        logits = by_adapter(
            self._ends, ends, adapters, lambda its, rows: its.logits(take(hidden, rows))
        )
        return scaled_logits(self.kernels, logits, self.config)

    def output_logits(self, normed: Tensor) -> Tensor:
        return scaled_logits(self.kernels, self.output.logits(normed), self.config)

    def output_rows(self, tokens: Sequence[int]) -> Tensor:
        """Those of the output layer, with its multiplier."""
        return self.output.embed(tokens) * self.config.logit_scale

    def _through_layers(
        self,
        segments: list[Segment],
        x: Tensor,
        *looked_up: Tensor,
        images: ImageRows | None = None,
        read: ReadRows | None = None,
    ) -> Tensor:
        if self.config.embedding_scale != 1:
            x = self.kernels.scale_add(x, self.config.embedding_scale)
        deepstack: list[Tensor] = []
        if images:
            image_rows = indices(images.rows, x.device)
            seen, *deepstack = torch.split(images.features, x.shape[1], 1)
            x[image_rows] = seen
        embedded: Sequence[Tensor | None] = [None] * len(self.layers)
        if self._per_layer:
            embedded = self._per_layer(x, looked_up[0], adapters_of(segments))
        inputs, numbers = {}, (images and images.layers) or range(len(self.layers))
        if images and images.earlier is not None:
            x, *before = (part.contiguous() for part in torch.split(images.earlier, x.shape[1], 1))
            inputs = {n: its for n, its in zip(self._taps, before, strict=True) if n < numbers[0]}
        for number in numbers:
            if read and number == self._last_to_cache:
                return self._rest_of_layers(number, segments, x, embedded, read)
            if number in self._taps:
                inputs[number] = x
            x = self.layers[number](x, segments, embedded=embedded[number])
            if number < len(deepstack):
                x[image_rows] += deepstack[number]
            self.progress += 1
        tapped = [inputs.get(tap, x) for tap in self._taps]
        return self.kernels.concat([x, *tapped]) if tapped else x

    def _rest_of_layers(
        self,
        first: int,
        segments: list[Segment],
        x: Tensor,
        embedded: Sequence[Tensor | None],
        read: ReadRows,
    ) -> Tensor:
        """Once layer `first` has cached all rows, only those that are read go on."""
        [segment] = segments
        self.layers[first].cache(x, segment)
        features = x.new_zeros(x.shape)
        if read.rows:
            x = take(x, read.rows)
            for layer, own in zip(self.layers[first:], embedded[first:], strict=True):
                x = layer(x, read.segments, embedded=None if own is None else take(own, read.rows))
            features[read.rows] = x
        return features
