"""Computes texts' vectors or scores. A text's bits do not depend on the others of its batch."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from safetensors.torch import load_file
from torch import Tensor

import draftmesh_kernels
from draftmesh.model.checkpoint.pooling import PoolingCheckpoint
from draftmesh.model.checkpoint.tensors import tensors_in
from draftmesh.model.decoder import Decoder
from draftmesh.model.encoder import Encoder
from draftmesh.model.fingerprint import digest_of
from draftmesh.model.layers.encoder import Pieces, finish
from draftmesh.model.loading import enough_memory, require_finite
from draftmesh.model.pooling_spec import DenseSpec, EncoderConfig
from draftmesh.model.spec import ModelConfig
from draftmesh.model.weights.loader import Loader, Settings
from draftmesh.model.weights.opening import open_weights
from draftmesh.model.weights.reader import HeldWeights
from draftmesh.v1.common_pb2 import Open, Pooling
from draftmesh_kernels import Kernels, Span
from draftmesh_kernels.formats import as_floats

_BLOCK_SIZE = 16


class _CausalEncoder:
    """A decoder in an encoder's place. Its cache is its own, and lasts for a batch."""

    def __init__(self, config: ModelConfig, load: Loader) -> None:
        self.decoder = Decoder(replace(config, tied_embeddings=True), load)  # no output layer
        self._room = (1, 1)  # in blocks, and in recurrent states
        self._cache = self.decoder.passes.private_cache(1, _BLOCK_SIZE)

    def states(self, texts: Sequence[Open], rows: int) -> Pieces[Tensor]:
        tokens = [token for text in texts for token in text.prompt_token_ids]
        lengths = [len(text.prompt_token_ids) for text in texts]
        starts = [*accumulate(lengths, initial=0)]
        blocks = [*accumulate((-(-length // _BLOCK_SIZE) for length in lengths), initial=0)]
        self._make_room(blocks[-1], len(texts))
        states = []
        for first in range(0, len(tokens), rows):
            spans = [
                Span(range(blocks[n], blocks[n + 1]), start, end, state=n)
                for n, length in enumerate(lengths)
                if (start := max(0, first - starts[n]))
                < (end := min(length, first + rows - starts[n]))
            ]
            features = self.decoder.forward(tokens[first : first + rows], spans, self._cache)
            states.append(self.decoder.normed(features))
            yield
        return torch.cat(states)

    def _make_room(self, blocks: int, states: int) -> None:
        if (room := (max(blocks, self._room[0]), max(states, self._room[1]))) != self._room:
            del self._cache  # first, so that the two are never in memory together
            self._cache = self.decoder.passes.private_cache(room[0], _BLOCK_SIZE, room[1])
            self._room = room


class _Dense:
    """In float32, whatever the model's other matrices are: it is small, and gives the result."""

    def __init__(self, spec: DenseSpec, load: Loader) -> None:
        self._kernels, self._tanh = load.kernels, spec.tanh
        if spec.rows:
            parts = (load.projection(spec.matrix, slice(row, row + 1)) for row in spec.rows)
            first, *second = (as_floats(part.weight).float() for part in parts)
            weight, bias = first - second[0] if second else first, None
        else:
            whole = load.projection(spec.matrix)
            weight, bias = as_floats(whole.weight).float(), whole.bias
        self._matrix = load.kernels.matrix(weight)
        self._bias = None if bias is None else bias.to(load.kernels.device, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        y = self._matrix.linear(x, self._bias)
        return self._kernels.activate(y, "tanh") if self._tanh else y


def _pool(kernels: Kernels, mode: str, states: Tensor, first_position: int) -> Tensor:
    """From one text's `[tokens, size]` to `[1, size]`."""
    if mode in ("cls", "lasttoken"):
        return states[:1] if mode == "cls" else states[-1:]
    if mode == "max":
        return states.amax(0, keepdim=True)
    count, weights = len(states), [1] * len(states)
    if mode == "weightedmean":
        weights = list(range(first_position + 1, first_position + count + 1))
    divisor = math.sqrt(count) if mode == "mean_sqrt_len_tokens" else sum(weights)
    total = kernels.weighted_sum(states[None], states.new_tensor([weights]), None)
    return kernels.scale_add(total, 1 / divisor)


class PoolingModel:
    """Equal `fingerprint`s give equal results for equal tokens."""

    def __init__(self, checkpoint: PoolingCheckpoint, settings: Settings) -> None:
        config, self.spec, self._kernels = checkpoint.config, checkpoint.pooling, settings.kernels
        self.progress = 0  # grows with each piece, so that a long text can be told from a hang
        checkpoint.require_known_tensors()
        load = Loader(open_weights(checkpoint.files, config), settings)
        facts: list[object] = [config, self.spec, settings.dtype, settings.quantization]
        facts += [settings.kernels.arithmetic, draftmesh_kernels.ARITHMETIC_VERSION]
        self._model: Encoder | _CausalEncoder
        with enough_memory(checkpoint.name):
            if isinstance(config, EncoderConfig):
                self._model = Encoder(config, load)
            else:
                self._model = _CausalEncoder(config, load)
                facts += [settings.cache_dtype, self._model.decoder.passes.variant]
        loaders = [
            Loader(_own_weights(checkpoint, spec.file), settings) if spec.file else load
            for spec in self.spec.dense
        ]
        self._dense = [*map(_Dense, self.spec.dense, loaders)]
        facts += [each.weights.digest() for each in (load, *loaders)]
        self.fingerprint = digest_of(facts)
        require_finite(checkpoint.name, self.results([Open(prompt_token_ids=[0])], 1)[0])

    def results(self, texts: Sequence[Open], rows: int) -> list[Tensor]:
        """Each text's vector, or its one score. A pass has at most that many rows."""
        x = finish(self._pooled(texts, rows), self._count_piece)
        for dense in self._dense:
            x = dense(x)
        return [self._finished(x[n : n + 1], text.pooling)[0] for n, text in enumerate(texts)]

    def _pooled(self, texts: Sequence[Open], rows: int) -> Pieces[Tensor]:
        skips = any(text.pooling.skipped_tokens for text in texts)
        if isinstance(self._model, Encoder) and self.spec.modes == ("cls",) and not skips:
            return (yield from self._model.first_states(texts, rows))
        states, pooled = (yield from self._model.states(texts, rows)), []
        lengths = [len(text.prompt_token_ids) for text in texts]
        for text, own in zip(texts, torch.split(states, lengths), strict=True):
            first = text.pooling.skipped_tokens
            parts = [_pool(self._kernels, mode, own[first:], first) for mode in self.spec.modes]
            pooled.append(torch.cat(parts, 1))
        return torch.cat(pooled)

    def _count_piece(self) -> None:
        self.progress += 1

    def _finished(self, x: Tensor, wanted: Pooling) -> Tensor:
        x = x[:, : wanted.dimensions or self.spec.dimensions or None]
        given = wanted.HasField("use_activation")
        if not (wanted.use_activation if given else self.spec.activation):
            return x
        if self.spec.scores:
            return self._kernels.sigmoid_gate(torch.ones_like(x), x)
        size = x.shape[1]  # an RMS norm gives the length sqrt(size)
        return self._kernels.rms_norm(x, x.new_full([size], 1 / math.sqrt(size)), 1e-24 / size)


def _own_weights(checkpoint: PoolingCheckpoint, file: str) -> HeldWeights:
    tensors_in(path := checkpoint.files.path_of(file))  # which explains a damaged file
    return HeldWeights(f"{checkpoint.name} ({file})", load_file(path))
